"""The error classes. Every failure is a `FeltDBError`, with one subclass for each stable code.

The functions at the end of this module are for the library's own layers, and are not public.
"""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal

Predicate = Literal["version", "present", "missing", "fields", "unique", "lease", "fence", "deferred"]

_CONFLICTING_ROW_KEY: Final = "_conflicting_row"


class FeltDBError(Exception):
    """The base of every error that the database raises."""

    code: ClassVar[str] = "INTERNAL"
    """A stable name for the cause."""
    status: ClassVar[int] = 500
    """The HTTP status that a server responds with."""
    committed: ClassVar[Literal[False, "unknown"]] = False
    """False if the call wrote nothing, or "unknown" if it may have written."""

    record: tuple[str, str] | None = None
    """The collection and id of the record that violated a contract or a unique index, on a local store."""
    request_id: str | None = None
    """The id that the server gave the request, if the error came from a server."""


class InvalidRequestError(FeltDBError):
    """An argument is invalid or exceeds a limit. Nothing was written."""

    code = "INVALID_REQUEST"
    status = 400


class ContractViolationError(FeltDBError):
    """A write, or stored data, violates a contract. Nothing was written."""

    code = "CONTRACT_VIOLATION"
    status = 422


class ModelMismatchError(ContractViolationError):
    """A stored value fails validation by the model that it is read through. The caller's input is not at fault."""

    status = 500


class WrongEventLoopError(FeltDBError):
    """The handle was used on an event loop other than the one that opened it."""

    code = "WRONG_EVENT_LOOP"


class NotFoundError(FeltDBError):
    """The record to change, or the store to open, does not exist."""

    code = "NOT_FOUND"
    status = 404


class CursorExpiredError(FeltDBError):
    """The change feed no longer has the commits after the requested revision."""

    code = "CURSOR_EXPIRED"
    status = 410


class SnapshotExpiredError(FeltDBError):
    """The snapshot was closed, or has exceeded its `max_age`."""

    code = "SNAPSHOT_EXPIRED"
    status = 410


@dataclass(frozen=True, slots=True)
class ConditionFailure:
    """The condition that rejected a commit, with its expected and actual values."""

    predicate: Predicate
    collection: str
    id: str
    expected: Any
    actual: Any

    @property
    def key(self) -> str:
        """The record's name as `collection:id`, for logs."""
        return f"{self.collection}:{self.id}"


class ConditionalConflictError(FeltDBError):
    """A condition did not hold, so nothing was written. `failure` identifies the condition."""

    code = "PRECONDITION_FAILED"
    status = 409

    def __init__(self, message: str, failure: ConditionFailure) -> None:
        super().__init__(message)
        self.failure = failure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.failure), self.__dict__


class UniqueViolationError(ConditionalConflictError):
    """Two records would share the values of a unique index. Retrying does not help."""


class LeaseLostError(ConditionalConflictError):
    """The lease or the job's claim has expired, or passed to another holder. Stop the work that it guarded."""

    code = "LEASE_LOST"


class VersionConflictError(FeltDBError):
    """`transact` had a conflict on each of its `attempts`."""

    code = "VERSION_CONFLICT"
    status = 409


class IdempotencyConflictError(FeltDBError):
    """The transaction id was already used for a different request."""

    code = "IDEMPOTENCY_CONFLICT"
    status = 409


class IdempotencyUnverifiableError(FeltDBError):
    """The transaction id is known, but its request cannot be compared with this one."""

    code = "IDEMPOTENCY_UNVERIFIABLE"
    status = 409


class StorageError(FeltDBError):
    """The write is not committed, even after a crash. The handle remains usable."""

    status = 503


class StorageFullError(StorageError):
    """There is no space for the write."""

    code = "STORAGE_FULL"
    status = 507


class StorageWriteFailedError(StorageError):
    """The storage rejected the write."""

    code = "STORAGE_WRITE_FAILED"


class StorageSyncFailedError(StorageError):
    """The storage could not flush the write, which was then erased."""

    code = "STORAGE_SYNC_FAILED"


class DurabilityFailureError(FeltDBError):
    """The write may or may not be stored. The handle accepts no more writes."""

    code = "DURABILITY_FAILURE"
    status = 503
    committed = "unknown"


class RecoveryRequiredError(FeltDBError):
    """An earlier write's outcome is unknown, or the store's files were deleted or replaced. Reopen it to write."""

    code = "RECOVERY_REQUIRED"
    status = 503


class CommitOutcomeUnknownError(FeltDBError):
    """The response to a write was lost. Retry it with the same transaction id to learn the outcome."""

    code = "COMMIT_OUTCOME_UNKNOWN"
    status = 503
    committed = "unknown"
    transaction_id: str | None = None


class ServiceUnavailableError(FeltDBError):
    """The store could not be opened or read, or a write was never sent."""

    code = "SERVICE_UNAVAILABLE"
    status = 503


class LocalStateLockedError(FeltDBError):
    """The store is open elsewhere, with an `access` mode that excludes this handle."""

    code = "STATE_LOCKED"
    status = 503


class DatabaseClosedError(FeltDBError):
    """The handle is closed, or belongs to the process that this one was forked from."""

    code = "DATABASE_CLOSED"
    status = 503


class JournalCorruptionError(FeltDBError):
    """Stored data is corrupt. The files are not modified."""

    code = "STORE_CORRUPT"


class UnsupportedDurableFormatError(FeltDBError):
    """The target is not a store, or is in a newer format. The files are not modified."""

    code = "UNSUPPORTED_FORMAT"


class AuthenticationRequiredError(FeltDBError):
    """The request had no key, or one that is unknown, expired or revoked."""

    code = "AUTHENTICATION_REQUIRED"
    status = 401


class ForbiddenError(FeltDBError):
    """The key's scopes do not allow the operation."""

    code = "FORBIDDEN"
    status = 403


class ReadOnlyError(ForbiddenError):
    """The handle was opened with `read_only=True`. Nothing was written."""

    code = "READ_ONLY"


class ContractUnsupportedError(FeltDBError):
    """This deployment or installation does not support the operation."""

    code = "CONTRACT_UNSUPPORTED"
    status = 501


def clone_error[E: FeltDBError](error: E) -> E:
    """Return a copy of `error` to raise in another task, so that the two share no traceback."""
    clone = copy.copy(error)
    clone.__cause__ = error.__cause__
    return clone


def get_conflicting_row(error: ConditionalConflictError) -> tuple[int, int, bytes] | None:
    """Return the stored row that failed the condition, for calls that return a conflict instead of raising it."""
    return vars(error).get(_CONFLICTING_ROW_KEY)


def set_conflicting_row(error: ConditionalConflictError, row: tuple[int, int, bytes] | None) -> None:
    """Attach `row` to `error`. It survives `clone_error` and pickling."""
    vars(error)[_CONFLICTING_ROW_KEY] = row
