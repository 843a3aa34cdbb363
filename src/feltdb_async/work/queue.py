"""Durable queues."""

import builtins
import math
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from typing import Any, Final, overload

from feltdb_async.api.collection_codec import OMITTED, Ttl
from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_snapshot_reader, stage_insert_if_absent
from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.api.transaction import TransactionBuilder, validate_transaction
from feltdb_async.backoff import Backoff
from feltdb_async.core.encoding.identifiers import SystemName, encode_name, make_id
from feltdb_async.core.encoding.times import NO_TIME, Duration
from feltdb_async.core.encoding.values import Value, encode, truncate_repr
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.digest import compute_payload_digest
from feltdb_async.core.transaction.external_fields import EXTERNAL_FIELDS, QUEUE_PREFIX
from feltdb_async.errors import InvalidRequestError
from feltdb_async.work.dispatcher import Dispatcher
from feltdb_async.work.job_records import load_external_fields, repair_job
from feltdb_async.work.jobs import (
    STATES,
    Job,
    JobInfo,
    JobState,
    QueueSettings,
    build_transition_changes,
    make_job_info,
)
from feltdb_async.work.waiting import to_seconds
from feltdb_async.work.worker import WorkerPool

_MAX_NAME_BYTES: Final = 200
_WEEK: Final = timedelta(weeks=1)

_dispatchers: weakref.WeakValueDictionary[tuple[Database, str], Dispatcher] = weakref.WeakValueDictionary()


class Queue[T]:
    """A durable job queue. Each job is delivered at least once, by priority and then by age, to a worker in any
    process.

    A duration is a number of seconds or a `timedelta`. An invalid argument raises `InvalidRequestError`.

    Args:
        db: The database that stores the jobs.
        name: The queue's name, of at most 200 bytes.
        model: The type of the payloads. Without it, a payload is any value that a record's field can hold.
        keep_finished: How long a done or cancelled job is retained, or None for no limit. Dead jobs never expire.
        backoff: The retry delay after the first failure. It doubles with each further failure.
        max_backoff: The maximum retry delay.
    """

    @overload
    def __init__(
        self: Queue[Any],
        db: Database,
        name: str,
        *,
        keep_finished: Duration | None = ...,
        backoff: Duration = ...,
        max_backoff: Duration = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        db: Database,
        name: str,
        model: type[T],
        *,
        keep_finished: Duration | None = ...,
        backoff: Duration = ...,
        max_backoff: Duration = ...,
    ) -> None: ...
    def __init__(
        self,
        db: Database,
        name: str,
        model: type[T] | None = None,
        *,
        keep_finished: Duration | None = _WEEK,
        backoff: Duration = 1,
        max_backoff: Duration = 3600,
    ) -> None:
        self.name = encode_name(name, "queue's name", _MAX_NAME_BYTES).decode()
        self._db = db
        self._records = db.collection(SystemName(QUEUE_PREFIX + self.name))
        keep_finished = None if keep_finished is None else to_seconds(keep_finished, "keep_finished")
        retry_backoff = Backoff(
            _to_seconds_or_zero(backoff, "backoff"), _to_seconds_or_zero(max_backoff, "max_backoff"), jitter=0.25
        )
        self._settings = QueueSettings(db, self._records, model, keep_finished, retry_backoff)
        self._dispatcher = _dispatchers.setdefault((db, self.name), Dispatcher(db, self._records))

    async def enqueue(
        self, payload: T, key: str | None = None, delay: Duration = 0, priority: int = 0, max_attempts: int = 5
    ) -> str:
        """Add a job.

        Args:
            payload: The job's input, of at most 5 MiB.
            key: An idempotency key. While a job with this key is retained, the same payload returns that job's id.
            delay: The time until the job is ready. A negative delay counts as 0.
            priority: Jobs with a higher priority are delivered first.
            max_attempts: The number of attempts after which a failing job is dead.

        Returns:
            The job's id.

        Raises:
            IdempotencyConflictError: A job with the same `key` has a different payload.
        """
        tx = self._db.transaction()
        id = self.stage(tx, payload, key, delay, priority, max_attempts)
        await tx.commit()
        return id

    def stage(
        self,
        tx: TransactionBuilder,
        payload: T,
        key: str | None = None,
        delay: Duration = 0,
        priority: int = 0,
        max_attempts: int = 5,
    ) -> str:
        """Stage a job in `tx`, so that it commits atomically with your writes, and return its id.

        The other parameters are those of `enqueue`.
        """
        validate_transaction(tx)
        if type(priority) is not int:
            raise InvalidRequestError(f"priority must be an integer, not {truncate_repr(priority)}.")
        stored, delay_seconds = self._settings.serialize_payload(payload), _parse_delay(delay)
        job = build_transition_changes("delayed" if delay_seconds else "ready", priority, delay_seconds)
        job |= {"payload": stored, "priority": priority, "attempt": 0}
        job["max_attempts"] = _validate_positive(max_attempts, "max_attempts")
        if key is None:
            return stage_insert_if_absent(tx, self._records, None, job)
        job["fingerprint"] = compute_payload_digest(encode(stored, "payload"))
        return stage_insert_if_absent(tx, self._records, make_id("key", encode_name(key, "key").decode()), job)

    async def claim(self, lease: Duration = 30, wait: Duration = 0) -> Job[T] | None:
        """Claim the next ready job, which counts as an attempt.

        Args:
            lease: The time until the claim expires, unless it is extended.
            wait: The maximum time to wait for a job.

        Returns:
            The job, or None if none became ready in time.
        """
        lease_seconds = to_seconds(lease, "lease")
        record = await self._dispatcher.claim(
            lease_seconds, math.inf if wait == math.inf else _to_seconds_or_zero(wait, "wait")
        )
        return None if record is None else Job(self._settings, record, lease_seconds)

    async def run(
        self, handler: Callable[[Job[T]], Awaitable[Any]], *, concurrency: int = 1, lease: Duration = 30
    ) -> None:
        """Process jobs until cancelled, and then release those in progress.

        Claims are extended automatically. A handler whose claim is lost nevertheless is cancelled.

        Args:
            handler: An `async def handler(job)`. Returning completes the job with that result, and raising fails it.
            concurrency: The maximum number of jobs in progress.
            lease: The duration of each claim.
        """
        await WorkerPool(self.claim, handler, to_seconds(lease, "lease")).run(
            _validate_positive(concurrency, "concurrency")
        )

    async def get(self, id: str) -> JobInfo[T] | None:
        """Return the job `id`, or None if it does not exist or has expired."""
        record = await self._records.get(id)
        return None if record is None else await self._load_job_info(record)

    async def list(self, state: JobState, limit: int = 100) -> builtins.list[JobInfo[T]]:
        """Return the first `limit` jobs in `state`: ready jobs in delivery order, and others ordered by `at`."""
        await self._dispatcher.ensure_index()
        async with self._db.snapshot() as snapshot:
            records = snapshot.collection(SystemName(self._records.name))
            page = await records.query({"state": _validate_state(state)}, order_by=["rank", "at"], limit=limit)
            return [await self._read_job_info(snapshot, record) for record in page.records]

    async def iterate(self, state: JobState) -> AsyncIterator[JobInfo[T]]:
        """Iterate over every job in `state`, in the same order as `list`."""
        await self._dispatcher.ensure_index()
        async for record in self._records.iterate({"state": _validate_state(state)}, order_by=["rank", "at"]):
            if (job := await self._load_job_info(record)) and job.state == state:
                yield job

    async def counts(self) -> dict[JobState, int]:
        """Return the number of jobs in each state, at one revision."""
        await self._dispatcher.ensure_index()
        async with self._db.snapshot() as snapshot:
            records = snapshot.collection(SystemName(self._records.name))
            return {state: await records.count({"state": state}) for state in STATES}

    async def cancel(self, id: str) -> bool:
        """Cancel the job `id`, and end any claim on it. Return False if it does not exist or has already ended."""
        unfinished: tuple[JobState, ...] = ("ready", "delayed", "running")
        return await self._transition(
            id, unfinished, lambda job: build_transition_changes("cancelled"), self._settings.keep_finished
        )

    async def retry(self, id: str) -> bool:
        """Make the job `id` ready, and reset its attempt count. Return False unless it was dead or cancelled."""
        return await self._transition(
            id,
            ("dead", "cancelled"),
            lambda job: {**build_transition_changes("ready", job["priority"]), "attempt": 0},
            None,
        )

    async def delete(self, id: str) -> bool:
        """Delete the job `id` in any state, and return whether it existed. Its key can then be reused."""
        return await self._records.delete(id, missing_ok=True)

    async def _load_job_info(self, record: Record[Value]) -> JobInfo[T] | None:
        """Describe `record`. A job with external fields is reread with them from one snapshot, and may be gone."""
        if EXTERNAL_FIELDS not in record.value:
            return make_job_info(self._settings, record)
        async with self._db.snapshot() as snapshot:
            current = await snapshot.collection(SystemName(self._records.name)).get(record.id)
            return None if current is None else await self._read_job_info(snapshot, current)

    async def _read_job_info(self, snapshot: Snapshot, record: Record[Value]) -> JobInfo[T]:
        record.value |= await load_external_fields(snapshot, self._records.name, record)
        record.value.pop(EXTERNAL_FIELDS, None)
        return make_job_info(self._settings, record)

    async def _transition(
        self, id: str, from_states: tuple[JobState, ...], changes: Callable[[Value], Value], ttl: Ttl = OMITTED
    ) -> bool:
        async def transition(tx: ReadingTransaction) -> bool:
            job = await tx.get(self._records, id)
            if job is None or job.value.get("state") not in from_states:
                return False
            tx.update(self._records, id, changes(repair_job(job.value)), ttl=ttl)
            return True

        return await self._db.transact(transition)


