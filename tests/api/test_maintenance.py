"""`verify` detects each inconsistency, an incomplete backup cannot be opened, and `compact` reclaims space."""

import os
import sys

import anyio
import pytest

from feltdb_async import JournalCorruptionError, Memory, StorageFullError, open_db
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.rows import pack_row
from tests.support.backends import FaultInjectingBackend

pytestmark = pytest.mark.anyio

ADA = keys.make_records_prefix("users") + b"ada"


async def create_valid_store():
    backend = Memory()
    async with open_db(backend) as db:
        users = db.collection("users")
        await users.create_index("email", unique=True)
        await users.put("ada", {"email": "a"})
        await users.put("ada", {"email": "b"}, ttl=3600, transaction_id="t")
        await users.put("bob", {"email": "c"})
        await users.delete("bob")
        await db.verify()
    return backend


def get_first_key(view, prefix):
    return view.scan(prefix, keys.compute_prefix_end(prefix), 1, False)[0][0]


CORRUPTIONS = {
    "a lost unique key": lambda view: {get_first_key(view, keys.make_index_prefix(1)): None},
    "a lost index entry": lambda view: {get_first_key(view, keys.make_index_prefix(2)): None},
    "a stray index entry": lambda view: {keys.make_index_prefix(2) + b"\x00stray": b"\x00\x01"},
    "an entry of no index": lambda view: {keys.make_index_prefix(9) + b"\x00stray": b"\x00\x01"},
    "a lost expiry": lambda view: {get_first_key(view, keys.EXPIRIES): None},
    "a lost record": lambda view: {ADA: None},
    "a record that cannot be decoded": lambda view: {ADA: pack_row(2, 0, b"\xc1")},
    "a record with trailing bytes": lambda view: {ADA: view.get([ADA])[0] + b"\x01"},
    "an older record": lambda view: {ADA: b"\x01" + view.get([ADA])[0][1:]},
    "a lost high-water mark": lambda view: {keys.make_high_water_mark_key("users"): None},
    "a log that ends early": lambda view: {keys.make_log_key(4): None},
    "a gap in the log": lambda view: {keys.make_log_key(2): None},
    "a malformed idempotency record": lambda view: {keys.make_idempotency_key("t"): b"\x01"},
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
async def test_verify_detects_inconsistency(corruption):
    backend = await create_valid_store()
    backend.turn(CORRUPTIONS[corruption])
    async with open_db(backend) as db:
        with pytest.raises(JournalCorruptionError):
            await db.verify()


async def test_verify_detects_disk_corruption_under_open_store(durable_store, tmp_path):
    async with durable_store.open() as db:
        await db.collection("c").put("k", {"text": "a needle to find"})
        await db.compact()
        # By another process, since closing the file in this one would drop SQLite's locks.
        program = (
            "import pathlib, sys\n"
            "for path in pathlib.Path(sys.argv[1]).rglob('*'):\n"
            "    if path.is_file() and (at := path.read_bytes().find(b'needle')) >= 0:\n"
            "        with path.open('r+b') as file: file.seek(at); file.write(b'N')\n"
        )
        await anyio.run_process([sys.executable, "-c", program, tmp_path])
        with pytest.raises(JournalCorruptionError):
            await db.verify()


async def test_backup_to_path_uses_the_same_backend(durable_store, tmp_path):
    async with durable_store.open() as db:
        await db.collection("c").put("k", {})
        await db.backup(tmp_path / "copy")
        kind = db.deployment.backend
    async with open_db(f"sqlite:///{tmp_path}/copy" if kind == "sqlite" else tmp_path / "copy") as copy:
        assert await copy.collection("c").count() == 1


async def test_incomplete_backup_cannot_be_opened_but_can_be_repeated():
    class FullDiskBackend(FaultInjectingBackend):
        max_batches = 4

        def turn(self, decide):
            if len(self.batches) >= self.max_batches:
                raise StorageFullError("full")
            super().turn(decide)

    target = FullDiskBackend()
    async with open_db("memory://") as db:
        for number in range(40):
            await db.collection("c").put(str(number), {"data": bytes(100_000)})
        with pytest.raises(StorageFullError):
            await db.backup(target)
        with pytest.raises(JournalCorruptionError, match="not finished"):
            await open_db(target)

        await db.collection("c").delete("0")
        target.max_batches = 1000
        await db.backup(target)
        async with open_db(target) as copy:
            assert await copy.verify() == await db.verify()
            assert await copy.collection("c").get("0") is None


async def test_compact_reclaims_space_of_deleted_and_expired_records(durable_store):
    now = 1_800_000_000
    async with durable_store.open(clock=lambda: now) as db:
        for number in range(40):
            await db.collection("c").put(str(number), {"data": os.urandom(50_000)}, ttl=60)
        await db.collection("c").delete_where([("$id", "<", "2")])
        assert await db.size() > 2_000_000
        now += 60
        await db.compact()
        assert await db.size() < 200_000
