"""Reads job records. Any client with the queue's scope may have written one, so it may be malformed."""

from datetime import UTC, datetime
from typing import Final

from feltdb_async.api.database import Database
from feltdb_async.api.results import Record
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.values import Value, encode, truncate_repr
from feltdb_async.core.transaction.external_fields import (
    EXTERNAL_FIELDS,
    EXTERNAL_PREFIXES,
    get_external_collection,
    list_external_fields,
)

# Limits the other fields, so that a checkpoint or a result still fits within the maximum value size.
_MAX_METADATA_BYTES: Final = 256 * 1024
_MAX_ATTEMPT: Final = 2**63
_UNKNOWN_TIME: Final = datetime.fromtimestamp(0, UTC)

_DEFAULTS: Final[Value] = {"rank": 0, "at": _UNKNOWN_TIME, "priority": 0, "attempt": 0, "max_attempts": 1}
"""By required field, the value that replaces an invalid one. A valid one has the same type."""
_MINIMAL_FIELDS: Final = frozenset(["state", *_DEFAULTS, *EXTERNAL_PREFIXES, EXTERNAL_FIELDS])


def find_defect(job: Value) -> str | None:
    """Return why a worker cannot process the job record, or None if it can."""
    if invalid_names := _list_invalid_fields(job):
        return _describe_field(job, invalid_names[0])
    if (state := job.get("state")) == "running" and type(job.get("due")) is not datetime:
        return _describe_field(job, "due")
    if type(state) is not str:
        return _describe_field(job, "state")
    if not _has_payload(job):
        return _describe_field(job, "payload")
    if _has_excess_metadata(job):
        return f"its fields other than payload, checkpoint and result exceed {_MAX_METADATA_BYTES:,} bytes"
    return None


def repair_job(job: Value) -> Value:
    """Return a copy of the job record in which each missing or invalid required field has a default value."""
    retained = {name: job[name] for name in _MINIMAL_FIELDS & job.keys()} if _has_excess_metadata(job) else job
    defaults = {name: _DEFAULTS[name] for name in _list_invalid_fields(job)}
    return retained | defaults | ({} if _has_payload(job) else {"payload": None})


async def load_external_fields(store: Database | Snapshot, collection: str, record: Record[Value]) -> Value:
    """Return the values of the record's external fields. One whose record is missing is left out.

    They belong to this version of the job only if `store` is the snapshot that `record` was read from, or if the job
    still has this version afterwards.
    """
    fields: Value = {}
    for name in list_external_fields(record.value):
        if external := await store.collection(SystemName(get_external_collection(collection, name))).get(record.id):
            fields |= external.value
    return fields


def _list_invalid_fields(job: Value) -> list[str]:
    names = [name for name in _DEFAULTS if name not in job or type(job[name]) is not type(_DEFAULTS[name])]
    return names if "attempt" in names or 0 <= job["attempt"] < _MAX_ATTEMPT else [*names, "attempt"]


def _has_payload(job: Value) -> bool:
    return "payload" in job or "payload" in list_external_fields(job)


def _has_excess_metadata(job: Value) -> bool:
    if job.keys() <= _MINIMAL_FIELDS:
        return False
    metadata = {name: job[name] for name in job.keys() - _MINIMAL_FIELDS}
    return len(encode(metadata, "job", is_stored=True)) > _MAX_METADATA_BYTES


def _describe_field(job: Value, name: str) -> str:
    return f"its field {name!r} is {truncate_repr(job[name]) if name in job else 'missing'}"
