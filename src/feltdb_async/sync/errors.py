"""The errors of sync. Their codes are those of KizunaSync."""

from feltdb_async.errors import FeltDBError


class RefusedRequestError(FeltDBError):
    """The server rejected the whole request, and would reject a retry too."""

    code = "22023"
    status = 400


class UnservedTableError(RefusedRequestError):
    """The server has no such table, or is too old for a write to it."""

    code = "0A000"


class PullOnlyTableError(RefusedRequestError):
    """The table does not accept writes from clients."""

    code = "KZP01"


class BatchTooLargeError(RefusedRequestError):
    """The push exceeds the server's `max_batch_size` or its request size limit."""

    code = "KZP02"


class BucketRequiredError(RefusedRequestError):
    """The pull lacks the value of a table's bucket column."""

    code = "KZL01"


class HiddenKeyError(RefusedRequestError):
    """The policy hides a key or bucket column of a table, so the user cannot pull it."""

    code = "KZL02"


class RemoteError(FeltDBError):
    """The server was unreachable or the request timed out. Queued writes stay queued."""

    code = "REMOTE"
    status = 503

    is_unsent = False
    """True if no connection was made, so that the request cannot have reached the server."""


class IdentityChangedError(FeltDBError):
    """The key belongs to a different user than the client's store does."""

    code = "IDENTITY_CHANGED"
    status = 409


class SyncProtocolError(FeltDBError):
    """A reply or an outbox entry violates the protocol. The store is unchanged."""

    code = "MALFORMED_PULL_RESPONSE"
    status = 502


class MalformedPushResponseError(SyncProtocolError):
    """The reply to a push is malformed."""

    code = "MALFORMED_PUSH_RESPONSE"


class VerdictBijectionError(SyncProtocolError):
    """The reply does not have one verdict for each mutation, in order."""

    code = "VERDICT_BIJECTION"


class UnknownVerdictReasonError(SyncProtocolError):
    """A verdict has an unknown kind or reason."""

    code = "UNKNOWN_VERDICT_REASON"


class UnknownBatchOffenderError(SyncProtocolError):
    """An abort identifies a mutation that was not sent."""

    code = "UNKNOWN_BATCH_OFFENDER"


class UnknownSignalError(SyncProtocolError):
    """The reply has an unknown signal."""

    code = "UNKNOWN_SIGNAL"


class UnknownOpError(SyncProtocolError):
    """An outbox entry has an unknown op."""

    code = "UNKNOWN_OP"


class AttachmentHashError(SyncProtocolError):
    """The downloaded bytes do not match the hash in the row."""

    code = "ATTACHMENT_HASH_MISMATCH"


class LocalSyncError(FeltDBError):
    """A local write cannot be synced. Nothing was written or queued."""

    code = "LOCAL_CONSTRAINT"
    status = 400


class LocalUnsupportedError(LocalSyncError):
    """A synced table does not support this kind of write."""

    code = "LOCAL_UNSUPPORTED"


class UnknownTableError(LocalSyncError):
    """The client was not opened with this table."""

    code = "UNKNOWN_TABLE"


class SoftDeleteViolationError(LocalSyncError):
    """The table has `soft_delete`, so its rows cannot be deleted."""

    code = "SOFT_DELETE_VIOLATION"


class BucketUnsetError(LocalSyncError):
    """A table's bucket has no value yet."""

    code = "BUCKET_UNSET"
