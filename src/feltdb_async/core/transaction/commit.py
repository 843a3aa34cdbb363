"""Writes a validated commit to the batch: its rows, versions, expiry entries and history entries.

Invariant: a version of a record is never reused. A new record starts above the version high-water mark of its
collection, which every removal raises.
"""

from collections.abc import Iterable

from feltdb_async.core.schema import keys
from feltdb_async.core.schema.rows import pack_row, unpack_row
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.history import retain_version
from feltdb_async.core.transaction.request import ChangeOp, WrittenRecord
from feltdb_async.core.transaction.write_set import PendingWrite


def commit_writes(
    state: BatchState, writes: Iterable[PendingWrite], transaction_id: str | None = None, principal: str | None = None
) -> list[WrittenRecord]:
    """Add one commit of `writes`, each of which stores or removes a row, and return its changes.

    The version high-water marks of their collections must be loaded in `state`.
    """
    state.metadata.revision += 1
    written: list[WrittenRecord] = []
    removed: list[tuple[str, int]] = []
    constraints_by_collection = state.catalog.constraints
    for write in writes:
        collection, before, body = write.collection, write.before, write.body
        keeps_history = collection in constraints_by_collection and constraints_by_collection[collection].history
        first_index = len(written)
        version = old_expiry = 0
        if write.stored is not None:
            version, old_expiry, _ = before or unpack_row(write.stored)
            if before is None or body is None:
                op: ChangeOp = "delete" if before else "expire"
                written.append((collection, write.id, op, version))
        if body is None:
            state.write(write.key, None)
            removed.append((collection, version))
        else:
            version = (
                version + 1
                if before
                else max(version, state.high_water_marks[collection], state.catalog.version_floor) + 1
            )
            state.write(write.key, pack_row(version, write.expires_us, body, keeps_history))
            written.append((collection, write.id, "update" if before else "insert", version))
        if old_expiry != write.expires_us:
            if old_expiry:
                state.batch[keys.make_expiry_key(old_expiry, write.key)] = None
            if write.expires_us:
                state.batch[keys.make_expiry_key(write.expires_us, write.key)] = b""
        if keeps_history:
            for _, _, op, written_version in written[first_index:]:
                retain_version(state, write, op, written_version, principal)
    for collection, version in removed:
        state.raise_high_water_mark(collection, version)
    state.commits.append((transaction_id, principal, written))
    return written
