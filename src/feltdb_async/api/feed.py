"""The public interface of the change feed."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self

import anyio

from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value, decode, truncate_repr
from feltdb_async.core.query.feed import FeedCommit, FeedPage
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.request import ChangeOp
from feltdb_async.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class Change:
    """The effect of one commit on one record."""

    collection: str
    id: str
    op: ChangeOp
    version: int
    """The version that was written, or the one that was removed."""
    before: Value | None = None
    """The previous value. Like `after`, it is set only if the collection's history is enabled."""
    after: Value | None = None


@dataclass(frozen=True, slots=True)
class Commit:
    """One commit, with its changes to the watched collections."""

    revision: int
    at: datetime
    transaction_id: str | None
    principal: str | None
    changes: list[Change]


class Subscription:
    """The base of feeds and live queries. Neither holds a resource in the store, so a slow reader delays no one."""

    def __init__(self) -> None:
        self._closed = False
        self._wait_scope: anyio.CancelScope | None = None

    async def close(self) -> None:
        """End the iteration, including for a task that is waiting for the next item."""
        self._closed = True
        if self._wait_scope is not None:
            self._wait_scope.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        if self._wait_scope is not None:
            raise InvalidRequestError("Another task is already waiting on this subscription. Open one for each task.")
        try:
            with anyio.CancelScope() as self._wait_scope:
                yield
        finally:
            self._wait_scope = None


class Feed(Subscription):
    """An async iterator over every commit after a revision, once and in order. Get one from `Database.watch`.

    Cancelling a wait for the next commit loses no commit. If the reader falls behind the retained commit log, the
    iteration raises `CursorExpiredError`.
    """

    def __init__(self, store: Store, since: int, collections: frozenset[str] | None, first_page: FeedPage) -> None:
        super().__init__()
        self._store = store
        self._watch = Watch(since, collections)
        self._unread: deque[FeedCommit] = deque()
        self._add_page(first_page)

    @property
    def revision(self) -> int:
        """The `since` value to resume from. Every commit up to this revision was delivered or filtered out."""
        return self._unread[0].revision - 1 if self._unread else self._watch.revision

    async def __anext__(self) -> Commit:
        while not self._closed:
            if self._unread:
                return to_public_commit(self._unread.popleft())
            with self._until_closed():
                self._add_page(await self._store.wait_for_changes(self._watch))
        raise StopAsyncIteration

    def _add_page(self, page: FeedPage) -> None:
        self._unread.extend(page.commits)
        self._watch.revision = page.revision


async def open_feed(store: Store, since: int | Literal["now"], collections: Iterable[str] | None) -> Feed:
    if since == "now":
        since, _ = await store.get_position()
    if type(since) is not int or since < 0:
        raise InvalidRequestError(f'since must be a revision of at least 0, or "now", not {truncate_repr(since)}.')
    names = None if collections is None else frozenset(collections)
    return Feed(store, since, names, await store.read_changes(since, names))


def to_public_commit(commit: FeedCommit) -> Commit:
    changes = [
        Change(collection, id, op, version, decode(before) if before else None, decode(after) if after else None)
        for collection, id, op, version, before, after in commit.changes
    ]
    return Commit(commit.revision, to_datetime(commit.at_us), commit.transaction_id, commit.principal, changes)
