"""Tracks a read set, so that a commit can validate it as a fence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Final, NamedTuple

from blake3 import blake3

from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.query.query import CountResult, Query, QueryResult
from feltdb_async.core.read_plan import AdaptiveBatchSize
from feltdb_async.core.schema.keys import split_record_key
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.store import SnapshotReader
from feltdb_async.core.transaction.request import Fence, QueryFence

_MAX_TRACKED_MATCHES: Final = 100_000


@dataclass(frozen=True, slots=True)
class ReadBasis:
    """The state of records and queries at `revision`. Get one from `Database.read_basis`, and pass it to `tx.fence`."""

    revision: int
    store_id: str
    _fence: Fence = field(repr=False)


class _QueryRead(NamedTuple):
    """A query that can be repeated, with the digest of its result.

    Its staged rows are kept as the difference from those of the collection's previous query, because a function that
    alternates writes and queries would otherwise use quadratic memory.
    """

    query: Query
    is_count: bool
    added_rows: dict[bytes, Row | None]
    removed_ids: list[bytes]
    digest: bytes


def _digest_result(result: QueryResult | CountResult) -> bytes:
    """A record's version identifies its value and expiry."""
    if isinstance(result, QueryResult):
        return blake3(pack([(id, row[0]) for _, id, row in result.matches])).digest()
    return blake3(pack([result.count, sorted(result.ids), result.first_expiry])).digest()


class FencedReader:
    """Reads a snapshot, and records the keys, queries and earliest expiry that the results depend on."""

    def __init__(self, snapshot: SnapshotReader) -> None:
        self._snapshot = snapshot
        self._versions: dict[bytes, int | None] = {}
        """By key, the version of each record that was read, or None if it was absent."""
        self._query_reads: list[_QueryRead] = []
        self._last_staged: dict[str, Mapping[bytes, Row | None]] = {}
        # Keyed by the identity of `query.where`, which the pages of one iteration share.
        self._queries: dict[int, QueryFence] = {}
        self._first_expiry: tuple[int, str, str] | None = None

    def build_fence(self, extra_keys: Iterable[bytes] = ()) -> Fence:
        records = [split_record_key(key) for key in self._versions | dict.fromkeys(extra_keys)]
        return Fence(
            self._snapshot.revision, records, list(self._queries.values()), self._first_expiry, self._snapshot.epoch
        )

    async def get(self, key: bytes) -> Row | None:
        return (await self.get_many([key]))[0]

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        rows = await self._snapshot.get_many(keys)
        for key, row in zip(keys, rows, strict=True):
            self._versions[key] = None if row is None else row[0]
            if row and row[1]:
                self._record_expiry(row[1], *split_record_key(key))
        return rows

    async def find(self, query: Query) -> QueryResult:
        result = await self._snapshot.find(query)
        self._record_query_read(query, result)
        self._record_matches(query, [id for _, id, _ in result.matches])
        for _, id, row in result.matches:
            if row[1] and id not in query.staged:
                self._record_expiry(row[1], query.collection, id.decode())
        return result

    async def count(self, query: Query) -> CountResult:
        query = replace(query, limit=_MAX_TRACKED_MATCHES + 1)
        result = await self._snapshot.count(query)
        self._record_query_read(query, result)
        self._record_matches(query, result.ids)
        if result.first_expiry is not None:
            self._record_expiry(result.first_expiry[0], query.collection, result.first_expiry[1].decode())
        return result

    async def has_same_results(self, snapshot: SnapshotReader) -> bool:
        """Repeat every read on `snapshot`, and return True if no result differs."""
        remaining_keys, batch_size = iter(self._versions), AdaptiveBatchSize()
        while keys := list(islice(remaining_keys, batch_size.count)):
            rows = await snapshot.get_many(keys)
            if [None if row is None else row[0] for row in rows] != [self._versions[key] for key in keys]:
                return False
            batch_size.adapt(len(rows), sum(len(row[2]) for row in rows if row))
        staged_by_collection: dict[str, dict[bytes, Row | None]] = {}
        for read in self._query_reads:
            staged = staged_by_collection.setdefault(read.query.collection, {})
            staged |= read.added_rows
            for id in read.removed_ids:
                del staged[id]
            query = replace(read.query, staged=staged)
            result = await snapshot.count(query) if read.is_count else await snapshot.find(query)
            if _digest_result(result) != read.digest:
                return False
        return True

    def _record_query_read(self, query: Query, result: QueryResult | CountResult) -> None:
        previous = self._last_staged.get(query.collection, {})
        self._last_staged[query.collection] = staged = query.staged
        added_rows, removed_ids = dict(staged.items() - previous.items()), list(previous.keys() - staged.keys())
        is_count, digest = isinstance(result, CountResult), _digest_result(result)
        self._query_reads.append(_QueryRead(replace(query, staged={}), is_count, added_rows, removed_ids, digest))

    def _record_matches(self, query: Query, ids: Sequence[bytes]) -> None:
        fence = self._queries.setdefault(id(query.where), QueryFence(query.collection, query.where, set()))
        if fence.matched is not None and len(fence.matched) + len(ids) <= _MAX_TRACKED_MATCHES:
            fence.matched.update(map(bytes.decode, ids))
        else:
            fence.matched = None

    def _record_expiry(self, expires_us: int, collection: str, id: str) -> None:
        if self._first_expiry is None or expires_us < self._first_expiry[0]:
            self._first_expiry = expires_us, collection, id
