"""The data types of a commit: its request and its outcome. A request is validated before it is constructed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.merge import Merge, merge_changes

type OperationKind = Literal["insert", "put", "update", "upsert", "delete", "delete_if_present", "ensure"]
"""`ensure` is insert-if-absent. An existing record is unchanged, and must have the same `FINGERPRINT_FIELD`."""
ChangeOp = Literal["insert", "update", "delete", "expire"]
Binding = Literal["verified", "legacy-unverified"]

type WrittenRecord = tuple[str, str, ChangeOp, int]
"""One change that a commit made: the collection, id, operation, and the version written or removed."""

MERGE_KINDS = ("update", "upsert", "ensure")
NO_EXPIRY = 0
FINGERPRINT_FIELD = "fingerprint"


@dataclass(slots=True)
class Operation:
    kind: OperationKind
    collection: str
    id: str
    key: bytes
    body: bytes
    """The encoded value or the encoded changes. It is empty for a delete."""
    expected_version: int | None = None
    ttl_us: int | None = None
    """None keeps the record's expiry, and `NO_EXPIRY` clears it."""
    where: Sequence[QueryPredicate] = ()
    """Skips the operation unless the record matches."""
    merge: Merge = merge_changes
    """A model supplies a function that also stores its defaults, and rejects a value that it could not decode."""
    fields: dict[str, Any] | None = None
    """A shallow copy of the value, so that indexing need not decode `body`. The caller still owns its containers."""


@dataclass(slots=True)
class Condition:
    """Requires that a record is absent, or that it exists with the given `version` and `fields`."""

    collection: str
    id: str
    key: bytes
    absent: bool = False
    version: int | None = None
    fields: bytes | None = None
    is_lease: bool = False
    """If True, `fields` identify the lease owner. The digest omits them, since a retry may hold a newer lease."""
    until: str | None = None
    """The field that holds the end time of the lease, if the record does not expire with the lease."""
    nested_fields: bytes | None = None
    """A list of `[path, operand]`, sorted by path. `fields` holds only the top-level ones, by literal name."""

    @property
    def size(self) -> int:
        return len(self.key) + len(self.fields or b"") + len(self.nested_fields or b"")


@dataclass(slots=True)
class QueryFence:
    collection: str
    where: Sequence[QueryPredicate]
    matched: set[str] | None
    """The ids that matched, or None if there were too many. A change to any older record is then a conflict."""


@dataclass(slots=True)
class Fence:
    """The reads made at `revision`, whose results must be unchanged at commit time."""

    revision: int
    records: Sequence[tuple[str, str]]
    queries: Sequence[QueryFence]
    first_expiry: tuple[int, str, str] | None = None
    """The earliest expiry among the records read, with that record's collection and id."""
    epoch: int | None = None
    """The backend's epoch at the read. It is None, and not validated, if an HTTP peer did not send it."""


@dataclass(slots=True)
class Request:
    operations: Sequence[Operation]
    size: int
    """The approximate size in bytes."""
    conditions: Sequence[Condition] = ()
    fences: Sequence[Fence] = ()
    transaction_id: str | None = None
    digest: bytes = b""
    principal: str | None = None
    reservation_id: str | None = None
    """Set only by `transact`: the id of its reservation, or an empty string if it has none."""
    result: bytes | None = None
    """The encoded return value of a `transact` function, which the idempotency record stores."""
    procedure: Callable[[Any], ReadPlan[None]] | None = None
    """A `procedure.Procedure`, which runs after the operations. It permits writes to write-protected collections.

    Its argument is a `ProcedureContext`, which this module cannot import without a cycle.
    """
    is_deferrable: bool = True
    """Whether the sender waits and resends it if it is deferred. If not, it ignores exclusive reservations."""


@dataclass(slots=True)
class Outcome:
    state_before: int
    state_after: int
    written: Sequence[WrittenRecord]
    expires_us: int = 0
    """The expiry of the record, if the request has exactly one operation."""
    merged: bytes | None = None
    """The encoded value of that record, if it differs from the body of the operation."""
    result: bytes | None = None
    """The encoded return value of a `transact` function."""
    binding: Binding | None = None
    """Set only if the request was a duplicate."""
