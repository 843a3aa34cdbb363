"""Commits a transaction whose snapshot is older than the commit log.

The log can no longer show that the reads are unchanged, so they are repeated on a new snapshot. If every result is the
same, the function would have behaved identically on that snapshot, and the fence moves forward to it.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Final

import anyio

from feltdb_async.api.read_basis import FencedReader
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.read_validation import is_too_old
from feltdb_async.core.transaction.request import Fence, Outcome, Request
from feltdb_async.errors import ConditionalConflictError, FeltDBError

_MAX_REVALIDATIONS: Final = 3
_ADVANCE_INTERVAL_SECONDS: Final = 0.1


async def commit_with_revalidation(
    store: Store, request: Request, reader: FencedReader, snapshot_max_age_us: int
) -> Outcome:
    """Commit `request`, whose last fence covers the reads of `reader`."""
    for _ in range(_MAX_REVALIDATIONS):
        try:
            return await store.commit(request)
        except ConditionalConflictError as conflict:
            if not (request.fences and is_too_old(conflict.failure, request.fences[-1])):
                raise
            if not await _revalidate(store, request.fences[-1], reader, snapshot_max_age_us):
                raise
    return await store.commit(request)


async def _revalidate(store: Store, fence: Fence, reader: FencedReader, snapshot_max_age_us: int) -> bool:
    """Move `fence` to a new snapshot, and return True if the reads give the same results there."""
    snapshot = await store.open_snapshot(snapshot_max_age_us)
    fence.revision = snapshot.revision
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_advance_fence, store, fence)
            try:
                return await reader.has_same_results(snapshot)
            except FeltDBError as error:
                failure = error  # Raised below, so that it is not wrapped in an exception group.
            finally:
                tasks.cancel_scope.cancel()
    finally:
        snapshot.release()
    raise failure


async def _advance_fence(store: Store, fence: Fence) -> None:
    """Validate `fence` at intervals and move it forward, since repeating the reads can outlast the log too."""
    # After a failure the fence stays where it is, and the transaction's own commit reports the cause.
    with suppress(FeltDBError):
        while True:
            await anyio.sleep(_ADVANCE_INTERVAL_SECONDS)
            outcome = await store.commit(Request((), 0, fences=[replace(fence)], reservation_id=""))
            fence.revision = outcome.state_after
