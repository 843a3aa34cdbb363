"""`Engine`: the `Store` over one backend. It assembles the other parts of this package and routes each call to one.

A read runs on a view, through the backend driver. A write goes to the commit actor.
"""

import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Final, Literal

import anyio
from anyio import WouldBlock

from feltdb_async.backends.base import Access, AsyncBackend, Backend, Batch, BlockingBackend
from feltdb_async.backends.declarations import check_event_loop
from feltdb_async.core.encoding.field_paths import SortTerm
from feltdb_async.core.maintenance import cleanup, index_build, time_reset
from feltdb_async.core.maintenance.upgrade import upgrade_format
from feltdb_async.core.maintenance.verify import Verification, verify_store
from feltdb_async.core.query.feed import FeedPage, read_feed
from feltdb_async.core.query.point_reads import ReadContext, load_read_context
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.read_plan import ReadPlan, make_constant_plan
from feltdb_async.core.schema.catalog import Catalog, CatalogCache, Retention
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.keys import FORMAT_VERSION
from feltdb_async.core.schema.metadata import StoreIdentity, build_initial_batch, read_identity
from feltdb_async.core.schema.rows import Row, unpack_row
from feltdb_async.core.transaction import wait_queue
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.engine.async_driver import AsyncDriver
from feltdb_async.engine.background import BackgroundMaintenance, create_maintenance_backoff
from feltdb_async.engine.blocking_driver import BlockingDriver
from feltdb_async.engine.clock import Clock, StoreClock
from feltdb_async.engine.commit_actor import CommitActor, MaintenanceTask
from feltdb_async.engine.driver import BackendDriver, to_read_error
from feltdb_async.engine.event_loop import get_running_loop
from feltdb_async.engine.lifecycle import Lifecycle
from feltdb_async.engine.notifier import CommitNotifier
from feltdb_async.engine.read_only import ReadOnlyCommitActor, reject_write
from feltdb_async.engine.reads import ReadOperations
from feltdb_async.engine.snapshots import EngineSnapshot, SnapshotRegistry
from feltdb_async.errors import CommitOutcomeUnknownError, FeltDBError, NotFoundError, ServiceUnavailableError

type OpenMode = Literal["read_write", "read_only", "bulk_load"]
"""Only `read_write` upgrades the store's format and runs maintenance. Only `bulk_load` opens an unfinished store."""

_NOT_READ: Final[bytes | None] = b"not read"
# Decoding a value counts as one more point read for each 1 KiB.
_LOG2_BYTES_PER_READ: Final = 10


