"""The background maintenance of an open store.

It finds the due tasks with an ordinary read, and takes the write lock only to run one.
"""

import logging
import math
from typing import Final

from feltdb_async.core.maintenance import cleanup
from feltdb_async.core.maintenance.index_build import has_stalled_build, resume_builds
from feltdb_async.core.maintenance.time_reset import shift_deadlines
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import RangeCursor, ReadPlan, Scan
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.store_time import is_stored_time_stale
from feltdb_async.engine.commit_actor import CommitActor, MaintenanceTask
from feltdb_async.engine.idle_backoff import IdleBackoff
from feltdb_async.engine.reads import ReadOperations
from feltdb_async.engine.snapshots import SnapshotRegistry
from feltdb_async.errors import DatabaseClosedError

_MIN_INTERVAL_SECONDS: Final = 0.5
_MAX_INTERVAL_SECONDS: Final = 10.0
_IDLE_FRACTION: Final = 0.5
# Expired idempotency records are ignored immediately, so a few sweeps per retention period are enough to erase them.
_SWEEPS_PER_RETENTION: Final = 4

_logger = logging.getLogger("feltdb_async")


def create_maintenance_backoff(is_clock_injected: bool) -> IdleBackoff:
    """An injected clock can jump at any time, so the time until the next expiry is then unknown."""
    max_seconds = _MIN_INTERVAL_SECONDS if is_clock_injected else _MAX_INTERVAL_SECONDS
    return IdleBackoff(_MIN_INTERVAL_SECONDS, max_seconds, _IDLE_FRACTION)


class BackgroundMaintenance:
    def __init__(
        self, reads: ReadOperations, actor: CommitActor | None, snapshots: SnapshotRegistry, is_multi_host: bool
    ) -> None:
        """Without an `actor`, as on a read-only handle, it only releases expired snapshots."""
        self._reads = reads
        self._actor = actor
        self._snapshots = snapshots
        self._seconds_to_next_expiry = math.inf
        self._is_multi_host = is_multi_host
        self._sweep_cursor: RangeCursor | None = None
        self._last_sweep_us = 0
        self._is_resuming_builds = False
        self._is_failing = False

    async def run(self, backoff: IdleBackoff) -> None:
        while True:
            try:
                self._snapshots.release_expired()
                # Each due task runs once per round, so that a long one cannot starve the others.
                if await self._run_round():
                    continue
                self._is_failing = False
            except DatabaseClosedError:
                return
            except Exception as error:
                if not self._is_failing:
                    _logger.warning("Background maintenance failed, and will be retried: %s", error)
                self._is_failing = True
            await backoff.sleep(min(self._seconds_to_next_expiry, self._snapshots.get_seconds_to_next_expiry()))

    async def run_due_tasks(self) -> None:
        """Run every due task to completion."""
        while await self._run_round():
            pass

    async def _run_round(self) -> bool:
        """Run one step of each due task. Return True if work remains."""
        if self._actor is None:
            return False
        tasks = await self._reads.read(self._find_due_tasks)
        finished = [await self._actor.run_task(task) for task in tasks]
        return not all(finished) or self._sweep_cursor is not None

    def _find_due_tasks(self, context: ReadContext) -> ReadPlan[list[MaintenanceTask[bool]]]:
        catalog, tasks = context.catalog, list[MaintenanceTask[bool]]()
        if context.metadata.pending_shift_us:
            tasks.append(shift_deadlines)
        if is_stored_time_stale(context.metadata, context.now_us, context.clock_reading, self._is_multi_host):
            tasks.append(cleanup.write_store_time)
        self._seconds_to_next_expiry = math.inf
        for key, _ in (yield Scan(keys.EXPIRIES, keys.compute_prefix_end(keys.EXPIRIES), 1)):
            self._seconds_to_next_expiry = (keys.get_expiry_time(key) - context.now_us) / 1_000_000
        if self._seconds_to_next_expiry <= 0:
            tasks.append(cleanup.reclaim_expired)
        if context.metadata.unmeasured_revision:
            tasks.append(cleanup.measure_log)
        if (yield from cleanup.is_log_trim_due(context)):
            tasks.append(cleanup.trim_log)
        if (yield Scan(*cleanup.get_expired_generated_range(context.now_us), 1)):
            tasks.append(cleanup.erase_generated_idempotency_records)
        if catalog.dropped:
            tasks.append(cleanup.erase_dropped_indexes)
        self._is_resuming_builds = (self._is_resuming_builds and catalog.is_building) or (
            yield from has_stalled_build(catalog, context.now_us)
        )
        if self._is_resuming_builds:
            tasks.append(resume_builds)
        # Use the current retention, which another process may have shortened since the last sweep.
        retention_us = catalog.idempotency_retention_us
        if (
            self._sweep_cursor is None
            and retention_us
            and abs(context.now_us - self._last_sweep_us) >= retention_us // _SWEEPS_PER_RETENTION
        ):
            self._sweep_cursor, self._last_sweep_us = cleanup.open_idempotency_cursor(), context.now_us
        if self._sweep_cursor is not None:
            if expired_keys := (yield from cleanup.find_expired_idempotency_records(context, self._sweep_cursor)):
                tasks.append(lambda state: cleanup.erase_idempotency_records(state, expired_keys))
            if self._sweep_cursor.is_finished:
                self._sweep_cursor = None
        return tasks
