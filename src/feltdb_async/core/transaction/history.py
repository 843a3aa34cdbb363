"""Record history: the retained versions of records, in collections whose contract has `history=True`."""

import math
from typing import Final, NamedTuple

from feltdb_async.core.encoding.msgpack_codec import pack_native, unpack
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import RangeCursor, ReadPlan, Scan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.rows import is_in_history, unpack_live_row, unpack_row
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.request import ChangeOp
from feltdb_async.core.transaction.write_set import PendingWrite
from feltdb_async.errors import InvalidRequestError

# One commit can add three entries for a record: its version from before the history began, its expiry, and a new
# version.
_ORDER_IN_COMMIT: Final = {
    "earlier": b"\x00",
    "expire": b"\x01",
    "insert": b"\x02",
    "update": b"\x02",
    "delete": b"\x02",
}


class StoredVersion(NamedTuple):
    """A version of a record, or its removal. One from before the history began has no revision, time or principal."""

    version: int
    op: ChangeOp
    body: bytes | None
    revision: int | None = None
    at_us: int | None = None
    principal: str | None = None


def pack_version(entry: StoredVersion) -> bytes:
    return pack_native((entry.version, entry.op, entry.body, entry.revision, entry.at_us, entry.principal))


def unpack_version(stored: bytes) -> StoredVersion:
    version, op, body, revision, at_us, principal = unpack(stored)
    return StoredVersion(version=version, op=op, body=body, revision=revision, at_us=at_us, principal=principal)


def make_history_key(record_key: bytes, revision: int, op: str) -> bytes:
    return keys.make_history_prefix(record_key) + revision.to_bytes(8) + _ORDER_IN_COMMIT[op]


def _make_initial_version(stored: bytes) -> StoredVersion:
    version, _, body = unpack_row(stored)
    return StoredVersion(version, "insert", body)


def retain_version(state: BatchState, write: PendingWrite, op: ChangeOp, version: int, principal: str | None) -> None:
    """Add a history entry for `write`, and one for the stored row if the history lacks it."""
    revision = state.metadata.revision
    if write.stored is not None and not is_in_history(write.stored):
        state.batch[make_history_key(write.key, revision, "earlier")] = pack_version(
            _make_initial_version(write.stored)
        )
    entry = StoredVersion(version, op, None if op == "expire" else write.body, revision, state.now_us, principal)
    state.batch[make_history_key(write.key, revision, op)] = pack_version(entry)


def open_history_cursor(record_key: bytes) -> RangeCursor:
    prefix = keys.make_history_prefix(record_key)
    return RangeCursor(prefix, keys.compute_prefix_end(prefix))


def read_history(context: ReadContext, record_key: bytes) -> ReadPlan[list[StoredVersion]]:
    """Return every version, oldest first."""
    versions, _ = yield from read_history_page(context, record_key, None, math.inf)
    return versions


def read_history_page(
    context: ReadContext, record_key: bytes, start: bytes | None, max_bytes: float
) -> ReadPlan[tuple[list[StoredVersion], bytes | None]]:
    """Return about `max_bytes` of versions from `start`, and the `start` of the next page, or None after the last."""
    cursor, versions, byte_count = open_history_cursor(record_key), [], 0
    cursor.start = start or cursor.start
    while pairs := (yield from cursor.read_next()):
        versions += [unpack_version(entry) for _, entry in pairs]
        byte_count += sum([len(entry) for _, entry in pairs])
        if byte_count >= max_bytes:
            return versions, cursor.start
    collection, _ = keys.split_record_key(record_key)
    if start is None and not versions and not context.catalog.keeps_history(collection):
        raise InvalidRequestError(
            f"{truncate_repr(collection)} keeps no history. Apply a contract with history=True for it."
        )
    (stored,) = yield [record_key]
    # An expired version that is not yet reclaimed is listed only if reclaiming it will add it to the history.
    is_listed = stored is not None and (
        context.catalog.keeps_history(collection) or unpack_live_row(stored, context.now_us)
    )
    if is_listed and not is_in_history(stored):
        versions.append(_make_initial_version(stored))
    return versions, None


def read_before_and_after(
    record_key: bytes, revision: int, op: ChangeOp
) -> ReadPlan[tuple[bytes | None, bytes | None]]:
    """Return the encoded values of a record before and after a change. Each is None if the history lacks it."""
    key = make_history_key(record_key, revision, op)
    pairs = yield Scan(keys.make_history_prefix(record_key), key + b"\x00", 2, reverse=True)
    if not pairs or pairs[0][0] != key:
        return None, None
    after, *before = [unpack_version(entry).body for _, entry in pairs]
    return (before[0] if before and op != "insert" else None), after
