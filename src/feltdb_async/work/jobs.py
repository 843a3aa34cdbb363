"""Job records, and the operations of the worker that has claimed one.

One index, on `state`, `rank` and `at`, serves every query. For a ready job, `rank` is its negated priority and `at` is
when it became due. In every other state `rank` is 0, and `at` is when the job will be due, when its claim expires, or
when it ended.

Stored field names appear only as string keys, so renaming an attribute of `Job` or `JobInfo` cannot change the format.
"""

import copy
import traceback
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Final, Literal, get_args

from feltdb_async.api.collection import Collection
from feltdb_async.api.collection_codec import OMITTED, Ttl
from feltdb_async.api.database import Database
from feltdb_async.api.internal import LeaseRecord
from feltdb_async.api.results import Record
from feltdb_async.api.transaction import TransactionBuilder, validate_transaction
from feltdb_async.backoff import Backoff
from feltdb_async.core.encoding.times import Duration
from feltdb_async.core.encoding.values import Value, decode, encode, truncate_repr
from feltdb_async.core.transaction.merge import CommitTime, Unset
from feltdb_async.errors import ConditionalConflictError, FeltDBError, InvalidRequestError, ModelMismatchError
from feltdb_async.work.errors import make_lease_lost_error
from feltdb_async.work.job_records import repair_job
from feltdb_async.work.waiting import to_seconds

JobState = Literal["ready", "delayed", "running", "done", "dead", "cancelled"]

STATES: Final[tuple[JobState, ...]] = get_args(JobState)
INDEX: Final = ("state", "rank", "at")

_MAX_ERROR_CHARACTERS: Final = 4000
# A payload, a checkpoint, a result and the claim's fields must fit in one value together.
_MAX_FIELD_MIB: Final = 5
_NOW, _UNSET = CommitTime(), Unset()


@dataclass(frozen=True, slots=True)
class QueueSettings:
    db: Database
    records: Collection[Value]
    model: Any
    keep_finished: Duration | None
    backoff: Backoff

    def serialize_payload(self, payload: object) -> Any:
        if self.model is None:
            return validate_job_field(payload, "payload")
        from feltdb_async.api.typed import encode_result

        return validate_job_field(decode(encode_result(payload, self.model, "payload")), "payload")

    def parse_payload(self, record: Record[Value]) -> Any:
        if self.model is None:
            return record.value["payload"]
        from feltdb_async.api.typed import read_as

        return read_as(
            self.model,
            encode(record.value["payload"], "payload", is_stored=True),
            f"The job {truncate_repr(record.id)}",
        )


def validate_job_field(value: object, name: str) -> Any:
    """Return `value` if it is valid as a job's payload, checkpoint or result. `name` is used in the error message."""
    if value is not None and (size := len(encode(value, name, depth=2))) > _MAX_FIELD_MIB * 2**20:
        raise InvalidRequestError(
            f"The job's {name} is {size:,} bytes; the maximum is {_MAX_FIELD_MIB} MiB. Store the data separately, and "
            "pass its id."
        )
    return value


def build_release_changes(job: Value) -> Value:
    """Return the changes that undo the claim on a running job."""
    return {**build_transition_changes("ready", job["priority"]), "at": job["due"], "attempt": job["attempt"] - 1}


def build_transition_changes(state: JobState, priority: int = 0, after: float = 0) -> Value:
    """Return the changes that move a job to `state` and end any claim. `at` is `after` seconds past the commit."""
    return {
        "state": state,
        "rank": -priority if state == "ready" else 0,
        "at": CommitTime(after) if after else _NOW,
        "claim": _UNSET,
    }


@dataclass(frozen=True, slots=True)
class JobInfo[T]:
    """A read-only description of a job."""

    id: str
    state: JobState
    payload: T
    """The stored value, if that fails validation by the queue's model. `payload_error` is then set."""
    priority: int
    attempt: int
    """The number of times that the job has been claimed."""
    max_attempts: int
    at: datetime
    """When the job became or becomes due, when its claim expires, or when it ended."""
    checkpoint: Any
    result: Any
    error: str | None
    """The error of its last failed attempt."""
    payload_error: str | None = None
    """Why the payload fails validation by the queue's model, if it does."""


