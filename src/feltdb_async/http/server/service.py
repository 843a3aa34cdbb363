"""The state that the routes of one store share: keys, client snapshots, metrics and long polls."""

import secrets
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Final

import anyio

from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_store
from feltdb_async.core.query.feed import FeedPage
from feltdb_async.core.query.watch import Watch
from feltdb_async.engine.engine import Engine
from feltdb_async.engine.event_loop import get_running_loop
from feltdb_async.errors import InvalidRequestError, ServiceUnavailableError, SnapshotExpiredError
from feltdb_async.http.protocol.codec import expose_message
from feltdb_async.http.server.attachment_guard import AttachmentGuard
from feltdb_async.http.server.authorization import AuthorizedSnapshot, AuthorizedStore
from feltdb_async.http.server.keys import ServerKeys, get_key_record_name
from feltdb_async.http.server.metrics import Metrics
from feltdb_async.sync import SyncServer

_MAX_SNAPSHOTS_PER_KEY: Final = 4096
_IDLE_SNAPSHOT_SECONDS: Final = 300
_MAX_CACHED_STORES: Final = 1024
_KEY_RECHECK_SECONDS: Final = 0.05
_HOST_POLL_SECONDS: Final = 0.25


class SnapshotLeases:
    """Clients' snapshots. Each belongs to the key that opened it, and expires at `max_age` or after 5 idle minutes."""

    def __init__(self) -> None:
        self._by_key: dict[str, dict[str, tuple[AuthorizedSnapshot, float]]] = {}
        self._next_cleanup_at = 0.0

    async def open_snapshot(self, store: AuthorizedStore, max_age_us: int) -> tuple[str, AuthorizedSnapshot]:
        snapshot = await store.open_snapshot(max_age_us)
        snapshots = self._by_key.setdefault(store.key.id, {})
        if len(snapshots) >= _MAX_SNAPSHOTS_PER_KEY:
            snapshot.release()
            message = f"This key has {_MAX_SNAPSHOTS_PER_KEY:,} open snapshots, which is the maximum. Close some first."
            raise expose_message(ServiceUnavailableError(message))
        id = secrets.token_hex(12)
        snapshots[id] = snapshot, time.monotonic()
        return id, snapshot

    def get(self, store: AuthorizedStore, id: str) -> AuthorizedSnapshot:
        snapshots = self._by_key.get(store.key.id, {})
        if id not in snapshots:
            raise SnapshotExpiredError(
                "The snapshot is closed, exceeded its max_age, or belongs to another server process. Open a new "
                "snapshot."
            )
        snapshots[id] = snapshots[id][0], time.monotonic()
        return snapshots[id][0]

    def release(self, store: AuthorizedStore, id: str) -> None:
        if entry := self._by_key.get(store.key.id, {}).pop(id, None):
            entry[0].release()

    def release_expired(self) -> None:
        if (now := time.monotonic()) < self._next_cleanup_at:
            return
        self._next_cleanup_at = now + 1
        for key_id, snapshots in list(self._by_key.items()):
            for id, (snapshot, used_at) in list(snapshots.items()):
                if snapshot.is_too_old() or now - used_at > _IDLE_SNAPSHOT_SECONDS:
                    snapshots.pop(id)[0].release()
            if not snapshots:
                del self._by_key[key_id]


class Service:
    def __init__(self, db: Database, sync: SyncServer | None = None) -> None:
        if not isinstance(db, Database) or not isinstance(engine := get_store(db), Engine):
            raise InvalidRequestError(
                "db must be an open database with a local store, not a remote one or another object."
            )
        if sync is not None and not isinstance(sync, SyncServer):
            raise InvalidRequestError(
                f"sync must be the result of `await SyncServer.open(...)`, not {type(sync).__name__}."
            )
        self.db = db
        self.sync = sync
        self.store_id = db.deployment.store_id
        self.keys = ServerKeys(db)
        self.snapshots = SnapshotLeases()
        self.metrics = Metrics()
        self.parsing_limiter = anyio.CapacityLimiter(2)
        """Limits the threads that parse large bodies. A web framework's handlers can exhaust anyio's default
        limiter.
        """
        self._engine = engine
        self._attachment_guard = AttachmentGuard(db, self._engine)
        self._stores_by_key_id: dict[str, AuthorizedStore] = {}
        self._waits: set[anyio.CancelScope] = set()
        self._is_polling_host = False
        self._has_ended_waits = False

    async def authenticate(self, authorization: str | None) -> AuthorizedStore:
        """Return the store of the header's key. The key is read each time, so a revocation by any process is
        immediate.
        """
        self.snapshots.release_expired()
        scheme, _, token = (authorization or "").partition(" ")
        key = await self.keys.authenticate(token.strip() if scheme.lower() == "bearer" else "")
        if key.id not in self._stores_by_key_id:
            if len(self._stores_by_key_id) >= _MAX_CACHED_STORES:
                self._stores_by_key_id.clear()
            self._stores_by_key_id[key.id] = AuthorizedStore(self._engine, key, self.keys, self._attachment_guard)
        return self._stores_by_key_id[key.id]

    async def confirm_key(self, store: AuthorizedStore, checked_at: float) -> float:
        """Check the key again unless `checked_at` is recent. Return the monotonic time of the last check."""
        if (now := time.monotonic()) - checked_at < _KEY_RECHECK_SECONDS:
            return checked_at
        await self.keys.require_active(store.key.id)
        return now

    def create_database(self, store: AuthorizedStore) -> Database:
        """Return a `Database` that is limited to the scopes of `store`."""
        return Database(store, self.db.deployment, self.db.capabilities())

    @property
    def is_stopping(self) -> bool:
        """Whether the uvicorn server of this process has begun to stop.

        uvicorn waits for open responses before it sends the lifespan's shutdown event, which a mounted application
        does not receive anyway. So the server is found through its signal handler, a bound method.
        """
        host = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        return self._has_ended_waits or getattr(host, "should_exit", False) is True

    def end_waits(self) -> None:
        """End every current and future long poll and event stream."""
        self._has_ended_waits = True
        self._cancel_waits()

    def _cancel_waits(self) -> None:
        for wait in self._waits:
            wait.cancel()

    async def _end_waits_on_stop(self) -> None:
        try:
            while self._waits:
                await anyio.sleep(_HOST_POLL_SECONDS)
                if self.is_stopping:
                    self._cancel_waits()
        finally:
            self._is_polling_host = False

    @contextmanager
    def open_wait_scope(self) -> Iterator[anyio.CancelScope]:
        """Yield a cancel scope that is cancelled when the server stops."""
        with anyio.CancelScope() as wait:
            if self.is_stopping:
                wait.cancel()
            self._waits.add(wait)
            if not self._is_polling_host:
                self._is_polling_host = True
                get_running_loop().spawn(self._end_waits_on_stop)
            try:
                yield wait
            finally:
                self._waits.remove(wait)

    async def wait_for_changes(
        self, store: AuthorizedStore, since: int, collections: Collection[str] | None, timeout: float
    ) -> FeedPage:
        """Return the next commits, or an empty page after `timeout` seconds. A revocation also ends the wait."""
        watch = Watch(since, collections, [get_key_record_name(store.key.id)])
        page = None
        if not self.is_stopping:
            with self.open_wait_scope(), anyio.move_on_after(timeout):
                page = await store.wait_for_changes(watch)
        await self.keys.require_active(store.key.id)
        return FeedPage([], watch.revision) if page is None else page
