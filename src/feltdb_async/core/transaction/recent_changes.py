"""An index of recently written records, so that validating a fence costs in proportion to the fence.

Without it, each of N concurrent transactions would read the changes of all the others. With it, a change is read
once: a fence looks up its records by id, and the candidates for its queries by their conditions.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Final

from feltdb_async.core.encoding.values import decode
from feltdb_async.core.query.key_index import KeyIndex, group_conditions
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.query.query_index import KeyGroup
from feltdb_async.core.read_plan import AdaptiveBatchSize, ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction.commit_log import LogReader, NumberedCommit

type RowReader = Callable[[list[bytes]], ReadPlan[list[bytes | None]]]

_MAX_BYTES: Final = 48 * 1024 * 1024
_MIN_TRIM_BYTES: Final = 512 * 1024
_BYTES_PER_CHANGE: Final = 160
# Testing this many candidates is cheaper than a lookup by another condition.
_FEW_CANDIDATES: Final = 2
# Listing a key of a range costs about this many times less than testing a candidate.
_KEYS_PER_CANDIDATE: Final = 32


def read_stored_rows(record_keys: list[bytes]) -> ReadPlan[list[bytes | None]]:
    rows: list[bytes | None] = yield record_keys
    return rows


def visit_rows(
    read_rows: RowReader, collection: str, ids: Iterable[str], visit: Callable[[str, bytes], None]
) -> ReadPlan[None]:
    """Call `visit` with the id and row of each record that is stored, in reads of bounded size."""
    prefix, batch_size = keys.make_records_prefix(collection), AdaptiveBatchSize()
    for chunk in batch_size.iter_batches(ids):
        rows = yield from read_rows([prefix + id.encode() for id in chunk])
        batch_size.adapt_to_values(rows)
        for id, stored in zip(chunk, rows, strict=True):
            if stored is not None:
                visit(id, stored)


@dataclass(slots=True)
class _PartialIndex:
    """The index holds the current values of the records in this slice of a collection's changes."""

    index: KeyIndex
    start: int
    stop: int


class CollectionChanges:
    def __init__(self, name: str, read_rows: RowReader) -> None:
        self._name = name
        self._read_rows = read_rows
        self.revisions: list[int] = []
        self.ids: list[str] = []
        """One entry for each change, in the order of `revisions`."""
        self.last_revision_by_id: dict[str, int] = {}
        self.last_modification = 0, ""
        """The revision and id of the last update or deletion."""
        self._indexes: dict[KeyGroup, _PartialIndex] = {}
        self.examined_count = 0
        """How many changes all lookups so far have indexed or returned as candidates."""

    def count_index_bytes(self) -> int:
        return sum(partial.index.byte_count for partial in self._indexes.values())

    def drop_changes_through(self, revision: int) -> None:
        count = bisect_right(self.revisions, revision)
        del self.revisions[:count], self.ids[:count]
        self.last_revision_by_id = dict(zip(self.ids, self.revisions, strict=True))
        self._indexes.clear()

    def select_changed(self, ids: AbstractSet[str] | None, revision: int) -> list[str]:
        """Return those of `ids` that have changed after `revision`, or all such ids for None."""
        start = bisect_right(self.revisions, revision)
        if ids is not None and len(ids) < len(self.ids) - start:
            return [id for id in ids if self.last_revision_by_id.get(id, 0) > revision]
        return [id for id in dict.fromkeys(self.ids[start:]) if ids is None or id in ids]

    def find_candidates(self, where: Sequence[QueryPredicate], revision: int) -> ReadPlan[list[str]]:
        """Return the ids of the records that have changed after `revision` and may match `where`."""
        start = bisect_right(self.revisions, revision)
        if start == len(self.ids):
            return []
        candidates: AbstractSet[str] | None = None
        for conditions in group_conditions(where):
            if candidates is not None and len(candidates) <= _FEW_CANDIDATES:
                break
            index = yield from self._update_index(conditions[0], start)
            max_key_count = math.inf if candidates is None else len(candidates) * _KEYS_PER_CANDIDATE
            if (found := index.find_candidates(conditions, max_key_count)) is not None:
                self.examined_count += len(found) // _KEYS_PER_CANDIDATE
                candidates = found if candidates is None else candidates & found
        self.examined_count += len(ids := self.select_changed(candidates, revision))
        return ids

    def _update_index(self, condition: QueryPredicate, start: int) -> ReadPlan[KeyIndex]:
        """Return the index that serves `condition`, once it has every change from the position `start` on."""
        group = KeyGroup(condition.path, condition.operator == "contains")
        partial = self._indexes.get(group)
        # Starting again is cheaper than indexing a gap that is longer than what the index has.
        if partial is None or start - partial.stop > partial.stop - partial.start:
            partial = self._indexes[group] = _PartialIndex(KeyIndex(group), start, start)
        index = partial.index
        if missing_ids := self.ids[start : partial.start] + self.ids[partial.stop :]:
            self.examined_count += len(missing_ids)
            yield from visit_rows(
                self._read_rows,
                self._name,
                dict.fromkeys(missing_ids),
                lambda id, stored: index.add_record(id, decode(unpack_row(stored)[2])),
            )
            partial.start, partial.stop = min(start, partial.start), len(self.ids)
        return index


