"""The engine releases every view that it opens, since an open view retains old data on disk."""

import pytest

from feltdb_async import SnapshotExpiredError
from tests.support.backends import AsyncBackendAdapter
from tests.support.cancellation import cancel_at, parametrize_cancellation
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def backend(faulty_backend):
    return AsyncBackendAdapter(faulty_backend)


async def test_unused_snapshot_releases_its_view_at_max_age(db, backend):
    async with db.snapshot(max_age=0.02) as snapshot:
        await wait_until(lambda: not backend.open_views)
        with pytest.raises(SnapshotExpiredError):
            await snapshot.collection("things").get("1")


@parametrize_cancellation
async def test_read_cancelled_at_any_await_leaves_no_view_open(db, backend, anyio_backend, how):
    record = await db.collection("things").put("1", {})

    async def read():
        await db.collections()
        await db.collection("things").get_many(["1", "2"])
        async with db.snapshot() as snapshot:
            return await snapshot.collection("things").get("1")

    for await_index in range(100):
        reached, result = await cancel_at(await_index, how, read())
        await wait_until(lambda: not backend.open_views)
        if not reached:
            break
    assert await_index > 0
    assert result == record
