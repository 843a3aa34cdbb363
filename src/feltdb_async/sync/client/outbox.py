"""Reads batches from the start of the outbox."""

from dataclasses import dataclass, field
from typing import Final

from feltdb_async.core.encoding.values import decode
from feltdb_async.core.read_plan import RangeCursor, ReadPlan
from feltdb_async.core.schema.keys import compute_prefix_end, make_records_prefix
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.sync.client.state import OUTBOX, make_outbox_id
from feltdb_async.sync.protocol import Mutation

_PREFIX: Final = make_records_prefix(OUTBOX)
_MAX_BYTES_PER_PUSH: Final = 4 * 1024 * 1024


@dataclass(slots=True)
class OutboxBatch:
    """The entries of one push: either one atomic entry, or consecutive non-atomic entries."""

    entry_ids: list[str] = field(default_factory=list)
    mutations: list[Mutation] = field(default_factory=list)
    atomic: bool = False
    size: int = 0
    """The stored bytes of the entries."""


def read_first_batch(after: str | None, last: str | None, max_entries: int) -> ReadPlan[OutboxBatch]:
    """Read a batch of at most `max_entries` entries with ids in the range (`after`, `last`]. None is unbounded."""
    cursor = RangeCursor(
        _make_key_after(after) if after else _PREFIX, _make_key_after(last) if last else compute_prefix_end(_PREFIX)
    )
    batch, id_start = OutboxBatch(), len(_PREFIX)
    ids = batch.entry_ids
    while len(ids) < max_entries and (pairs := (yield from cursor.read_next(max_entries - len(ids)))):
        for key, stored in pairs:
            entry, size = decode(unpack_row(stored)[2]), batch.size + len(stored)
            if ids and (batch.atomic or entry["atomic"] or size > _MAX_BYTES_PER_PUSH):
                return batch
            ids.append(key[id_start:].decode())
            batch.mutations += entry["mutations"]
            batch.atomic, batch.size = entry["atomic"], size
    return batch


def _make_key_after(id: str) -> bytes:
    return _PREFIX + id.encode() + b"\x00"


def list_adjacent_entries(id: str) -> tuple[RecordName, RecordName]:
    """Return the records that must be loaded before `is_first_entry` is called."""
    return (OUTBOX, make_outbox_id(int(id, 16) - 1)), (OUTBOX, id)


def is_first_entry(context: ProcedureContext, id: str) -> bool:
    """Return whether `id` is first in the outbox. Entries are numbered without gaps, and removed in order."""
    previous, current = list_adjacent_entries(id)
    return context.get_encoded(previous) is None and context.get_encoded(current) is not None
