"""Deleting a task, whose history may be too large for one commit.

The first commit ends the task and marks it, so that nothing adds to its history. Every later commit requires the mark.
The task's record goes last, so a new task with the same id never inherits or loses a record.
"""

from contextlib import suppress
from typing import Final

from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_store
from feltdb_async.api.pagination import RowCursor
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.values import Value
from feltdb_async.errors import ConditionalConflictError
from feltdb_async.work.agents import tables

_MARK: Final = {"is_being_deleted": True}
# `settle_cancelled` moves an intent from the first collection to the second, so this order misses none.
_HISTORY_COLLECTIONS: Final = (tables.UNCERTAIN, tables.SETTLED, tables.CHECKPOINTS)


async def delete_task(db: Database, task_id: str) -> bool:
    async def mark_task(tx: ReadingTransaction) -> bool:
        task = await tx.get(tables.TASKS, task_id)
        if task is None:
            return False
        status = "completed" if task.value.get("status") == "completed" else "cancelled"
        tx.delete(tables.LEASES, task_id, missing_ok=True)
        # No owner has token 0, so each gets `LeaseLostError`.
        tables.update_task(tx, task_id, {"status": status, "token": 0, **_MARK})
        return True

    history_filter = tables.make_task_filter(task_id)
    if not await db.transact(mark_task):
        return False
    with suppress(ConditionalConflictError):  # Another call has finished the deletion.
        for collection in _HISTORY_COLLECTIONS:
            codec = CollectionCodec[Value](collection)
            rows = RowCursor(get_store(db), codec, codec.build_query(history_filter))
            while batch := await rows.read_next():
                async with db.transaction() as tx:
                    tx.require(tables.TASKS, task_id, fields=_MARK)
                    for id, _ in batch:
                        tx.delete(collection, id.decode(), missing_ok=True)
        async with db.transaction() as tx:
            tx.require(tables.TASKS, task_id, fields=_MARK)
            tx.delete(tables.TASKS, task_id)
    return True
