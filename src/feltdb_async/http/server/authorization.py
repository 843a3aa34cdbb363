"""Authorization: a view of the store that is limited to one key's scopes.

Invariants:

- Routes read and write records only through these classes, which check the scopes before they call the engine.
- Every commit carries the key's principal, and every reservation id is prefixed with the key's id.
- Lists of collections, contracts and feed pages omit whatever the key may not read.
"""

import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Final

import anyio

from feltdb_async.core.encoding.field_paths import SortTerm, parse_terms
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.feed import FeedPage
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.query.query import CountResult, Index, Query, QueryResult
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.read_plan import RangeCursor, ReadPlan, visit_values
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.keys import split_record_key
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.external_fields import QUEUE_PREFIX
from feltdb_async.core.transaction.history import StoredVersion
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.core.transaction.wait_queue import Scope
from feltdb_async.engine.deferred_writes import get_blocker
from feltdb_async.engine.engine import Engine
from feltdb_async.engine.reads import ReadOperations
from feltdb_async.engine.snapshots import EngineSnapshot
from feltdb_async.errors import FeltDBError, ForbiddenError, InvalidRequestError
from feltdb_async.http.server.attachment_guard import AttachmentGuard
from feltdb_async.http.server.idempotency_guard import IdempotencyGuard
from feltdb_async.http.server.keys import Key, Keys
from feltdb_async.http.server.scopes import Scopes
from feltdb_async.work.jobs import INDEX

_MAX_SNAPSHOT_AGE_US: Final = 300_000_000
_MAX_RESERVATION_US: Final = 60_000_000
_MAX_RESERVATIONS_PER_KEY: Final = 256
_MAX_FENCED_COMMITS: Final = 1_000_000
# Fences within this many commits share the engine's index of recent changes.
RECENT_COMMITS: Final = 1000
_QUEUE_INDEX: Final = parse_terms(INDEX)


def count_old_commits(request: Request, revision: int) -> int:
    """Return about how many commits the request's old fences make the store scan while it holds the write lock."""
    return sum(age for fence in request.fences if (age := revision - fence.revision) > RECENT_COMMITS)


