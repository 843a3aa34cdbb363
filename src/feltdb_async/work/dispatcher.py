"""Finds jobs to claim, for all of one handle's workers on one queue.

Independent scans would make every worker race for the first job. Instead, one worker scans for all that are waiting,
and each receives a different job, so only other processes can conflict with them. After a conflict, a scan reads
`_spread` times as many jobs as it needs, and picks randomly among those of equal priority.
"""

import logging
import os
import random
from collections import deque
from contextlib import suppress
from datetime import datetime
from typing import Final

import anyio
from anyio.lowlevel import checkpoint

from feltdb_async.api.collection import Collection
from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_collection_codec, get_store
from feltdb_async.api.pagination import RowCursor
from feltdb_async.api.results import Page, Record
from feltdb_async.api.transaction import TransactionBuilder
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.query.predicates import Where
from feltdb_async.core.query.query import Index
from feltdb_async.core.transaction.external_fields import EXTERNAL_FIELDS, list_external_fields
from feltdb_async.errors import ConditionalConflictError, NotFoundError, ReadOnlyError
from feltdb_async.work.job_records import find_defect, load_external_fields, repair_job
from feltdb_async.work.jobs import INDEX, build_release_changes, build_transition_changes
from feltdb_async.work.waiting import ChangeWaiter, shield_release

_MAX_JOBS_PER_SCAN: Final = 500
_MAX_SPREAD: Final = 8
_TIMED_JOBS: Final = [("state", "in", ["delayed", "running"]), ("rank", "==", 0)]

_log = logging.getLogger("feltdb_async")


