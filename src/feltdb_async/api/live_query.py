"""Live queries, which run again whenever their page may have changed."""

import math
from contextlib import suppress

import anyio

from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.api.feed import Subscription
from feltdb_async.api.pagination import to_page
from feltdb_async.api.results import Page
from feltdb_async.core.query.query import Query, QueryResult
from feltdb_async.core.query.watch import Watch, WatchedQuery
from feltdb_async.core.store import Store
from feltdb_async.errors import CursorExpiredError


class LiveQuery[T](Subscription):
    """An async iterator over the pages of one query as they change. Get one from `Collection.live`.

    A reader that falls behind receives only the newest page.
    """

    def __init__(self, store: Store, codec: CollectionCodec[T], query: Query, limit: int | None) -> None:
        super().__init__()
        self._store = store
        self._codec = codec
        self._query = query
        self._limit = limit
        self._last_content: object = None
        self._watch: Watch | None = None
        """Matches the commits that can change the last page. None means that the query must run again."""
        self._first_expiry = math.inf

    async def __anext__(self) -> Page[T]:
        while not self._closed:
            with self._until_closed():
                await self._wait_for_invalidation()
                result = await self._store.find(self._query)
                on_page = result.matches[: self._query.limit - 1]
                # A version alone does not identify a value, since a failover can reuse it.
                content = [(id, row[0], hash(row[2])) for _, id, row in on_page], len(result.matches)
                page = (
                    None
                    if content == self._last_content
                    else await to_page(self._codec, self._query, self._limit, result)
                )
                self._update_watch(result, content)
                if page is not None:
                    return page
        raise StopAsyncIteration

    def _update_watch(self, result: QueryResult, content: object) -> None:
        self._last_content, collection = content, self._query.collection
        # The page can change only if one of its records is written, or another record now matches.
        records = [(collection, id.decode()) for _, id, _ in result.matches]
        self._watch = Watch(result.revision, records=records, query=WatchedQuery(collection, self._query.where))
        first_expiry_us = min([row[1] for _, _, row in result.matches if row[1]], default=math.inf)
        self._first_expiry = anyio.current_time() + (first_expiry_us - result.now_us) / 1_000_000

    async def _wait_for_invalidation(self) -> None:
        if self._watch is not None:
            with suppress(CursorExpiredError), anyio.CancelScope(deadline=self._first_expiry):
                await self._store.wait_for_changes(self._watch)
            self._watch = None
