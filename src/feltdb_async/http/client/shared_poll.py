"""One long poll that serves all the waiting feeds and live queries of a remote handle.

The poll asks for the union of their collections, from the lowest of their revisions. It ends for a waiter when a
commit affects its watch. A waiter that is behind the poll first catches up with reads of its own, so that it delays
no other.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Final

import anyio

from feltdb_async.core.query.feed import FeedPage
from feltdb_async.core.query.watch import Watch, WatchIndex
from feltdb_async.core.read_plan import ReadStep, run_plan_async
from feltdb_async.core.schema.rows import Row, pack_row
from feltdb_async.engine.event_loop import Loop
from feltdb_async.errors import FeltDBError, ServiceUnavailableError

POLL_SECONDS: Final = 15.0
_RETRY_SECONDS: Final = 0.5
# Waiters that join within this time share one restart of the request.
_RESTART_DELAY_SECONDS: Final = 0.02

type Names = Collection[str] | None
"""None stands for all of the users' collections."""
type ReadChanges = Callable[[int, Names, float], Awaitable[FeedPage]]
"""Takes the revision, the names, and the seconds to wait for a commit."""
type ReadRows = Callable[[Sequence[bytes]], Awaitable[list[Row | None]]]


@dataclass(eq=False, slots=True)
class _Waiter:
    watch: Watch
    names: Names
    done: anyio.Event = field(default_factory=anyio.Event)
    page: FeedPage | None = None
    """It stays None if the poll failed."""


class SharedPoll:
    """The waiters of one instance either all name their collections, or all name none."""

    def __init__(self, loop: Loop, read_changes: ReadChanges, read_rows: ReadRows) -> None:
        self._loop = loop
        self._read_changes = read_changes
        self._read_rows = read_rows
        self._index = WatchIndex()
        self._waiters: set[_Waiter] = set()
        self._is_running = False
        self._request = anyio.CancelScope()
        self._since = 0
        self._names: set[str] = set()
        self._name_used_at: dict[str, float] = {}
        """A name stays in the poll for a while, so that its feed can rejoin without restarting the request."""

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        """See `Store.wait_for_changes`. It keeps retrying while the server is unavailable."""
        names = watch.get_collection_names()
        must_read = self._is_running and not self._covers(watch.revision, names)
        while True:
            if must_read:
                try:
                    page = await self._read_changes(watch.revision, names, 0.0)
                except ServiceUnavailableError:
                    pass  # The poll retries for all waiters.
                else:
                    if page.commits:
                        return _select_page(page, watch)
                    is_behind = watch.revision < page.revision < self._since
                    watch.revision = page.revision
                    if is_behind:
                        continue
            if (polled := await self._join(_Waiter(watch, names))) is not None:
                return polled
            if watch.query is not None:
                return FeedPage([], watch.revision)  # The poll failed, perhaps because the store has lost commits.
            must_read = True  # If the poll's error concerns this waiter, its own read raises it.

    def _covers(self, since: int, names: Names) -> bool:
        return since >= self._since and self._names.issuperset(names or ())

    async def _join(self, waiter: _Waiter) -> FeedPage | None:
        self._waiters.add(waiter)
        self._index.add_watch(waiter.watch)
        self._name_used_at.update(dict.fromkeys(waiter.names or (), time.monotonic()))
        if not self._is_running:
            self._is_running, self._since, self._names = True, waiter.watch.revision, {*(waiter.names or ())}
            self._loop.spawn(self._run, if_cancelled=self._release_waiters)
        elif not self._covers(waiter.watch.revision, waiter.names):
            self._request.deadline = min(self._request.deadline, anyio.current_time() + _RESTART_DELAY_SECONDS)
        try:
            await waiter.done.wait()
        finally:
            self._waiters.discard(waiter)
            self._index.remove_watch(waiter.watch)
        return waiter.page

    async def _run(self) -> None:
        try:
            while self._waiters:
                try:
                    with anyio.CancelScope() as self._request:
                        await self._deliver(await self._poll())
                except ServiceUnavailableError:
                    await anyio.sleep(_RETRY_SECONDS)
                except Exception:
                    self._name_used_at.clear()
                    self._release_waiters()
                    await anyio.sleep(_RETRY_SECONDS)
        finally:
            self._is_running = False

    async def _poll(self) -> FeedPage:
        oldest_use = time.monotonic() - POLL_SECONDS
        self._name_used_at = {name: used_at for name, used_at in self._name_used_at.items() if used_at > oldest_use}
        self._since = min(waiter.watch.revision for waiter in self._waiters)
        self._names = {*self._name_used_at}.union(*[waiter.names or () for waiter in self._waiters])
        has_names = next(iter(self._waiters)).names is not None
        return await self._read_changes(self._since, self._names if has_names else None, POLL_SECONDS)

    async def _deliver(self, page: FeedPage) -> None:
        # A waiter that the request did not cover may have joined after the response arrived.
        waiters = [
            waiter
            for waiter in self._waiters
            if waiter.watch.revision < page.revision and self._covers(waiter.watch.revision, waiter.names)
        ]
        affected = await self._find_affected(page, [waiter.watch for waiter in waiters])
        for waiter in self._waiters.intersection(waiters):
            watch = waiter.watch
            selected = _select_page(page, watch) if watch in affected else None
            if selected is not None and (selected.commits or watch.records or watch.query):
                waiter.page = selected
                self._waiters.remove(waiter)
                waiter.done.set()
            else:
                watch.revision = page.revision

    async def _find_affected(self, page: FeedPage, watches: list[Watch]) -> set[Watch]:
        """Live queries are tested against the written records if reading those costs less than running each again."""
        writes = [(name, id, op, version) for commit in page.commits for name, id, op, version, *_ in commit.changes]
        names = {write[0] for write in writes}
        query_watches = {watch for watch in watches if watch.query and watch.query.collection in names}
        must_read_rows = len(writes) < len(query_watches)

        async def read_rows(keys: ReadStep) -> Sequence[bytes | None]:
            nonlocal must_read_rows
            assert isinstance(keys, list)
            if must_read_rows and keys:
                try:
                    return [row and pack_row(*row) for row in await self._read_rows(keys)]
                except FeltDBError:
                    must_read_rows = False  # Each query's own run reports the error, if it concerns that query.
            return [None] * len(keys)

        affected = await run_plan_async(self._index.find_affected(writes), read_rows)
        return affected if must_read_rows else affected | query_watches

    def _release_waiters(self) -> None:
        while self._waiters:
            self._waiters.pop().done.set()


def _select_page(page: FeedPage, watch: Watch) -> FeedPage:
    commits = [commit for commit in page.commits if commit.revision > watch.revision]
    if (names := watch.collections) is not None:
        commits = [
            commit._replace(changes=changes)
            for commit in commits
            if (changes := [change for change in commit.changes if change[0] in names])
        ]
    return FeedPage(commits, page.revision)
