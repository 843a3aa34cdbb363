import shutil

import pytest
from feltdb_rocksdb import RocksDB

from feltdb_async import open_db
from feltdb_async.errors import InvalidRequestError, JournalCorruptionError, UnsupportedDurableFormatError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("url", ["rocksdb://", "rocksdb:///", "rocksdb://data", "rocksdb:///data?sync=0"])
async def test_open_rejects_malformed_url(url):
    with pytest.raises(InvalidRequestError, match="rocksdb:///relative"):
        await open_db(url)


async def test_open_rejects_directory_with_other_files_and_does_not_modify_it(tmp_path):
    (tmp_path / "1.log").write_text("mine")
    with pytest.raises(UnsupportedDurableFormatError):
        await open_db(RocksDB(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["1.log"]


async def test_open_rejects_corrupt_commit_instead_of_dropping_it(tmp_path):
    async with open_db(RocksDB(tmp_path / "store")) as db:
        for id in "first", "second":
            await db.collection("notes").put(id, {"text": f"the {id} note"})
        crashed = shutil.copytree(tmp_path / "store", tmp_path / "crashed", ignore=shutil.ignore_patterns("LOCK"))
    (log,) = crashed.glob("*.log")
    log.write_bytes(log.read_bytes().replace(b"first note", b"worst note"))
    with pytest.raises(JournalCorruptionError):
        await open_db(RocksDB(crashed))