class RecentChangeIndex:
    """The changes of the commits after the revision `since`, up to and including `until`."""

    def __init__(self, since: int, read_rows: RowReader = read_stored_rows) -> None:
        self.since = self.until = since
        self.last_commit_us = 0
        self.collections: dict[str, CollectionChanges] = {}
        self._read_rows = read_rows
        self._change_bytes = 0

    def add_commits(self, commits: Iterable[NumberedCommit]) -> None:
        for revision, at_us, (_, _, written) in commits:
            self.until, self.last_commit_us = revision, at_us
            for collection, id, op, _ in written:
                # Reclaiming an expired record changes nothing that a reader can see.
                if op == "expire":
                    continue
                changes = self.collections.get(collection)
                if changes is None:
                    changes = self.collections[collection] = CollectionChanges(collection, self._read_rows)
                changes.revisions.append(revision)
                changes.ids.append(id)
                changes.last_revision_by_id[id] = revision
                if op != "insert":
                    changes.last_modification = revision, id
                self._change_bytes += len(id) + _BYTES_PER_CHANGE

    def count_bytes(self) -> int:
        return self._change_bytes + sum(changes.count_index_bytes() for changes in self.collections.values())

    def drop_commits_through(self, revision: int) -> None:
        self.since = revision
        for changes in self.collections.values():
            changes.drop_changes_through(revision)
        self.collections = {name: changes for name, changes in self.collections.items() if changes.ids}
        self._change_bytes = sum(
            len(id) + _BYTES_PER_CHANGE for changes in self.collections.values() for id in changes.ids
        )


class RecentChanges:
    """A handle's cache of the end of the stored commit log. Only its write transactions use it.

    It is filled from stored entries alone, so a batch that fails leaves nothing in it. Its size is bounded, and it
    drops the commits that fences have stopped asking for.
    """

    def __init__(self) -> None:
        self._index = RecentChangeIndex(0)
        self._is_verified = False
        self._is_full = False
        self._oldest_request: float = math.inf
        self._next_trim_bytes = _MIN_TRIM_BYTES

    def begin_batch(self) -> None:
        self._is_verified = False

    def get_index(self, since: int, newest: int) -> ReadPlan[RecentChangeIndex | None]:
        """Return an index of at least the commits after `since`, or None if the log lacks them or they are too many."""
        self._oldest_request = min(self._oldest_request, since)
        if not self._is_verified:
            self._drop_unused_commits()
        index = self._index
        is_past_gap = since - index.until > index.until - index.since
        if is_past_gap or not (self._is_verified or (yield from self._extend(index, since, newest))):
            index = self._index = RecentChangeIndex(newest)
            self._is_full = False
        self._is_verified = True
        if since < index.since and not self._is_full:
            # Doubling the range makes a series of ever older fences cost linear time in all.
            doubled_since = max(0, min(since, 2 * index.since - newest))
            for start in dict.fromkeys((doubled_since, since)):
                if (yield from self._extend(rebuilt := RecentChangeIndex(start), since, newest)):
                    index = self._index = rebuilt
                    break
        return index if index.since <= since else None

    def _extend(self, index: RecentChangeIndex, since: int, newest: int) -> ReadPlan[bool]:
        """Add the commits up to `newest`, and return True if that succeeds.

        It fails if the log does not continue what `index` holds, or if the commits after `since` do not fit.
        """
        # The last commit is read again, because after a failover other commits can take the same revisions.
        is_overlapping = index.until > index.since
        if index.until > newest:
            return False
        log = LogReader(index.until - is_overlapping, newest, newest)
        while not log.is_finished:
            commits = yield from log.read_next()
            if commits is None or (is_overlapping and commits[0][1] != index.last_commit_us):
                return False
            index.add_commits(commits[is_overlapping:])
            is_overlapping = False
            if index.count_bytes() > _MAX_BYTES:
                self._is_full = True
                index.drop_commits_through((index.since + index.until + 1) // 2)
                if index.since > since:
                    return False
        return True

    def _drop_unused_commits(self) -> None:
        """Each time the index has doubled, drop the commits that no fence has needed since the previous time."""
        index = self._index
        if index.count_bytes() > self._next_trim_bytes:
            if index.since < (revision := int(min(self._oldest_request, index.until))):
                self._is_full = False
                index.drop_commits_through(revision)
            self._oldest_request = math.inf
            self._next_trim_bytes = min(max(_MIN_TRIM_BYTES, 2 * index.count_bytes()), _MAX_BYTES * 3 // 4)
