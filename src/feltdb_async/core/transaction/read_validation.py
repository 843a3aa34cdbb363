"""Validates that what a transaction read has not changed.

The commit log names every record written since the read. A fence fails if one of those was read or matched then, or
matches one of its queries now.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Final

from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.query.predicates import matches_all
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.rows import unpack_live_row
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.commit_log import LogReader, number_commits
from feltdb_async.core.transaction.recent_changes import CollectionChanges, RecentChangeIndex, RecentChanges, visit_rows
from feltdb_async.core.transaction.request import Fence, QueryFence
from feltdb_async.errors import ConditionalConflictError, ConditionFailure

# The write lock is held for queries times changes, so a request with more queries than this has a limit on that work.
_MAX_UNLIMITED_QUERIES: Final = 16
MAX_EXAMINED_CHANGES = 250_000
# The number of bytes that one examined change counts towards the size of a batch.
_BYTES_PER_EXAMINED_CHANGE: Final = 64


class FenceValidator:
    """Validates the fences of one batch against the stored commits and the batch's own earlier commits."""

    def __init__(self, state: BatchState, recent_changes: RecentChanges, epoch: int) -> None:
        self._state = state
        self._epoch = epoch
        self._stored_revision = state.metadata.revision - len(state.commits)
        self._recent_changes = recent_changes
        self._own_changes = RecentChangeIndex(self._stored_revision, state.read_uncached)
        self._remaining_changes = math.inf
        recent_changes.begin_batch()

    def check_fences(self, fences: Sequence[Fence], is_transact: bool) -> ReadPlan[None]:
        """Validate the fences of one request. The last fence of a `transact` call covers the reads of its function."""
        query_count = sum([len(fence.queries) for fence in fences])
        self._remaining_changes = MAX_EXAMINED_CHANGES if query_count > _MAX_UNLIMITED_QUERIES else math.inf
        for fence in fences:
            yield from self.check_fence(fence, is_transact and fence is fences[-1])

    def check_fence(self, fence: Fence, can_revalidate: bool) -> ReadPlan[None]:
        """`can_revalidate` says that the sender repeats its reads if the fence is too old, as `transact` does.

        Such a fence may use whatever the log still has, but the write lock is not held for a long scan of the log.
        """
        state = self._state
        if not fence.records and not fence.queries:
            return
        if fence.first_expiry is not None and fence.first_expiry[0] <= state.now_us:
            raise make_fence_conflict(fence.revision, *fence.first_expiry[1:], None, "has expired")
        if fence.epoch not in (None, self._epoch):
            # The revisions and versions that were read may since have been given to other commits.
            raise ConditionalConflictError(
                f"The database server has restarted or failed over since the read at revision {fence.revision}. "
                "Nothing was written; read again.",
                ConditionFailure("fence", _get_first_collection(fence), "", fence.revision, fence.revision),
            )
        age = self._stored_revision - fence.revision
        if age < 0 or (age > state.catalog.retained_commit_count and not can_revalidate):
            raise self._create_too_old_error(fence)
        if age:
            stored_changes = yield from self._recent_changes.get_index(fence.revision, self._stored_revision)
            if stored_changes is not None:
                yield from self._check_changes(fence, stored_changes)
            elif can_revalidate:
                raise self._create_too_old_error(fence)
            else:
                yield from self._scan_log(fence)
        if state.commits:
            new_commits = state.commits[self._own_changes.until - self._stored_revision :]
            self._own_changes.add_commits(number_commits(state.metadata.revision, state.now_us, new_commits))
            yield from self._check_changes(fence, self._own_changes)

    def _scan_log(self, fence: Fence) -> ReadPlan[None]:
        log = LogReader(fence.revision, self._stored_revision, self._state.catalog.retained_commit_count)
        while not log.is_finished:
            commits = yield from log.read_next()
            if commits is None:
                raise self._create_too_old_error(fence)
            index = RecentChangeIndex(fence.revision)
            index.add_commits(commits)
            yield from self._check_changes(fence, index)

    def _check_changes(self, fence: Fence, index: RecentChangeIndex) -> ReadPlan[None]:
        read_at = fence.revision
        for collection, id in fence.records:
            changes = index.collections.get(collection)
            if changes is not None and (changed_at := changes.last_revision_by_id.get(id, 0)) > read_at:
                raise make_fence_conflict(read_at, collection, id, changed_at, "has changed")
        for query in fence.queries:
            changes = index.collections.get(query.collection)
            if changes is None:
                continue
            if query.matched is not None:
                changed_ids = changes.select_changed(query.matched, read_at)
            else:
                changed_ids = [changes.last_modification[1]] if changes.last_modification[0] > read_at else []
            for id in changed_ids:
                raise make_fence_conflict(read_at, query.collection, id, changes.last_revision_by_id[id], "has changed")
            if candidates := (yield from self._find_candidates(fence, query, changes)):
                reject_match = partial(self._reject_match, read_at, query, changes)
                yield from visit_rows(self._state.read_uncached, query.collection, candidates, reject_match)

    def _find_candidates(self, fence: Fence, query: QueryFence, changes: CollectionChanges) -> ReadPlan[list[str]]:
        count_before = changes.examined_count
        candidates = yield from changes.find_candidates(query.where, fence.revision)
        examined_count = changes.examined_count - count_before
        self._state.record_bytes += examined_count * _BYTES_PER_EXAMINED_CHANGE
        self._remaining_changes -= examined_count
        if self._remaining_changes < 0:
            reason = f"has queries that would examine over {MAX_EXAMINED_CHANGES:,} later writes in total"
            raise self._create_too_old_error(fence, reason)
        return candidates

    def _reject_match(
        self, read_at: int, query: QueryFence, changes: CollectionChanges, id: str, stored: bytes
    ) -> None:
        row = unpack_live_row(stored, self._state.now_us)
        if row is not None and matches_all(query.where, id, decode(row[2])):
            raise make_fence_conflict(read_at, query.collection, id, changes.last_revision_by_id[id], "now matches")

    def _create_too_old_error(self, fence: Fence, reason: str = "is older than the log") -> ConditionalConflictError:
        return ConditionalConflictError(
            f"The read basis of revision {fence.revision} {reason}. Nothing was written; read again.",
            ConditionFailure("fence", _get_first_collection(fence), "", fence.revision, self._state.metadata.revision),
        )


def _get_first_collection(fence: Fence) -> str:
    return fence.records[0][0] if fence.records else fence.queries[0].collection


def is_too_old(failure: ConditionFailure, fence: Fence) -> bool:
    """Return True if `fence` failed only because too much was written after it. No record is named then."""
    return failure.predicate == "fence" and not failure.id and failure.expected == fence.revision < failure.actual


def make_fence_conflict(
    read_at: int, collection: str, id: str, changed_at: int | None, problem: str
) -> ConditionalConflictError:
    return ConditionalConflictError(
        f"Since the read at revision {read_at}, the record {format_record_name(collection, id)} {problem}. "
        "Nothing was written; read again and retry.",
        ConditionFailure("fence", collection, id, read_at, changed_at),
    )
