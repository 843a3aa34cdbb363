"""The lock-free backend of the manual."""

from functools import partial

import pytest

from examples import object_store_backend
from examples.object_store_backend import DirectoryBucket, ObjectStoreBackend
from feltdb_async import CommitOutcomeUnknownError, JournalCorruptionError, StorageWriteFailedError, open_db
from feltdb_async.testing import BackendContract

pytestmark = pytest.mark.anyio


class TestObjectStoreBackend(BackendContract):
    @pytest.fixture
    def anyio_backend(self):
        """The kit takes seconds for each event loop. The tests below run on both."""
        return "asyncio"

    @pytest.fixture
    def make_backend(self, tmp_path):
        return partial(ObjectStoreBackend, DirectoryBucket(tmp_path))


class InterceptingBucket(DirectoryBucket):
    def __init__(self, directory):
        super().__init__(directory)
        self.interceptors = []

    async def put_object_if_absent(self, name, data):
        put_object = partial(super().put_object_if_absent, name, data)
        if self.interceptors:
            await self.interceptors.pop()(put_object)
        return await put_object()


@pytest.fixture
def bucket(tmp_path):
    return InterceptingBucket(tmp_path)


@pytest.fixture
async def db(bucket):
    async with open_db(ObjectStoreBackend(bucket)) as db:
        await db.collection("users").put("ada", {"writer": "first"})
        yield db


async def test_a_conflict_decides_again_on_the_other_writers_batch(db, bucket, tmp_path):
    async with open_db(ObjectStoreBackend(DirectoryBucket(tmp_path))) as other_db:
        bucket.interceptors.append(lambda put_object: other_db.collection("users").put("ada", {"writer": "other"}))
        await db.collection("users").put("ada", {"writer": "last"})
        record = await other_db.collection("users").get("ada")
    assert (record.version, record.value) == (3, {"writer": "last"})


async def test_a_resent_put_commits_once(db, bucket):
    bucket.interceptors.append(lambda put_object: put_object())
    await db.collection("users").put("ada", {})
    assert (await db.collection("users").get("ada")).version == 2


async def test_a_lost_response_is_an_unknown_outcome_and_later_writes_succeed(db, bucket):
    async def lose_response(put_object):
        await put_object()
        raise ConnectionResetError

    bucket.interceptors.append(lose_response)
    with pytest.raises(CommitOutcomeUnknownError):
        await db.collection("users").put("ada", {})
    await db.collection("users").put("ada", {})
    assert (await db.collection("users").get("ada")).version == 3


async def test_a_conflict_timeout_stores_nothing(db, monkeypatch):
    monkeypatch.setattr(object_store_backend, "CONFLICT_TIMEOUT_SECONDS", 0)
    with pytest.raises(StorageWriteFailedError, match="conflicted"):
        await db.collection("users").put("ada", {})
    assert (await db.collection("users").get("ada")).version == 1


async def test_a_corrupt_object_is_reported(bucket, tmp_path):
    (tmp_path / "0").write_bytes(b"\x82")
    with pytest.raises(JournalCorruptionError, match="Object 0"):
        await open_db(ObjectStoreBackend(bucket))
