import time

import anyio
import pytest

from feltdb_async import ContractViolationError, open_db
from feltdb_async.testing.conformance.database.contracts import insert_users, make_users_contract
from feltdb_async.testing.conformance.database.feed import read_next_commits

pytestmark = pytest.mark.anyio


async def wait_for_exit_codes(processes):
    return [await anyio.to_thread.run_sync(process.wait) for process in processes]


async def test_commits_of_other_processes_reach_a_feed_and_a_live_query(shared_store, programs):
    async with shared_store.open() as db, db.watch(since=0) as feed, db.collection("users").live({"n": 80}) as live:
        assert (await anext(live)).records == []
        writers = [programs.start("contract_worker", shared_store.target, "write") for _ in range(2)]
        commits = await read_next_commits(feed, 80)
        assert [(commit.revision, commit.changes[0].version) for commit in commits] == [(n, n) for n in range(1, 81)]
        assert (await anext(live)).records[0].version == 80
        assert await wait_for_exit_codes(writers) == [0, 0]


async def test_concurrently_applied_contract_is_enforced_on_older_handle(shared_store, programs):
    async with shared_store.open() as db:
        await insert_users(db, 3000)
        workers = [programs.start("contract_worker", shared_store.target, "apply") for _ in range(2)]
        assert await wait_for_exit_codes(workers) == [0, 0]
        for value in ({"n": "text"}, {"n": 0}, {"n": 2999}):
            with pytest.raises(ContractViolationError):
                await db.collection("users").put("new", value)


@pytest.mark.parametrize("is_violated", [False, True])
async def test_contract_of_dead_process_is_completed_or_abandoned(shared_store, programs, is_violated):
    async with shared_store.open() as db:
        await insert_users(db, 4000)
        await db.collection("users").put("last", {"n": 0 if is_violated else -1})
    assert await wait_for_exit_codes([programs.start("contract_worker", shared_store.target, "die")]) == [9]

    clock_offset = 0
    async with open_db(shared_store.target, access="shared", clock=lambda: time.time() + clock_offset) as db:
        assert await db.contract() is None
        clock_offset = 60
        with anyio.fail_after(30):
            while await db.contract() is None:
                try:
                    await db.collection("users").put("probe", {"n": "text"})
                    break
                except ContractViolationError:
                    await anyio.sleep(0.01)
        assert (await db.contract() is None) == is_violated
        if not is_violated:
            with pytest.raises(ContractViolationError):
                await db.collection("users").put("new", {"n": 3999})


async def test_violated_contract_of_dead_process_does_not_block_another(shared_store, programs):
    async with shared_store.open() as db:
        await insert_users(db, 4000)
        await db.collection("users").put("last", {"n": 0})
    assert await wait_for_exit_codes([programs.start("contract_worker", shared_store.target, "die")]) == [9]

    # The clock runs fast, so that the check soon counts as abandoned.
    started = time.time()
    async with open_db(shared_store.target, access="shared", clock=lambda: 50 * time.time() - 49 * started) as db:
        with anyio.fail_after(30):
            await db.apply_contract(make_users_contract(1, {"n": int}))
        assert await db.contract() == make_users_contract(1, {"n": int})
