"""The result types of reads, writes and commits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, overload

from feltdb_async.core.query.query import Index
from feltdb_async.core.transaction.request import Binding, ChangeOp, Outcome


@dataclass(slots=True)
class Record[T]:
    """One version of a record. It is the caller's own copy, so modifying it does not change the store."""

    id: str
    version: int
    """Increases with each write, and is never reused for the same id."""
    value: T
    expires_at: datetime | None = None
    """When the record expires, or None if it does not."""

    # Hidden from type checkers, so that they still report unknown attributes.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            message = f"'Record' object has no attribute {name!r}. What it stores is in its .value."
            raise AttributeError(message, name=name, obj=self)


@dataclass(frozen=True, slots=True)
class WriteResult[T]:
    """The result of a conditional write. It is falsy if the condition failed."""

    updated: bool
    record: Record[T]
    """The record that was written, or else the conflicting record."""
    current_version: int

    def __bool__(self) -> bool:
        return self.updated


@dataclass(slots=True)
class QueryPlan:
    """How a query was executed."""

    index: Index | None
    """The index that was used, or None if the collection's records were scanned."""
    examined: int
    """The number of index entries or records that were examined."""


@dataclass(slots=True)
class Page[T](Sequence[Record[T]]):
    """The result of a query, from one revision. It is a sequence of its records, so it is falsy if it is empty."""

    records: list[Record[T]]
    next_cursor: str | None
    """Pass it as `cursor=` to the same query to read the next page. It is None on the last page."""
    plan: QueryPlan

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Record[T]]:
        return iter(self.records)

    @overload
    def __getitem__(self, index: int) -> Record[T]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record[T]]: ...
    def __getitem__(self, index: int | slice) -> Record[T] | list[Record[T]]:
        return self.records[index]


@dataclass(frozen=True, slots=True)
class HistoryEntry[T]:
    """A version of a record, or its removal. A version from before history was enabled has no `revision` or `at`."""

    version: int
    op: ChangeOp
    value: T | None
    """None for a deletion or an expiry."""
    revision: int | None
    at: datetime | None
    principal: str | None


@dataclass(frozen=True, slots=True)
class CommitResult:
    """The result of a committed transaction. A duplicate has the revisions and versions of the original."""

    transaction_id: str | None
    duplicate: bool
    binding: Binding | None
    """For a duplicate, whether its request could be compared with the original request. Otherwise None."""
    state_before: int
    """The revision before the commit."""
    state_after: int
    """The revision after the commit."""
    versions: dict[tuple[str, str], int | None]
    """By collection and id, the new version of each record written, or None if it was deleted."""


def make_commit_result(transaction_id: str | None, outcome: Outcome) -> CommitResult:
    versions = {
        (collection, id): version if op in ("insert", "update") else None
        for collection, id, op, version in outcome.written
    }
    duplicate = outcome.binding is not None
    return CommitResult(transaction_id, duplicate, outcome.binding, outcome.state_before, outcome.state_after, versions)
