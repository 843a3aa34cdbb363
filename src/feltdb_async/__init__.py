"""An async-first embedded database: versioned records, conditional transactions and safe retries."""

from typing import TYPE_CHECKING

from feltdb_async.api.capabilities import Capabilities, Deployment
from feltdb_async.api.collection import Collection
from feltdb_async.api.database import Database
from feltdb_async.api.dump import dump, restore
from feltdb_async.api.feed import Change, Commit, Feed
from feltdb_async.api.import_export import ImportResult, export_records, import_records
from feltdb_async.api.live_query import LiveQuery
from feltdb_async.api.open import open_db
from feltdb_async.api.read_basis import ReadBasis
from feltdb_async.api.reader import CollectionReader
from feltdb_async.api.results import CommitResult, HistoryEntry, Page, QueryPlan, Record, WriteResult
from feltdb_async.api.salvage import Salvage, salvage
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.api.transaction import Transaction
from feltdb_async.backends.base import Backend
from feltdb_async.backends.file import File
from feltdb_async.backends.memory import Memory
from feltdb_async.backends.sqlite import SQLiteWAL
from feltdb_async.core.encoding.field_paths import Descending
from feltdb_async.core.encoding.identifiers import make_id, make_id_prefix
from feltdb_async.core.encoding.json_codec import from_json, to_json
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.query import Index
from feltdb_async.core.schema.catalog import Retention
from feltdb_async.core.schema.contracts import CollectionContract, Contract, FieldContract
from feltdb_async.core.transaction.merge import ArrayRemove, ArrayUnion, CommitTime, Increment, Unset
from feltdb_async.errors import (
    AuthenticationRequiredError,
    CommitOutcomeUnknownError,
    ConditionalConflictError,
    ConditionFailure,
    ContractUnsupportedError,
    ContractViolationError,
    CursorExpiredError,
    DatabaseClosedError,
    DurabilityFailureError,
    FeltDBError,
    ForbiddenError,
    IdempotencyConflictError,
    IdempotencyUnverifiableError,
    InvalidRequestError,
    JournalCorruptionError,
    LocalStateLockedError,
    ModelMismatchError,
    NotFoundError,
    ReadOnlyError,
    RecoveryRequiredError,
    ServiceUnavailableError,
    SnapshotExpiredError,
    StorageError,
    StorageFullError,
    StorageSyncFailedError,
    StorageWriteFailedError,
    UniqueViolationError,
    UnsupportedDurableFormatError,
    VersionConflictError,
    WrongEventLoopError,
)
from feltdb_async.limits import Limits

__all__ = [
    "ArrayRemove",
    "ArrayUnion",
    "AuthenticationRequiredError",
    "Backend",
    "Capabilities",
    "Change",
    "Collection",
    "CollectionContract",
    "CollectionReader",
    "Commit",
    "CommitOutcomeUnknownError",
    "CommitResult",
    "CommitTime",
    "ConditionFailure",
    "ConditionalConflictError",
    "Contract",
    "ContractUnsupportedError",
    "ContractViolationError",
    "CursorExpiredError",
    "Database",
    "DatabaseClosedError",
    "Deployment",
    "Descending",
    "DurabilityFailureError",
    "Feed",
    "FeltDBError",
    "FieldContract",
    "File",
    "ForbiddenError",
    "HistoryEntry",
    "IdempotencyConflictError",
    "IdempotencyUnverifiableError",
    "ImportResult",
    "Increment",
    "Index",
    "InvalidRequestError",
    "JournalCorruptionError",
    "Limits",
    "LiveQuery",
    "LocalStateLockedError",
    "Memory",
    "ModelMismatchError",
    "NotFoundError",
    "Page",
    "QueryPlan",
    "ReadBasis",
    "ReadOnlyError",
    "ReadingTransaction",
    "Record",
    "RecoveryRequiredError",
    "Retention",
    "SQLiteWAL",
    "Salvage",
    "ServiceUnavailableError",
    "Snapshot",
    "SnapshotExpiredError",
    "StorageError",
    "StorageFullError",
    "StorageSyncFailedError",
    "StorageWriteFailedError",
    "Transaction",
    "UniqueViolationError",
    "Unset",
    "UnsupportedDurableFormatError",
    "Verification",
    "VersionConflictError",
    "WriteResult",
    "WrongEventLoopError",
    "dump",
    "export_records",
    "from_json",
    "import_records",
    "make_id",
    "make_id_prefix",
    "open_db",
    "restore",
    "salvage",
    "to_json",
]

# Postgres needs an extra, so it is imported on first use, and `import *` leaves it out.
if TYPE_CHECKING:
    from feltdb_async.backends.postgres import Postgres as Postgres
else:

    def __getattr__(name: str) -> type[Backend]:
        if name != "Postgres":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from feltdb_async.backends.postgres import Postgres

        return Postgres
