"""Several processes on one store."""

import pytest

from feltdb_async import LocalStateLockedError, open_db
from tests.support.processes import request_all
from tests.support.stores import SHARED_KINDS, make_store_spec


def test_one_of_eight_racing_processes_wins_each_of_fifty_rounds(shared_store, programs):
    workers = programs.start_workers(8)
    request_all(workers, "open", shared_store.target, "shared")
    workers[0].request("count", "seat")
    for version in range(1, 51):
        responses = request_all(workers, "claim", version)
        assert sorted(responses) == ["PRECONDITION_FAILED"] * 7 + ["won"]
        winner = workers[responses.index("won")]
        assert request_all(workers, "get", "seat") == [{"pid": winner.process.pid}] * 8
        assert sorted(request_all(workers, "count", "once", f"id-{version}")) == ["applied"] + ["duplicate"] * 7
    assert workers[0].request("get", "claims") == workers[0].request("get", "once") == {"n": 50}


@pytest.mark.parametrize("kind", SHARED_KINDS)
def test_eight_workers_opening_one_new_path_all_get_the_same_store(kind, tmp_path, programs):
    workers = programs.start_workers(8)
    for attempt in range(8):
        (directory := tmp_path / str(attempt)).mkdir()
        store_ids = request_all(workers, "open", make_store_spec(kind, directory).target, "shared")
        assert len(set(store_ids)) == 1, store_ids
        assert request_all(workers, "count", "visits") == ["applied"] * 8
        assert request_all(workers, "get", "visits") == [{"n": 8}] * 8
        assert request_all(workers, "close") == [None] * 8


@pytest.mark.anyio
async def test_commit_is_visible_to_next_read_in_another_process(shared_store, programs):
    (worker,) = programs.start_workers(1)
    worker.request("open", shared_store.target, "shared")
    async with shared_store.open() as db:
        things, start = db.collection("things"), await db.revision()

        async def from_snapshot():
            async with db.snapshot() as snapshot:
                return (await snapshot.collection("things").get("theirs")).version

        async def from_get():
            return (await things.get("theirs")).version

        async def from_get_many():
            return (await things.get_many(["theirs"]))[0].version

        async def from_revision():
            return await db.revision() - start

        # Each kind of read comes first after some commit, so that none relies on another to catch up.
        for n, read in enumerate([from_snapshot, from_get, from_get_many, from_revision] * 10, start=1):
            worker.request("count", "theirs")
            assert await read() == n
        for n in range(20):
            await things.put("ours", {"n": n})
            assert worker.request("get", "ours") == {"n": n}


@pytest.mark.anyio
async def test_snapshot_ignores_and_does_not_block_another_process(shared_store, programs):
    (worker,) = programs.start_workers(1)
    worker.request("open", shared_store.target, "shared")
    worker.request("count", "theirs")
    async with shared_store.open() as db, db.snapshot() as snapshot:
        assert worker.request("count", "theirs") == "applied"
        assert (await db.collection("things").get("theirs")).value == {"n": 2}
        assert (await snapshot.collection("things").get("theirs")).value == {"n": 1}


@pytest.mark.anyio
async def test_exclusive_store_is_locked_until_its_holder_dies(shared_store, programs):
    (worker,) = programs.start_workers(1)
    worker.request("open", shared_store.target, "exclusive")
    worker.request("count", "theirs")
    for access in ("exclusive", "shared"):
        with pytest.raises(LocalStateLockedError, match='access="shared"'):
            await open_db(shared_store.target, access=access)
    worker.process.kill()
    worker.process.wait()
    async with open_db(shared_store.target, access="exclusive") as db:
        assert (await db.collection("things").get("theirs")).value == {"n": 1}