class Engine(ReadOperations):
    """See `Store` for the methods that have no docstring here."""

    principal = None
    store_id: str
    format_version: int

    def __init__(
        self,
        backend: BlockingBackend | AsyncBackend,
        access: Access,
        clock: Clock,
        mode: OpenMode = "read_write",
        create: bool = True,
    ) -> None:
        self.backend: Backend = backend
        self.access = access
        self._mode = mode
        self._may_create = create and mode != "read_only"
        self._loop = loop = get_running_loop()
        check_event_loop(backend, loop.name)
        store_clock = StoreClock(clock, backend.location)
        self._driver: BackendDriver = (
            BlockingDriver(backend, store_clock, loop)
            if isinstance(backend, BlockingBackend)
            else AsyncDriver(backend, store_clock, loop)
        )
        self._catalogs = CatalogCache(backend.get_epoch)
        self._notifier = CommitNotifier(self, self._driver, loop, backend.poll_interval)
        self._maintenance_backoff = create_maintenance_backoff(is_clock_injected=clock is not time.time)
        actor_type = ReadOnlyCommitActor if mode == "read_only" else CommitActor
        self._actor = actor_type(self._driver, loop, self._catalogs, self._publish_batch)
        self._lifecycle = Lifecycle(
            backend,
            self._driver,
            loop,
            initialize=self._initialize,
            serve=self._serve,
            stop_serving=self._actor.stop,
            wake_waiters=self._wake_waiters,
        )
        self.check_usable = self._lifecycle.check_usable
        self._snapshots = SnapshotRegistry(
            self._driver, store_clock, self._catalogs, self.check_usable, self.confirm_commits, backend.max_views
        )
        self._delayed_collections: Collection[str] = ()
        self._recheck_lock = anyio.Lock()

    # Opening and closing

    async def open(self) -> None:
        await self._lifecycle.open()

    async def close(self) -> None:
        await self._lifecycle.close()

    async def _initialize(self) -> None:
        if not self._may_create and await self._driver.is_missing():
            raise self._make_missing_store_error()
        await self._driver.open(self.access)
        identity = await self._driver.read(read_identity(self._mode == "bulk_load"))
        self.store_id, self.format_version = identity or await self._create_store()
        # After a read-only open, the release that wrote the store must still be able to open it.
        # The target of a bulk load must stay unchanged until it is known to be empty.
        if self._mode == "read_write" and self.format_version < FORMAT_VERSION:
            await self._driver.run_write_transaction(lambda: upgrade_format(self._catalogs))
            self.format_version = FORMAT_VERSION

    async def _create_store(self) -> StoreIdentity:
        if not self._may_create:
            raise self._make_missing_store_error()
        identity = StoreIdentity(uuid.uuid4().hex, FORMAT_VERSION)

        def build_batch() -> ReadPlan[Batch]:
            nonlocal identity
            if existing_identity := (yield from read_identity(self._mode == "bulk_load")):
                identity = existing_identity  # Another process created the store first.
                return {}
            return build_initial_batch(identity.store_id)

        await self._driver.run_write_transaction(build_batch)
        return identity

    def _make_missing_store_error(self) -> NotFoundError:
        return NotFoundError(f"There is no store at {self.backend.location}. Check the name; none was created.")

    async def _serve(self) -> None:
        """Run the commit actor and the background tasks, until the actor is stopped or one of them fails."""
        try:
            async with anyio.create_task_group() as background:
                if self._mode != "bulk_load":
                    background.start_soon(self._create_maintenance().run, self._maintenance_backoff)
                background.start_soon(self._notifier.serve_dispatch_requests)
                if self.access == "shared":
                    background.start_soon(self._notifier.poll_store)
                    background.start_soon(self._notifier.listen_to_backend)
                await self._actor.run()
                background.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            failure = group.exceptions[0]
            self._actor.abort()  # If a background task could not start, the actor has not run.
        else:
            return
        # A signal handler can raise here, and asyncio stops only for a bare KeyboardInterrupt or SystemExit.
        raise failure

    def _create_maintenance(self) -> BackgroundMaintenance:
        actor = None if self._mode == "read_only" else self._actor
        return BackgroundMaintenance(self, actor, self._snapshots, self.backend.networked)

    def _publish_batch(self, state: BatchState | None) -> None:
        self._maintenance_backoff.record_activity()
        self._notifier.dispatch_batch(state)
        if state is not None:
            self._snapshots.record_batch(state)

    def _wake_waiters(self) -> None:
        self._notifier.wake_all()
        self._snapshots.wake_waiters()

    # Commits

    def commit(self, request: Request) -> Awaitable[Outcome]:
        self.check_usable()
        if self._delayed_collections and self._is_delayed(request):
            return self._commit_after_rechecks(request)
        return self._actor.commit(request)

    async def commit_all(self, requests: Sequence[Request]) -> list[Outcome | FeltDBError]:
        self.check_usable()
        if self._delayed_collections and any(map(self._is_delayed, requests)):
            await self._finish_rechecks()
        return await self._actor.commit_all(requests)

    async def confirm_commits(self, transaction_id: str) -> None:
        # This takes a write on a networked backend, so a read-only handle rejects it on every backend.
        if self._mode == "read_only":
            reject_write()
        # A server can show a commit that its standby lacks. An empty write transaction waits for that standby.
        if self.backend.networked:
            try:
                await self._actor.run_task(make_constant_plan)
            except CommitOutcomeUnknownError as error:
                error.transaction_id = transaction_id
                raise

    def delay_writes(self, catalog: Catalog) -> None:
        """Make writes wait for the recheck of each collection whose unique keys are incomplete in `catalog`."""
        self._delayed_collections = {
            name for name in catalog.rechecked_collections if catalog.constraints[name].nested_unique_indexes
        }

    def _is_delayed(self, request: Request) -> bool:
        if request.procedure is not None:  # It may write to any collection.
            return True
        return any(operation.collection in self._delayed_collections for operation in request.operations)

    async def _commit_after_rechecks(self, request: Request) -> Outcome:
        await self._finish_rechecks()
        return await self.commit(request)

    async def _finish_rechecks(self) -> None:
        async with self._recheck_lock:
            if self._delayed_collections:
                await self.run_task_until_done(index_build.finish_rechecks)
                self._delayed_collections = ()

    # Reads

    async def get(self, key: bytes) -> Row | None:
        if not (self._lifecycle.is_usable and self._loop.is_current()):
            self.check_usable()
        driver, stored = self._driver, _NOT_READ
        if driver.untimed_read_budget > 0:
            try:
                stored = driver.get_nowait(key)
            except WouldBlock:
                pass
            except Exception as error:
                raise to_read_error(error)  # noqa: B904
        if stored is _NOT_READ:
            stored = await driver.get(key)
        if stored is None:
            driver.untimed_read_budget -= 1
            return None
        driver.untimed_read_budget -= 1 + (len(stored) >> _LOG2_BYTES_PER_READ)
        row = unpack_row(stored)
        # Only a record that can expire needs the store time.
        return await super().get(key) if row[1] else row

    async def read[T](self, plan: Callable[[ReadContext], ReadPlan[T]]) -> T:
        self.check_usable()
        try:
            return await self._driver.read(self._bind_read_context(plan))
        except ServiceUnavailableError:
            if not self.backend.networked:
                raise
        # The connection may have been lost during the read, which is safe to repeat.
        return await self._driver.read(self._bind_read_context(plan))

    def _bind_read_context[T](self, plan: Callable[[ReadContext], ReadPlan[T]]) -> ReadPlan[T]:
        return (yield from plan((yield from load_read_context(self._catalogs))))

    async def get_position(self) -> tuple[int, int]:
        context = await self.read(make_constant_plan)
        return context.metadata.revision, context.now_us

    async def open_snapshot(self, max_age_us: int) -> EngineSnapshot:
        self.check_usable()
        snapshot = await self._snapshots.open_snapshot(max_age_us)
        self._maintenance_backoff.shorten_sleep(max_age_us / 1_000_000)
        return snapshot

    async def read_changes(self, since: int, collections: Collection[str] | None) -> FeedPage:
        return await self.read(lambda context: read_feed(context, since, collections))

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        self.check_usable()
        return await self._notifier.wait_for_changes(watch)

    # Reservations

    async def add_reservation(self, reservation_id: str, scope: wait_queue.Scope, lease_us: int) -> bool:
        # Waiting transactions poll, and must not take the write lock from the transaction that they wait for.
        is_granted = await self.read(
            lambda context: wait_queue.read_reservation(context, reservation_id, scope, lease_us)
        )
        if is_granted is not None:
            return is_granted
        return await self._actor.run_task(
            lambda state: wait_queue.add_reservation(state, reservation_id, scope, lease_us)
        )

    def cancel_reservation(self, reservation_id: str) -> None:
        with suppress(FeltDBError):
            self.check_usable()
            self._actor.schedule_task(lambda state: wait_queue.cancel_reservation(state, reservation_id))

    # Schema changes and maintenance

    async def run_task[T](self, task: MaintenanceTask[T]) -> T:
        """Run `task` in a write transaction of its own, and return its result once its writes are stored."""
        self.check_usable()
        return await self._actor.run_task(task)

    async def run_task_until_done(self, task: MaintenanceTask[bool | FeltDBError]) -> None:
        """Repeat `run_task(task)` until it returns True. Other writes can commit between the runs."""
        self.check_usable()
        await self._actor.run_task_until_done(task)

    async def create_index(self, collection: str, terms: tuple[SortTerm, ...], unique: bool) -> None:
        await self.run_task_until_done(lambda state: index_build.build_index(state, collection, terms, unique))

    async def drop_index(self, collection: str, terms: tuple[SortTerm, ...]) -> bool:
        return await self.run_task(lambda state: make_constant_plan(index_build.drop_index(state, collection, terms)))

    async def apply_contract(self, contract: Contract) -> None:
        await self.run_task_until_done(lambda state: index_build.apply_contract(state, contract))

    async def purge(self, key: bytes, principal: str | None = None) -> None:
        await self.run_task_until_done(lambda state: cleanup.purge_record(state, key, principal))

    async def enable_change_index(self, collection: str, partition: str | None) -> None:
        """Build a change index from the current records of `collection`. Every later commit maintains it."""
        await self.run_task_until_done(lambda state: index_build.build_change_index(state, collection, partition))

    async def protect_collection(self, collection: str, hint: str | None) -> None:
        """Reject each write to `collection` that has no procedure, with `hint` in the error. None allows them again."""

        def update_catalog(state: BatchState) -> ReadPlan[None]:
            hints = state.catalog.protected_collections | {collection: hint}
            state.set_catalog(
                replace(
                    state.catalog,
                    protected_collections={name: text for name, text in hints.items() if text is not None},
                )
            )
            return make_constant_plan(None)

        await self.run_task(update_catalog)

    async def verify(self) -> Verification:
        self.check_usable()
        await self._driver.verify_storage()
        return await self.read(verify_store)

    async def compact(self) -> None:
        self.check_usable()
        if self._mode == "read_only":
            reject_write()
        await self._create_maintenance().run_due_tasks()
        await self._driver.compact()

    async def reset_time(self) -> int:
        self.check_usable()
        shift_us = None
        while shift_us is None:
            shift_us = await self._actor.run_task(time_reset.start_time_reset)
        await self._actor.run_task_until_done(time_reset.shift_deadlines)
        return shift_us

    async def get_size(self) -> int | None:
        self.check_usable()
        return await self._driver.get_size()

    async def apply_retention(self, retention: Retention | None) -> Catalog:
        """Store `retention` unless it is None, and return the resulting catalog."""

        def update_catalog(state: BatchState) -> ReadPlan[Catalog]:
            if retention is not None:
                state.set_catalog(state.catalog.with_retention(retention))
            return make_constant_plan(state.catalog)

        catalog = (await self.read(make_constant_plan)).catalog
        is_unchanged = retention is None or catalog.with_retention(retention) == catalog
        return catalog if is_unchanged else await self._actor.run_task(update_catalog)
