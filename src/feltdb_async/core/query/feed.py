"""The change feed: pages of the commit log, filtered by collection."""

from collections.abc import Collection
from typing import Final, NamedTuple

from feltdb_async.core.encoding.identifiers import RESERVED_PREFIX
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.query.watch import Watch, WatchIndex
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.commit_log import LogReader, NumberedCommit, iterate_writes
from feltdb_async.core.transaction.history import read_before_and_after
from feltdb_async.core.transaction.request import ChangeOp
from feltdb_async.errors import CursorExpiredError

_VALUE_BYTES_PER_PAGE: Final = 1024 * 1024
# Running a query again costs less than testing it against more records than this.
_MAX_TESTED_WRITES: Final = 256

type FeedChange = tuple[str, str, ChangeOp, int, bytes | None, bytes | None]
"""The collection, id, operation and version of a write, and the encoded values before and after it."""


class FeedCommit(NamedTuple):
    revision: int
    at_us: int
    transaction_id: str | None
    principal: str | None
    changes: list[FeedChange]


class FeedPage(NamedTuple):
    commits: list[FeedCommit]
    revision: int
    """The last revision that was read from the log. It can be later than the last of `commits`."""


def read_feed(context: ReadContext, since: int, collections: Collection[str] | None) -> ReadPlan[FeedPage]:
    """Return the next commits after `since` that write to `collections`, or to any user collection if it is None."""
    return (yield from _build_page(context, since, (yield from _read_commits(context, since)), collections))


def read_watched_commits(context: ReadContext, watch: Watch) -> ReadPlan[tuple[FeedPage, bool, int]]:
    """Return the next page after `watch.revision`, whether its commits affect the watch, and the store's revision."""
    logged = yield from _read_commits(context, watch.revision)
    page = yield from _build_page(context, watch.revision, logged, watch.collections)
    is_affected = bool(page.commits)
    if not is_affected and logged and (watch.records or watch.query):
        is_affected = yield from _is_watch_affected(watch, logged)
    return page, is_affected, context.metadata.revision


def _is_watch_affected(watch: Watch, logged: list[NumberedCommit]) -> ReadPlan[bool]:
    if query := watch.query:
        write_count = sum(collection == query.collection for collection, _, _, _ in iterate_writes(logged))
        if write_count > _MAX_TESTED_WRITES:
            return True
    index = WatchIndex()
    index.add_watch(watch)
    return bool((yield from index.find_affected(iterate_writes(logged))))


def _read_commits(context: ReadContext, since: int) -> ReadPlan[list[NumberedCommit]]:
    log = LogReader(since, context.metadata.revision, context.catalog.retained_commit_count)
    logged = yield from log.read_next()
    if logged is None:
        raise CursorExpiredError(
            f"The feed cannot continue from revision {truncate_repr(since)}: the store is at revision "
            f"{context.metadata.revision}, and retains at most the last "
            f"{context.catalog.retained_commit_count:,} commits and "
            f"{context.catalog.commit_log_bytes:,} bytes of log. "
            "Read a snapshot, and watch from its revision."
        )
    return logged


def _build_page(
    context: ReadContext, since: int, logged: list[NumberedCommit], collections: Collection[str] | None
) -> ReadPlan[FeedPage]:
    commits, revision, byte_count = [], since, 0
    for revision, at_us, (transaction_id, principal, written) in logged:
        changes: list[FeedChange] = []
        for name, id, op, version in written:
            if name in collections if collections is not None else not name.startswith(RESERVED_PREFIX):
                before = after = None
                if context.catalog.keeps_history(name):
                    before, after = yield from read_before_and_after(
                        keys.make_records_prefix(name) + id.encode(), revision, op
                    )
                    byte_count += len(before or b"") + len(after or b"")
                changes.append((name, id, op, version, before, after))
        if changes:
            commits.append(FeedCommit(revision, at_us, transaction_id, principal, changes))
        if byte_count > _VALUE_BYTES_PER_PAGE:
            break
    return FeedPage(commits, revision)
