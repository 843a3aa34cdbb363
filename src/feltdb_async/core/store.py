"""The protocols through which the public API uses a store, whether it is a local engine or a remote server."""

from collections.abc import Awaitable, Collection, Sequence
from typing import Protocol

from feltdb_async.core.encoding.field_paths import SortTerm
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.feed import FeedPage
from feltdb_async.core.query.query import CountResult, Index, Query, QueryResult
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.history import StoredVersion
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.core.transaction.wait_queue import Scope


class Reader(Protocol):
    """Reads records. Each call sees one consistent state of the store."""

    async def get(self, key: bytes) -> Row | None: ...

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]: ...

    async def find(self, query: Query) -> QueryResult: ...

    async def count(self, query: Query) -> CountResult: ...


class StoreReader(Reader, Protocol):
    """Reads records, history, indexes, the contract and idempotency records."""

    async def list_collections(self) -> list[str]: ...

    async def read_history(self, key: bytes) -> list[StoredVersion]: ...

    async def list_indexes(self, collection: str) -> list[Index]: ...

    async def get_contract(self) -> Contract | None: ...

    async def find_duplicate_outcome(self, transaction_id: str, digest: bytes) -> Outcome | None:
        """Return the outcome that a commit under `transaction_id` would return, or None if the id is unused."""


class SnapshotReader(StoreReader, Protocol):
    """A reader whose calls all see the same state of the store."""

    @property
    def revision(self) -> int: ...

    @property
    def now_us(self) -> int: ...

    @property
    def epoch(self) -> int | None:
        """The backend's epoch that `revision` belongs to, or None if the server is too old to report it."""

    async def read_entries(self, cursor: RangeCursor) -> list[tuple[bytes, bytes]]:
        """Return the next keys and values of `cursor`, in their stored encoding."""

    def release(self) -> None: ...


class Store(StoreReader, Protocol):
    """Reads, commits and maintenance operations on one store."""

    @property
    def principal(self) -> str | None:
        """The principal to which a server attributes these commits, or None."""

    def commit(self, request: Request) -> Awaitable[Outcome]: ...

    async def open_snapshot(self, max_age_us: int) -> SnapshotReader: ...

    async def get_position(self) -> tuple[int, int]:
        """Return the current revision and the store time in microseconds."""

    async def read_changes(self, since: int, collections: Collection[str] | None) -> FeedPage:
        """Return the next page of the feed after the revision `since`, without waiting for a commit."""

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        """Wait until a commit after `watch.revision` may affect the watch, and return the page that contains it.

        Meanwhile `watch.revision` advances past the commits that do not, so a cancelled wait keeps its progress.
        The caller advances it past the page.
        """

    async def add_reservation(self, reservation_id: str, scope: Scope, lease_us: int) -> bool:
        """Add or renew `reservation_id` for `lease_us`. Return True if no earlier reservation overlaps `scope`."""

    def cancel_reservation(self, reservation_id: str) -> None:
        """Cancel a reservation without waiting. If the cancellation is lost, the reservation expires."""

    async def create_index(self, collection: str, terms: tuple[SortTerm, ...], unique: bool) -> None: ...

    async def drop_index(self, collection: str, terms: tuple[SortTerm, ...]) -> bool: ...

    async def apply_contract(self, contract: Contract) -> None: ...

    async def purge(self, key: bytes) -> None: ...

    async def verify(self) -> Verification: ...

    async def compact(self) -> None: ...

    async def reset_time(self) -> int:
        """Set store time back to the clock, and return the interval in microseconds."""

    async def get_size(self) -> int | None: ...

    async def close(self) -> None: ...