def make_job_info(settings: QueueSettings, record: Record[Value]) -> JobInfo[Any]:
    """Describe a record whose fields are all inline. Neither a malformed one nor an invalid payload raises."""
    job = repair_job(record.value)
    try:
        payload, payload_error = settings.parse_payload(Record(record.id, record.version, job)), None
    except Exception as error:  # A model's validator may raise anything.
        if isinstance(error, FeltDBError) and not isinstance(error, ModelMismatchError):
            raise
        payload, payload_error = job["payload"], _describe_error(error)
    return JobInfo(
        id=record.id,
        state=job["state"] if job.get("state") in STATES else "dead",
        payload=payload,
        priority=job["priority"],
        attempt=job["attempt"],
        max_attempts=job["max_attempts"],
        at=job["at"],
        checkpoint=job.get("checkpoint"),
        result=job.get("result"),
        error=job.get("error"),
        payload_error=payload_error,
    )


class Job[T]:
    """A claimed job. Once the claim has expired or ended, each method raises `LeaseLostError` and writes nothing.

    It is also a lease: `tx.require_lease(job)` makes other writes conditional on the claim.
    """

    def __init__(self, settings: QueueSettings, record: Record[Value], lease_seconds: float) -> None:
        self._settings = settings
        self._record = record
        self._lease_seconds = lease_seconds
        self.id = record.id
        self.attempt: int = record.value["attempt"]
        """The number of this attempt, starting at 1."""
        self.last_checkpoint: Any = record.value.get("checkpoint")
        """The state that this or an earlier attempt last saved with `checkpoint`."""
        self.ending = False
        """Whether its completion, failure or release has been submitted or staged."""

    def __repr__(self) -> str:
        return f"<Job {self.id!r}, attempt {self.attempt}>"

    @cached_property
    def payload(self) -> T:
        payload: T = self._settings.parse_payload(self._record)
        return payload

    def _get_lease_record(self) -> LeaseRecord:
        return LeaseRecord(self._settings.records, self.id, {"claim": self._record.value["claim"]}, expiry_field="at")

    async def heartbeat(self, lease: Duration | None = None) -> None:
        """Extend the claim to `lease` from now. The default is the duration that the job was claimed for."""
        await self._commit_changes(
            {"at": CommitTime(self._lease_seconds if lease is None else to_seconds(lease, "lease"))}
        )

    async def checkpoint(self, state: Any) -> None:
        """Save `state`, of at most 5 MiB, as `last_checkpoint` for later attempts, and extend the claim."""
        state = copy.deepcopy(validate_job_field(state, "state"))
        await self._commit_changes({"checkpoint": state, "at": CommitTime(self._lease_seconds)})
        self.last_checkpoint = state

    async def complete(self, result: Any = None) -> None:
        """Mark the job as done, and store `result`, of at most 5 MiB."""
        await self._finish(_build_completion_changes(result), self._settings.keep_finished)

    def stage_complete(self, tx: TransactionBuilder, result: Any = None) -> None:
        """Stage the job's completion with `result` in `tx`, so that the writes of `tx` are applied exactly once.

        If the claim has been lost, the commit of `tx` raises `LeaseLostError`.
        """
        self._stage(validate_transaction(tx), _build_completion_changes(result), self._settings.keep_finished)
        self.ending = True

    async def fail(self, error: BaseException | str) -> None:
        """Store `error` and schedule a retry after the queue's backoff. After the last attempt, the job is dead."""
        if self.attempt >= self._record.value["max_attempts"]:
            changes = build_transition_changes("dead")
        else:
            changes = build_transition_changes("delayed", after=self._settings.backoff.compute_delay(self.attempt - 1))
        await self._finish({**changes, "error": _describe_error(error)})

    async def release(self) -> None:
        """Return the job to its position in the queue, without counting this attempt."""
        await self._finish(build_release_changes(self._record.value))

    def _stage(self, tx: TransactionBuilder, changes: Value, ttl: Ttl) -> None:
        tx.update(self._settings.records, self.id, changes, ttl=ttl)
        tx.require_lease(self)

    async def _finish(self, changes: Value, ttl: Ttl = OMITTED) -> None:
        self.ending = True
        await self._commit_changes(changes, ttl)

    async def _commit_changes(self, changes: Value, ttl: Ttl = OMITTED) -> None:
        tx = self._settings.db.transaction()
        self._stage(tx, changes, ttl)
        try:
            await tx.commit()
        except ConditionalConflictError:
            raise make_lease_lost_error(
                f"The claim on the job {truncate_repr(self.id)}", self._settings.records.name, self.id
            ) from None


def _build_completion_changes(result: Any) -> Value:
    return {**build_transition_changes("done"), "result": validate_job_field(result, "result"), "error": _UNSET}


def _describe_error(error: object) -> str:
    text = "".join(traceback.format_exception_only(error)).strip() if isinstance(error, BaseException) else str(error)
    return text[:_MAX_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()
