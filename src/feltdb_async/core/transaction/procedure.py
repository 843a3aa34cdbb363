"""Commit procedures: logic that reads and writes records inside a commit, for features built on the engine.

A procedure is a read plan that runs under the write lock, after the operations of its request. Invariants:

- It sees the latest state, so it needs no fence and cannot conflict.
- Its writes and the request's operations are one commit. If it raises, none of them is written.
- It performs no I/O except through its context, and is run again if the write transaction is retried.
- The values that it writes are not validated, so they must already be valid.

A record of an unlogged collection (see `UnloggedName`) is written without a version, expiry, constraints or log entry.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache

from feltdb_async.core.encoding.identifiers import UnloggedName
from feltdb_async.core.encoding.msgpack_codec import pack, unpack
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.keys import make_records_prefix
from feltdb_async.core.schema.rows import UNLOGGED_HEADER, unpack_live_row
from feltdb_async.core.transaction.batch_state import BatchState, Writes
from feltdb_async.core.transaction.bulk_write import BulkWrite
from feltdb_async.core.transaction.write_set import PendingWrite
from feltdb_async.errors import FeltDBError, ServiceUnavailableError

type RecordName = tuple[str, str]
"""A collection and an id."""

_get_records_prefix = lru_cache(maxsize=1024)(make_records_prefix)


def _make_key(name: RecordName) -> bytes:
    return _get_records_prefix(name[0]) + name[1].encode()


class ProcedureContext:
    """The records that a procedure has loaded or written."""

    def __init__(self, state: BatchState, writes: Iterable[PendingWrite]) -> None:
        self.now_us = state.now_us
        self.catalog = state.catalog
        self.bulk = BulkWrite(state)
        """Writes many records of logged collections. The commit must not write the same records in another way."""
        self._state = state
        self._cache = state.cache
        self._pending_writes = {(write.collection, write.id): write for write in writes}
        self._keys = {name: write.key for name, write in self._pending_writes.items()}
        self._values: dict[RecordName, Value | None] = {}
        self._written: dict[RecordName, None] = {}
        self._ttls_us: dict[RecordName, int] = {}

    def load(self, names: Iterable[RecordName]) -> ReadPlan[None]:
        """Read the records `names`, so that `get` can return them."""
        keys = {name: _make_key(name) for name in names if name not in self._keys}
        self._keys.update(keys)
        return self._state.load(keys.values())

    def check_existence(self, names: list[RecordName]) -> ReadPlan[list[bool]]:
        """Return whether each of `names` had a row before the commit, without caching the rows."""
        rows = yield from self._state.read_uncached([_make_key(name) for name in names])
        return [bool(row) for row in rows]

    def get(self, name: RecordName) -> Value | None:
        """Return the current value of a loaded record, or None. The caller must not modify it."""
        if name in self._values:
            return self._values[name]
        body = self.get_encoded(name)
        value: Value | None = None if body is None else unpack(body)
        self._values[name] = value
        return value

    def copy_value(self, name: RecordName) -> Value:
        """Return a modifiable copy of the current value of a record that exists."""
        value: Value = unpack(self.get_encoded(name) or b"")
        return value

    def get_encoded(self, name: RecordName) -> bytes | None:
        """Return the current encoded value of a loaded record, or None."""
        if name in self._written:
            return None if (value := self._values[name]) is None else pack(value)
        if name in self._pending_writes:
            return self._pending_writes[name].body
        stored = self._cache[self._keys[name]]
        row = stored and unpack_live_row(stored, self.now_us)
        return row[2] if row else None

    def get_pending_write(self, name: RecordName) -> PendingWrite:
        """Return the `PendingWrite` of a loaded record, which has its row from before the commit."""
        if name not in self._pending_writes:
            key = self._keys[name]
            self._pending_writes[name] = PendingWrite(name[0], name[1], key, self._cache[key], self.now_us)
        return self._pending_writes[name]

    def put(self, name: RecordName, value: Value | None, ttl_us: int | None = None) -> None:
        """Set the value of a record, which need not be loaded. A `value` of None deletes it."""
        self._values[name], self._written[name] = value, None
        if ttl_us:
            self._ttls_us[name] = ttl_us

    def finish(self) -> ReadPlan[tuple[list[PendingWrite], BulkWrite, Writes]]:
        """Return the pending writes that store or remove a row, the bulk writes, and the unlogged writes."""
        values, keys = self._values, self._keys
        unlogged: Writes = {}
        yield from self.load([name for name in self._written if type(name[0]) is not UnloggedName])
        for name in self._written:
            value = values[name]
            body = None if value is None else pack(value)
            if type(name[0]) is UnloggedName:
                unlogged[keys.get(name) or _make_key(name)] = body and UNLOGGED_HEADER + body
                continue
            write = self.get_pending_write(name)
            write.body, write.fields, write.is_written = body, value, True
            if body is None:
                write.expires_us = 0
            elif name in self._ttls_us:
                write.expires_us = self.now_us + self._ttls_us[name]
        writes = [write for write in self._pending_writes.values() if write.is_written and (write.body or write.before)]
        yield from self._state.load_high_water_marks({*[write.collection for write in writes], *self.bulk.prefixes})
        return writes, self.bulk, unlogged


type Procedure = Callable[[ProcedureContext], ReadPlan[None]]


def run_procedure(
    state: BatchState, procedure: Procedure, writes: list[PendingWrite]
) -> ReadPlan[tuple[list[PendingWrite], BulkWrite, Writes]]:
    context = ProcedureContext(state, writes)
    try:
        yield from procedure(context)
    except FeltDBError:
        raise
    except Exception as error:  # It may call user code, whose failure must not affect other requests.
        raise ServiceUnavailableError(f"The commit failed, and nothing was written: {error!r}.") from error
    return (yield from context.finish())
