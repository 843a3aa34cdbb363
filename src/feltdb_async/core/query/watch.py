"""Watches on the commit log, and an index that finds the watches which a batch of writes affects."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Final, NamedTuple

from feltdb_async.core.encoding.identifiers import RESERVED_PREFIX
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.query.query_index import QueryIndex
from feltdb_async.core.read_plan import PAUSE, ReadPlan, visit_values
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction.request import WrittenRecord

_WRITES_PER_STEP: Final = 2000

type RecordName = tuple[str, str]
"""A collection and an id."""


class WatchedQuery(NamedTuple):
    collection: str
    where: Sequence[QueryPredicate]


class Watch:
    """A position in the commit log, and the conditions under which a later commit is of interest.

    A commit affects the watch if it writes to one of `collections`, writes one of `records`, or writes a record that
    now matches `query`. Only the changes to `collections` are delivered; None stands for all but the reserved ones.
    The conditions must not change during a wait.
    """

    __slots__ = ("_revision", "collections", "get_dispatched_revision", "query", "records")

    def __init__(
        self,
        revision: int,
        collections: Collection[str] | None = (),
        records: Collection[RecordName] = (),
        query: WatchedQuery | None = None,
    ) -> None:
        self._revision = revision
        self.collections = collections
        self.records = records
        self.query = query
        self.get_dispatched_revision: Callable[[], int] | None = None
        """Set while the watch is idle, so that it advances with the store at no cost per commit."""

    @property
    def revision(self) -> int:
        """Every commit up to this revision has been handled or does not affect the watch."""
        get_revision = self.get_dispatched_revision
        return self._revision if get_revision is None else max(self._revision, get_revision())

    @revision.setter
    def revision(self, revision: int) -> None:
        self._revision = revision

    def get_collection_names(self) -> set[str] | None:
        """Return the collections whose commits can affect the watch."""
        if self.collections is None:
            return None
        names = {*self.collections, *[collection for collection, _ in self.records]}
        return names if self.query is None else names | {self.query.collection}


class WatchIndex:
    """The cost of a lookup follows the number of writes and of affected watches, not the number of watches."""

    def __init__(self) -> None:
        self._by_target: dict[str | RecordName | None, set[Watch]] = {}
        self._by_query: dict[str, QueryIndex[Watch]] = {}

    def add_watch(self, watch: Watch) -> None:
        for target in _list_targets(watch):
            self._by_target.setdefault(target, set()).add(watch)
        if query := watch.query:
            self._by_query.setdefault(query.collection, QueryIndex()).add_query(watch, query.where)

    def remove_watch(self, watch: Watch) -> None:
        for target in _list_targets(watch):
            watches = self._by_target[target]
            watches.remove(watch)
            if not watches:
                del self._by_target[target]
        if query := watch.query:
            index = self._by_query[query.collection]
            index.remove_query(watch)
            if not index:
                del self._by_query[query.collection]

    def find_affected(self, writes: Iterable[WrittenRecord]) -> ReadPlan[set[Watch]]:
        """Watches may be added and removed between the steps. Queries are tested against the rows that are read."""
        affected: set[Watch] = set()
        collections: set[str] = set()
        unread_records: dict[RecordName, None] = {}
        for count, (collection, id, op, _) in enumerate(writes, 1):
            collections.add(collection)
            affected.update(self._by_target.get((collection, id), ()))
            if collection in self._by_query and op in ("insert", "update"):
                unread_records[collection, id] = None
            if not count % _WRITES_PER_STEP:
                yield PAUSE
        for collection in collections:
            affected.update(self._by_target.get(collection, ()))
        if not all(name.startswith(RESERVED_PREFIX) for name in collections):
            affected.update(self._by_target.get(None, ()))

        def match_queries(record_name: RecordName, stored: bytes | None) -> None:
            collection, id = record_name
            if stored is not None and (index := self._by_query.get(collection)):
                _, _, body = unpack_row(stored)
                index.collect_matches(id, decode(body), affected)

        yield from visit_values(unread_records, _make_record_key, match_queries)
        return affected


def _make_record_key(record_name: RecordName) -> bytes:
    collection, id = record_name
    return keys.make_records_prefix(collection) + id.encode()


def _list_targets(watch: Watch) -> set[str | RecordName | None]:
    return {*([None] if watch.collections is None else watch.collections), *watch.records}
