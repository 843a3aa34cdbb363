"""Offline sync: clients that work without a network, and an authoritative server."""

from feltdb_async.sync.client.attachments import Attachments
from feltdb_async.sync.client.blob_transfers import PendingUpload
from feltdb_async.sync.client.client import SyncClient
from feltdb_async.sync.client.events import Events, SyncEvent
from feltdb_async.sync.client.journals import Checkpoint, Overwrite, Rejection
from feltdb_async.sync.client.scheduler import Health, SyncFailure
from feltdb_async.sync.errors import (
    AttachmentHashError,
    BatchTooLargeError,
    BucketRequiredError,
    BucketUnsetError,
    HiddenKeyError,
    IdentityChangedError,
    LocalSyncError,
    LocalUnsupportedError,
    MalformedPushResponseError,
    PullOnlyTableError,
    RefusedRequestError,
    RemoteError,
    SoftDeleteViolationError,
    SyncProtocolError,
    UnknownBatchOffenderError,
    UnknownOpError,
    UnknownSignalError,
    UnknownTableError,
    UnknownVerdictReasonError,
    UnservedTableError,
    VerdictBijectionError,
)
from feltdb_async.sync.protocol import Remote
from feltdb_async.sync.server.policy import OwnerPolicy, Policy
from feltdb_async.sync.server.server import SyncServer
from feltdb_async.sync.tables import Table

__all__ = [
    "AttachmentHashError",
    "Attachments",
    "BatchTooLargeError",
    "BucketRequiredError",
    "BucketUnsetError",
    "Checkpoint",
    "Events",
    "Health",
    "HiddenKeyError",
    "IdentityChangedError",
    "LocalSyncError",
    "LocalUnsupportedError",
    "MalformedPushResponseError",
    "Overwrite",
    "OwnerPolicy",
    "PendingUpload",
    "Policy",
    "PullOnlyTableError",
    "RefusedRequestError",
    "Rejection",
    "Remote",
    "RemoteError",
    "SoftDeleteViolationError",
    "SyncClient",
    "SyncEvent",
    "SyncFailure",
    "SyncProtocolError",
    "SyncServer",
    "Table",
    "UnknownBatchOffenderError",
    "UnknownOpError",
    "UnknownSignalError",
    "UnknownTableError",
    "UnknownVerdictReasonError",
    "UnservedTableError",
    "VerdictBijectionError",
]
