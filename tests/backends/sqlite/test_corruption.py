import itertools
import random
import shutil
from contextlib import suppress

import pytest

from feltdb_async import dump, errors, open_db
from feltdb_async.core.schema.keys import make_records_prefix

pytestmark = pytest.mark.anyio

VALUES = {f"id-{n:02}": {"text": f"<{n:02}>" * (1500 if n == 7 else 3)} for n in range(12)}
WAL_HEADER_BYTES, FRAME_HEADER_BYTES, PAGE_BYTES = 32, 24, 4096


def copy_with_flipped_bits(path, suffix, offset, bits=0x10):
    """Copy the store, change one byte of the copy, and return its URL."""
    directory = path.parent.with_name("corrupted")
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(path.parent, directory)
    file = directory / f"{path.name}{suffix}"
    data = bytearray(file.read_bytes())
    data[offset] ^= bits
    file.write_bytes(data)
    return f"sqlite:///{directory / path.name}"


async def read_with_get_many(collection):
    return await collection.get_many(list(VALUES))


async def read_with_get(collection):
    return [await collection.get(id) for id in VALUES]


async def read_with_query(collection):
    return (await collection.query()).records


async def read_with_reverse_query(collection):
    return (await collection.query(order_by="-$id")).records[::-1]


async def is_reported_corrupt(url, read):
    """Return whether reading raises `JournalCorruptionError`. Otherwise, assert that it returns the stored data."""
    try:
        async with open_db(url) as db:
            records = await read(db.collection("things"))
    except errors.JournalCorruptionError:
        return True
    assert [record and (record.id, record.value) for record in records] == list(VALUES.items())
    return False


@pytest.mark.parametrize("read", [read_with_get_many, read_with_get, read_with_query])
async def test_corrupt_value_is_reported(path, read):
    async with open_db(f"sqlite:///{path}") as db:
        for id, value in VALUES.items():
            await db.collection("things").put(id, value)
        await db.compact()
    data = path.read_bytes()
    short_value_offset = data.index(b"<03>" * 3)
    for offset in [
        *range(short_value_offset - 8, short_value_offset + 16),
        data.index(b"<07>" * 9),
        data.rindex(b"<07>" * 9),
    ]:
        assert await is_reported_corrupt(copy_with_flipped_bits(path, "", offset), read), offset


@pytest.mark.parametrize("read", [read_with_get_many, read_with_get, read_with_query, read_with_reverse_query])
async def test_no_flipped_bit_in_a_rows_types_and_lengths_hides_a_record(path, read):
    async with open_db(f"sqlite:///{path}") as db:
        for id, value in VALUES.items():
            await db.collection("things").put(id, value)
        await db.compact()
    data, corrupt_count = path.read_bytes(), 0
    for id in "id-00", "id-04", "id-09":
        key = data.index(make_records_prefix("things") + id.encode())
        for offset, bit in itertools.product(range(key - 4, key), (0, 1, 5)):
            corrupt_count += await is_reported_corrupt(copy_with_flipped_bits(path, "", offset, 1 << bit), read)
    assert corrupt_count > 20


async def test_corruption_in_any_wal_frame_of_killed_writer_is_reported(path, run_program):
    run_program(f"""
        import anyio, feltdb_async
        async def main():
            db = await feltdb_async.open_db(SQLiteWAL(path))
            for id, value in {VALUES!r}.items():
                await db.collection("things").put(id, value)
            os._exit(0)
        anyio.run(main)
    """)
    rng, size = random.Random(1), path.with_name("app.db-wal").stat().st_size
    offsets = list(range(0, WAL_HEADER_BYTES, 4))
    for frame in range(WAL_HEADER_BYTES, size, FRAME_HEADER_BYTES + PAGE_BYTES):
        page = frame + FRAME_HEADER_BYTES
        offsets += rng.randrange(frame, page), rng.randrange(page, page + PAGE_BYTES)
    assert len(offsets) > 2 * len(VALUES)
    for offset in offsets:
        assert await is_reported_corrupt(copy_with_flipped_bits(path, "-wal", offset), read_with_get_many), offset
    # SQLite rebuilds this file.
    assert not await is_reported_corrupt(copy_with_flipped_bits(path, "-shm", 16), read_with_get_many)


async def test_full_store_operations_detect_row_hidden_by_corrupt_page_header(path, tmp_path):
    async with open_db(f"sqlite:///{path}") as db:
        for n in range(200):
            await db.collection("things").put(f"{n:03}", {"text": f"<{n:03}>" * 20})
        await db.compact()
    data = bytearray(path.read_bytes())
    page = data.index(b"<100>" * 20) // PAGE_BYTES * PAGE_BYTES
    # The low byte of the page's count of rows.
    data[page + 4] -= 1
    path.write_bytes(data)
    async with open_db(f"sqlite:///{path}") as db:
        # Compaction comes first: if it rewrote the store, it would leave nothing for the others to find.
        for operation in (db.compact, db.verify, lambda: db.backup(tmp_path / "backup.db"), lambda: anext(dump(db))):
            with pytest.raises(errors.JournalCorruptionError):
                await operation()


@pytest.mark.parametrize("order_by", ["$id", "-$id"])
@pytest.mark.parametrize("corrupted", [b"aey", b"zey"])
async def test_corrupt_key_adjacent_to_range_never_shortens_the_result(path, order_by, corrupted):
    ids = [f"key{n:02}" for n in range(16)]
    async with open_db(f"sqlite:///{path}") as db, db.transaction() as tx:
        for id in ids:
            tx.put("c", id, {})
    valid_bytes = path.read_bytes()
    for n, index_offset in itertools.product(range(1, 11), (-1, 4)):
        id = ids[n + index_offset].encode()
        path.write_bytes(valid_bytes.replace(b"c" + id, b"c" + corrupted + id[3:]))
        with suppress(errors.JournalCorruptionError):
            async with open_db(f"sqlite:///{path}") as db:
                where = [("$id", ">=", ids[n]), ("$id", "<", ids[n + 4])]
                page = await db.collection("c").query(where, order_by=order_by)
                assert sorted(record.id for record in page.records) == ids[n : n + 4]