class Dispatcher:
    def __init__(self, db: Database, records: Collection[Value]) -> None:
        self._db = db
        self._records = records
        self._has_index = False
        self._candidates: deque[Record[Value]] = deque()
        self._claiming_ids: set[str] = set()
        self._waiting_worker_count = 0
        self._scan_finished: anyio.Event | None = None
        self._scan_count = 0
        self._last_exhaustive_scan = 0
        self._spread = 1
        self._next_due_at: datetime | None = None
        self._idle_lock = anyio.Lock()

    async def ensure_index(self) -> None:
        if not self._has_index:
            if Index(INDEX) not in await self._records.indexes():
                with suppress(ReadOnlyError):  # A read-only handle scans instead.
                    await self._records.create_index(*INDEX)
            self._has_index = True

    async def claim(self, lease_seconds: float, wait_seconds: float) -> Record[Value] | None:
        """Claim the next job for `lease_seconds`, or return None if none is ready within `wait_seconds`."""
        deadline = anyio.current_time() + wait_seconds
        claimed = await self._claim_now(lease_seconds)
        if claimed or not wait_seconds:
            return claimed
        # One idle worker watches the feed, and the others wait for the lock. The deadline cancels only the waits,
        # because a cancelled claim has to be undone.
        with anyio.CancelScope(deadline=deadline) as lock_scope:
            await self._idle_lock.acquire()
        if lock_scope.cancelled_caught:
            return None
        try:
            while True:
                waiter = await ChangeWaiter.create(self._db, self._records.name)
                claimed, remaining_seconds = await self._claim_now(lease_seconds), deadline - anyio.current_time()
                if claimed or remaining_seconds <= 0:
                    return claimed
                await waiter.wait(self._next_due_at, remaining_seconds)
        finally:
            self._idle_lock.release()

    async def _claim_now(self, lease_seconds: float) -> Record[Value] | None:
        while job := await self._get_next_candidate():
            self._claiming_ids.add(job.id)
            try:
                if claimed := await self._claim_job(job, lease_seconds):
                    return claimed
            except ConditionalConflictError, NotFoundError:
                self._spread = _MAX_SPREAD
            finally:
                self._claiming_ids.discard(job.id)
        return None

    async def _claim_job(self, job: Record[Value], lease_seconds: float) -> Record[Value] | None:
        """Return the running job with all its fields inline, or None if it was malformed and is now dead."""
        changes = build_transition_changes("running", after=lease_seconds)
        changes |= {"claim": os.urandom(12), "attempt": job.value["attempt"] + 1, "due": job.value["at"]}
        try:
            if EXTERNAL_FIELDS not in job.value:
                claimed = await self._records.update(job.id, changes, expected_version=job.version)
                if EXTERNAL_FIELDS in claimed.value:  # The commit has converted a record from engine format 2.
                    claimed.value = job.value | claimed.value
                return claimed
            # The version that the claim requires also covers these fields.
            fields = await load_external_fields(self._db, self._records.name, job)
            if missing_names := [name for name in list_external_fields(job.value) if name not in fields]:
                job.value[EXTERNAL_FIELDS] = [*fields]
                await self._mark_dead(job, f"its field {missing_names[0]!r} is missing")
                return None
            claimed = await self._records.update(job.id, changes, expected_version=job.version)
            claimed.value = job.value | fields | claimed.value
            return claimed
        except anyio.get_cancelled_exc_class():
            self._claiming_ids.discard(job.id)
            with shield_release():
                await self._undo_claim(job, changes)
            raise

    async def _undo_claim(self, job: Record[Value], claim: Value) -> None:
        """Undo a cancelled claim, whose commit may or may not have been applied."""
        try:
            # If it has not, this write invalidates its expected version and wakes workers that skipped the job.
            await self._records.update(job.id, {}, expected_version=job.version)
        except ConditionalConflictError:
            async with self._db.transaction() as tx:
                tx.require(self._records, job.id, fields={"claim": claim["claim"]})
                tx.update(self._records, job.id, build_release_changes(job.value | claim))

    async def _get_next_candidate(self) -> Record[Value] | None:
        """Return a ready job, or None if a scan that started after this call found no more."""
        initial_scan_count = self._scan_count
        self._waiting_worker_count += 1
        try:
            while not self._candidates:
                if self._last_exhaustive_scan > initial_scan_count:
                    return None
                await (self._scan() if self._scan_finished is None else self._scan_finished.wait())
            return self._candidates.popleft()
        finally:
            self._waiting_worker_count -= 1
            if not self._waiting_worker_count:
                self._candidates.clear()  # If retained, they would precede newer jobs of a higher priority.

    async def _scan(self) -> None:
        self._scan_finished = scan_finished = anyio.Event()
        try:
            await checkpoint()  # Lets the workers whose commits shared a flush join this scan.
            self._scan_count += 1
            await self.ensure_index()
            await self._promote_due_jobs()
            requested_count, excluded_ids = min(self._waiting_worker_count, _MAX_JOBS_PER_SCAN), set(self._claiming_ids)
            limit = min(requested_count * self._spread + len(excluded_ids), 10 * _MAX_JOBS_PER_SCAN)
            page = await self._query_valid_jobs({"state": "ready"}, ["rank", "at"], limit)
            jobs = [job for job in page.records if job.id not in excluded_ids]
            if self._spread > 1:
                jobs.sort(key=lambda job: (job.value["rank"], random.random()))
                self._spread -= 1
            self._candidates.extend(jobs[:requested_count])
            if len(jobs) <= requested_count and page.next_cursor is None:
                self._last_exhaustive_scan = self._scan_count
        finally:
            self._scan_finished = None
            scan_finished.set()

    async def _query_valid_jobs(self, where: Where, order_by: list[str], limit: int) -> Page[Value]:
        """Return the first matching jobs, after marking the malformed records among them as dead."""
        while True:
            page = await self._records.query(where, order_by=order_by, limit=limit)
            defects = [(job, defect) for job in page.records if (defect := find_defect(job.value))]
            if not defects:
                return page
            for job, defect in defects:
                await self._mark_dead(job, defect)

    async def _promote_due_jobs(self) -> None:
        """Make ready every delayed job that is due, and every running job whose claim has expired.

        Any of them may have the highest priority, so none is left for later. Each commit has a bounded size, and
        jobs that become due meanwhile do not prolong the call.
        """
        now = None
        while timed := (await self._query_valid_jobs(_TIMED_JOBS, ["at"], 1)).records:
            now = now or await self._db.now()
            if timed[0].value["at"] > now:
                break
            # A conflict means that another process has changed one of the jobs, so the loop makes progress.
            with suppress(ConditionalConflictError):
                await self._promote_jobs_due_at(now)
        self._next_due_at = timed[0].value["at"] if timed else None

    async def _promote_jobs_due_at(self, now: datetime) -> None:
        codec = get_collection_codec(self._records)
        # `RowCursor` sizes its batches in bytes, which matters for records from engine format 2 with inline payloads.
        rows = RowCursor(get_store(self._db), codec, codec.build_query([*_TIMED_JOBS, ("at", "<=", now)], "at"))
        while batch := await rows.read_next():
            async with self._db.transaction() as tx:
                for id, row in batch:
                    job = codec.decode_record(id.decode(), row)
                    if defect := find_defect(job.value):
                        self._stage_dead(tx, job, defect)
                    else:
                        tx.update(
                            self._records, job.id, _build_promotion_changes(job.value), expected_version=job.version
                        )

    async def _mark_dead(self, job: Record[Value], defect: str) -> None:
        with suppress(ConditionalConflictError):
            async with self._db.transaction() as tx:
                self._stage_dead(tx, job, defect)

    def _stage_dead(self, tx: TransactionBuilder, job: Record[Value], defect: str) -> None:
        error = f"The job record is malformed: {defect}."
        _log.warning(
            "Marking the job %s in %s as dead. %s", truncate_repr(job.id), truncate_repr(self._records.name), error
        )
        tx.put(self._records, job.id, repair_job(job.value), expected_version=job.version)
        tx.update(self._records, job.id, build_transition_changes("dead") | {"error": error})


def _build_promotion_changes(job: Value) -> Value:
    if job["state"] == "delayed":
        return {**build_transition_changes("ready", job["priority"]), "at": job["at"]}
    error = {"error": f"The claim of attempt {job['attempt']} ran out."}
    if job["attempt"] >= job["max_attempts"]:
        return build_transition_changes("dead") | error
    return {**build_transition_changes("ready", job["priority"]), "at": job["due"], **error}
