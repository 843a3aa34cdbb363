import asyncio

from feltdb_async import errors, open_db
from feltdb_async.backends.file.journal_format import HIGH_WATER_MARK_BYTES, MARKER_BYTES
from tests.backends.file.support import flip_bits, read_files, write_files


async def populate_store(path):
    async with open_db(path) as db:
        await db.collection("c").create_index("n")
        await db.collection("c").put("a", {"n": 1})
        await db.compact()
        async with db.transaction("last") as tx:
            tx.put("c", "b", {"n": 2})


async def read_records(path):
    async with open_db(path) as db:
        return await db.verify(), [record async for record in db.collection("c").iterate()]


def test_any_changed_byte_returns_correct_data_or_raises_without_modifying_files(tmp_path):
    with asyncio.Runner() as runner:
        runner.run(populate_store(tmp_path))
        image, expected, harmless_flip_count = read_files(tmp_path), runner.run(read_records(tmp_path)), 0
        for name, data in image.items():
            for offset in range(len(data)):
                corrupted = image | {name: flip_bits(data, offset, 1 << offset % 8)}
                write_files(tmp_path, corrupted)
                try:
                    assert runner.run(read_records(tmp_path)) == expected
                    harmless_flip_count += 1
                except errors.JournalCorruptionError:
                    assert read_files(tmp_path) == corrupted
    assert [record.id for record in expected[1]] == ["a", "b"]
    # Only the high-water mark and the markers of the two frames are redundant.
    assert harmless_flip_count == HIGH_WATER_MARK_BYTES + 2 * MARKER_BYTES
