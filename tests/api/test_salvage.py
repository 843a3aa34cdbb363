import random

import pytest

from feltdb_async import InvalidRequestError, Memory, open_db, restore, salvage
from tests.api.test_dump import make_line_stream, read_dump_lines
from tests.formats import sample

pytestmark = pytest.mark.anyio


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


async def create_corrupt_store(directory):
    """Corrupt revision 2, which freed a unique value and wrote the only record of the collection "only"."""
    async with open_db(directory) as db:
        users = db.collection("users")
        await users.create_index("email", unique=True)
        await users.put("a", {"email": "x"})
        async with db.transaction() as tx:
            tx.put("users", "a", {"email": "DAMAGE"})
            tx.put("only", "1", {})
        await users.put("b", {"email": "x"})
    (journal,) = directory.glob("journal-*")
    offset = journal.read_bytes().index(b"DAMAGE")
    journal.write_bytes(journal.read_bytes().replace(b"DAMAGE", b"damage"))
    return offset


async def test_salvage_skips_corruption_and_reuses_no_version(tmp_path):
    offset = await create_corrupt_store(source := tmp_path / "old")
    before = read_files(source)
    report = await salvage(source, tmp_path / "new")
    assert read_files(source) == before
    (loss,), (quarantined,) = report.losses, report.set_aside
    assert loss.start < offset < loss.stop
    assert (loss.first_revision, loss.last_revision, quarantined.id, report.rules_lost) == (2, 2, "a", False)
    async with open_db(tmp_path / "new") as db:
        await db.verify()
        assert (await db.collection(quarantined.moved_to[0]).get(quarantined.moved_to[1])).value == {"email": "x"}
        await restore(restored := Memory(), make_line_stream(await read_dump_lines(db)))
    for target in tmp_path / "new", restored:
        async with open_db(target) as db:
            assert (await db.collection("users").get("b")).value == {"email": "x"}
            for collection, id in ("users", "a"), ("users", "b"), ("only", "1"):
                assert (await db.collection(collection).put(id, {})).version > 3
            await db.verify()


async def test_salvage_of_any_corruption_yields_valid_store_and_reports_losses(tmp_path):
    await sample.write_sample(source := tmp_path / "old")
    intact = await salvage(source, Memory())
    assert (intact.losses, intact.set_aside) == ((), ())
    (journal,) = source.glob("journal-*")
    data, rng = journal.read_bytes(), random.Random(7)
    for start in [0, 30, *(rng.randrange(len(data)) for _ in range(40))]:
        rest = b"" if start > len(data) - 1000 and start % 2 else bytes(100) + data[start + 100 :]
        journal.write_bytes(data[:start] + rest)
        report = await salvage(source, backend := Memory())
        assert report.losses or report.verified == intact.verified
        async with open_db(backend) as db:
            await db.verify()


@pytest.mark.parametrize("inside", ["", "new"])
async def test_salvage_rejects_target_inside_source(tmp_path, inside):
    await create_corrupt_store(tmp_path)
    with pytest.raises(InvalidRequestError, match="outside"):
        await salvage(tmp_path, tmp_path / inside)
