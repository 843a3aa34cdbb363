"""Opening, copying and restoring over a store in engine format 2."""

import shutil

import anyio
import cbor2
import pytest

from feltdb_async import InvalidRequestError, Memory, open_db
from feltdb_async.core.encoding.msgpack_codec import unpack
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.metadata import unpack_metadata
from tests.engine.test_stored_state import read_backend_entries, rewrite_entry
from tests.formats.sample import DIRECTORY, WRITTEN_AT, create_backend

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["file", "sqlite"])
def make_backend(request, tmp_path):
    directory = shutil.copytree(DIRECTORY / f"{request.param}-2", tmp_path / "copy")
    return lambda: create_backend(directory, request.param)


async def test_concurrent_opens_upgrade_once(make_backend):
    before = dict(read_backend_entries(make_backend()))

    async def open_and_close():
        async with open_db(make_backend(), access="shared", clock=WRITTEN_AT.timestamp) as db:
            assert db.deployment.format_version == 3

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(open_and_close)
    after = dict(read_backend_entries(make_backend()))
    assert {key for key in before | after if before.get(key) != after.get(key)} == {
        keys.METADATA,
        keys.IDENTITY,
        keys.CATALOG,
    }
    assert cbor2.loads(after[keys.IDENTITY]) == cbor2.loads(before[keys.IDENTITY]) | {"format": 3}
    assert unpack(after[keys.CATALOG])["format"] == 3
    old_metadata, new_metadata = unpack_metadata(before[keys.METADATA]), unpack_metadata(after[keys.METADATA])
    assert (new_metadata.revision, new_metadata.catalog_version) == (
        old_metadata.revision,
        old_metadata.catalog_version + 1,
    )


async def test_rejected_backup_target_is_not_upgraded(make_backend):
    before = read_backend_entries(make_backend())
    async with open_db(Memory()) as db:
        with pytest.raises(InvalidRequestError, match="not empty"):
            await db.backup(make_backend())
    assert read_backend_entries(make_backend()) == before


async def test_upgraded_empty_store_is_a_valid_backup_target():
    target = Memory()
    await (await open_db(target)).close()
    rewrite_entry(target, keys.IDENTITY, lambda old: cbor2.dumps(cbor2.loads(old) | {"format": 2}))
    await (await open_db(target)).close()
    async with open_db(Memory()) as db:
        await db.collection("items").create_index("n")
        await db.collection("items").put("a", {"n": 1})
        await db.backup(target)
    async with open_db(target) as db:
        assert (await db.verify()).index_entries == 1