class AuthorizedReader:
    def __init__(self, reads: ReadOperations, key: Key, scopes: Scopes, idempotency: IdempotencyGuard) -> None:
        self._reads = reads
        self._idempotency = idempotency
        self.key = key
        self.principal = key.principal
        self.scopes = scopes

    @asynccontextmanager
    async def hold_snapshot(self) -> AsyncIterator[AuthorizedReader]:
        """Yield a reader whose reads all see one state of the store."""
        yield self

    async def read_records[T](self, keys: Sequence[bytes], plan: Callable[[ReadContext], ReadPlan[T]]) -> T:
        """Run a plan that reads only the records at `keys`, or their history."""
        self._require_readable(keys)
        return await self._reads.read(plan)

    def _require_readable(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.scopes.require(*split_record_key(key))

    async def get(self, key: bytes) -> Row | None:
        self.scopes.require(*split_record_key(key))
        return await self._reads.get(key)

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        self._require_readable(keys)
        return await self._reads.get_many(keys)

    async def find(self, query: Query) -> QueryResult:
        self.scopes.require(query.collection)
        return await self._reads.find(query)

    async def count(self, query: Query) -> CountResult:
        self.scopes.require(query.collection)
        return await self._reads.count(query)

    async def list_collections(self) -> list[str]:
        return [name for name in await self._reads.list_collections() if self.scopes.allows(name)]

    async def read_history(self, key: bytes) -> list[StoredVersion]:
        self.scopes.require(*split_record_key(key))
        return await self._reads.read_history(key)

    async def list_indexes(self, collection: str) -> list[Index]:
        self.scopes.require(collection)
        return await self._reads.list_indexes(collection)

    async def get_contract(self) -> Contract | None:
        if (contract := await self._reads.get_contract()) is None:
            return None
        return Contract(
            contract.version, {name: it for name, it in contract.collections.items() if self.scopes.allows(name)}
        )

    async def find_duplicate_outcome(self, transaction_id: str, digest: bytes) -> Outcome | None:
        outcome = await self._reads.find_duplicate_outcome(transaction_id, digest, self.principal)
        return outcome and await self._idempotency.authorize_outcome(outcome)


class AuthorizedSnapshot(AuthorizedReader):
    def __init__(self, snapshot: EngineSnapshot, key: Key, scopes: Scopes, idempotency: IdempotencyGuard) -> None:
        super().__init__(snapshot, key, scopes, idempotency)
        self.revision = snapshot.revision
        self.now_us = snapshot.now_us
        self.epoch = snapshot.epoch
        self.is_too_old = snapshot.is_too_old
        self.release = snapshot.release

    async def read_entries(self, cursor: RangeCursor) -> list[tuple[bytes, bytes]]:
        self.scopes.require_flag()
        return await self._reads.read_entries(cursor)


class AuthorizedStore(AuthorizedReader):
    """The `Store` of one key."""

    def __init__(self, engine: Engine, key: Key, keys: Keys, attachments: AttachmentGuard) -> None:
        scopes = Scopes(key.scopes)
        super().__init__(engine, key, scopes, IdempotencyGuard(key, scopes, keys))
        self.parsing_lock = anyio.Lock()
        """Held while a long request is parsed, so that one key cannot occupy every thread."""
        self._attachments = attachments
        self._engine = engine
        self._reservation_expiries: dict[str, float] = {}

    async def get_position(self) -> tuple[int, int]:
        return await self._engine.get_position()

    async def commit(self, request: Request) -> Outcome:
        (result,) = await self.commit_all([request])
        if get_blocker(result) is not None:
            return await self._idempotency.authorize_outcome(await self._engine.commit(request))
        if isinstance(result, FeltDBError):
            raise result
        return result

    async def commit_all(self, requests: Sequence[Request]) -> list[Outcome | FeltDBError]:
        """Return each request's outcome or error. The requests share a flush, but are not atomic together."""
        errors = [await self._authorize_request(request) for request in requests]
        authorized = [request for request, error in zip(requests, errors, strict=True) if error is None]
        results = await self._engine.commit_all(authorized)
        if self._reservation_expiries:
            for request, result in zip(authorized, results, strict=True):
                if request.reservation_id and isinstance(result, Outcome) and not result.binding:
                    self._reservation_expiries.pop(request.reservation_id, None)
        remaining_results = iter(results)
        return [error or await self._authorize_result(next(remaining_results)) for error in errors]

    async def _authorize_result(self, result: Outcome | FeltDBError) -> Outcome | FeltDBError:
        try:
            return await self._idempotency.authorize_outcome(result) if isinstance(result, Outcome) else result
        except ForbiddenError as error:
            return error

    async def _authorize_request(self, request: Request) -> FeltDBError | None:
        """Return the reason to reject the request, or prepare it to be committed as this key."""
        require = self.scopes.require
        try:
            if not self.scopes.may_read_any:
                raise ForbiddenError("This key's scopes do not allow transactions.")
            for op in request.operations:
                require(op.collection, op.id, write=True)
            for condition in request.conditions:
                require(condition.collection, condition.id)
            for fence in request.fences:
                for collection, id in fence.records:
                    require(collection, id)
                for query in fence.queries:
                    require(query.collection)
            if (
                len(request.fences) > 1
                and count_old_commits(request, (await self.get_position())[0]) > _MAX_FENCED_COMMITS
            ):
                raise InvalidRequestError(
                    f"The fences of this transaction span over {_MAX_FENCED_COMMITS:,} commits in total. Read again."
                )
            await self._attachments.check_request(request)
            self._idempotency.prepare_request(request)
        except FeltDBError as error:
            return error
        request.principal = self.principal
        request.reservation_id = request.reservation_id and self._qualify_reservation_id(request.reservation_id)
        return None

    async def measure_entries(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        """Return the stored size at each key. The sizes are for the server's own use, and never reach a client."""

        sizes: dict[bytes, int] = {}

        def record_size(key: bytes, stored: bytes | None) -> None:
            sizes[key] = len(stored or b"")

        await self._engine.read(lambda _: visit_values(keys, bytes, record_size))
        return sizes

    async def open_snapshot(self, max_age_us: int) -> AuthorizedSnapshot:
        if not self.scopes.may_read_any:
            raise ForbiddenError("This key's scopes do not allow snapshots.")
        # An admin key's snapshot has no age limit, because a backup can take any time.
        max_age_us = max_age_us if self.scopes.is_admin else min(max_age_us, _MAX_SNAPSHOT_AGE_US)
        return AuthorizedSnapshot(
            await self._engine.open_snapshot(max_age_us), self.key, self.scopes, self._idempotency
        )

    @asynccontextmanager
    async def hold_snapshot(self) -> AsyncIterator[AuthorizedReader]:
        snapshot = await self.open_snapshot(_MAX_SNAPSHOT_AGE_US)
        try:
            yield snapshot
        finally:
            snapshot.release()

    async def read_changes(self, since: int, collections: Collection[str] | None) -> FeedPage:
        self._require_feed_scopes(collections)
        return self._filter_page(await self._engine.read_changes(since, collections))

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        self._require_feed_scopes(watch.collections)
        return self._filter_page(await self._engine.wait_for_changes(watch))

    def _require_feed_scopes(self, collections: Collection[str] | None) -> None:
        for collection in collections or ():
            if not self.scopes.allows_any_record(collection):
                self.scopes.require(collection)

    def _filter_page(self, page: FeedPage) -> FeedPage:
        commits, revision = page
        visible = []
        for commit in commits:
            if changes := [change for change in commit.changes if self.scopes.allows(change[0], change[1])]:
                may_see_id = self.scopes.is_admin or commit.principal == self.principal
                visible.append(
                    commit._replace(changes=changes, transaction_id=commit.transaction_id if may_see_id else None)
                )
        return FeedPage(visible, revision)

    async def add_reservation(self, reservation_id: str, scope: Scope, lease_us: int) -> bool:
        # A reservation delays other writers, so it covers only what this key may write.
        writable = [pair for pair in scope if self.scopes.allows(pair[0], pair[1] or None, write=True)]
        reservation_id, lease_us, now = (
            self._qualify_reservation_id(reservation_id),
            min(lease_us, _MAX_RESERVATION_US),
            time.monotonic(),
        )
        self._reservation_expiries = {
            id: expires_at for id, expires_at in self._reservation_expiries.items() if expires_at > now
        }
        # All writers read one wait queue, so each key's share is limited. Skipping a reservation is always safe.
        if not writable or (
            reservation_id not in self._reservation_expiries
            and len(self._reservation_expiries) >= _MAX_RESERVATIONS_PER_KEY
        ):
            return True
        self._reservation_expiries[reservation_id] = now + lease_us / 1_000_000
        return await self._engine.add_reservation(reservation_id, writable, lease_us)

    def cancel_reservation(self, reservation_id: str) -> None:
        self._reservation_expiries.pop(self._qualify_reservation_id(reservation_id), None)
        if self.scopes.may_write_any:
            self._engine.cancel_reservation(self._qualify_reservation_id(reservation_id))

    def _qualify_reservation_id(self, reservation_id: str) -> str:
        return f"{self.key.id}.{reservation_id}"

    async def create_index(self, collection: str, terms: tuple[SortTerm, ...], unique: bool) -> None:
        # Listing or counting jobs requests the queue's index first. A key that only reads succeeds without it.
        is_queue_index = collection.startswith(QUEUE_PREFIX) and terms == _QUEUE_INDEX and not unique
        self.scopes.require(collection, write=not is_queue_index)
        if self.scopes.allows(collection, write=True):
            await self._engine.create_index(collection, terms, unique)

    async def drop_index(self, collection: str, terms: tuple[SortTerm, ...]) -> bool:
        self.scopes.require_flag()
        self.scopes.require(collection)
        return await self._engine.drop_index(collection, terms)

    async def apply_contract(self, contract: Contract) -> None:
        # Workers apply their contract at every start. Applying one that is not newer requires no scope.
        current = await self._engine.get_contract()
        if current is None or current.version < contract.version:
            self.scopes.require_flag()
            await self._engine.apply_contract(contract)

    async def purge(self, key: bytes) -> None:
        self.scopes.require_flag()
        self.scopes.require(*split_record_key(key))
        await self._engine.purge(key, self.principal)

    async def verify(self) -> Verification:
        self.scopes.require_flag()
        return await self._engine.verify()

    async def compact(self) -> None:
        self.scopes.require_flag()
        await self._engine.compact()

    async def reset_time(self) -> int:
        self.scopes.require_flag()
        return await self._engine.reset_time()

    async def get_size(self) -> int | None:
        self.scopes.require_flag()
        return await self._engine.get_size()

    async def close(self) -> None:
        """Do nothing, because the host application owns the engine."""