async def queue_names(db: Database) -> list[str]:
    """Return the sorted names of the queues in `db` that contain at least one job."""
    names = []
    start, end = keys.RECORDS, keys.compute_prefix_end(keys.RECORDS)
    async with db.snapshot() as snapshot:
        while entries := await get_snapshot_reader(snapshot).read_entries(RangeCursor(start, end)):
            name, _ = keys.split_record_key(entries[0][0])
            if name.startswith(QUEUE_PREFIX) and (await snapshot.collection(SystemName(name)).query(limit=1)).records:
                names.append(name.removeprefix(QUEUE_PREFIX))
            start = keys.compute_prefix_end(keys.make_records_prefix(name))
    return sorted(names)


def _to_seconds_or_zero(duration: Duration, name: str) -> float:
    return 0 if duration in NO_TIME else to_seconds(duration, name)


def _parse_delay(delay: Duration) -> float:
    """A delay that was computed from a due time is negative once that time has passed."""
    delay_seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    is_overdue = isinstance(delay_seconds, int | float) and -math.inf < delay_seconds < 0
    return 0 if is_overdue else _to_seconds_or_zero(delay, "delay")


def _validate_positive(number: int, name: str) -> int:
    if type(number) is not int or number < 1:
        raise InvalidRequestError(f"{name} must be an integer of at least 1, not {truncate_repr(number)}.")
    return number


def _validate_state(state: JobState) -> JobState:
    if state not in STATES:
        raise InvalidRequestError(f"state must be one of {', '.join(STATES)}, not {truncate_repr(state)}.")
    return state
