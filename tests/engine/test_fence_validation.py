"""Read validation is exact, costs linear work, and survives the trimming of the commit log."""

import random
from collections import Counter
from datetime import UTC, date, datetime
from functools import partial

import anyio
import pytest

from feltdb_async import ConditionalConflictError, Increment, Memory, Retention, VersionConflictError, open_db
from feltdb_async.api import read_basis, revalidation
from feltdb_async.core.transaction import read_validation, recent_changes
from feltdb_async.testing import with_faults
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.server_process import serve_in_task
from tests.support.stores import ALL_KINDS, make_store_spec

pytestmark = pytest.mark.anyio

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def count_validation_work(monkeypatch):
    """Return a counter of the commits that validation indexes and the values that it decodes."""
    counts = Counter()
    decode, add_commits = read_validation.decode, recent_changes.RecentChangeIndex.add_commits

    def count_decode(body):
        counts["values"] += 1
        return decode(body)

    def count_commits(index, commits):
        counts["commits"] += len(commits)
        add_commits(index, commits)

    monkeypatch.setattr(read_validation, "decode", count_decode)
    monkeypatch.setattr(recent_changes, "decode", count_decode)
    monkeypatch.setattr(recent_changes.RecentChangeIndex, "add_commits", count_commits)
    return counts


DISJOINT_QUERIES = {
    "equality": lambda room: {"room": room},
    "shared equality": lambda room: {"kind": "booking", "room": room},
    "compound": lambda room: {"floor": room // 8, "door": room % 8},
    "list element": lambda room: {"guests.room": room},
    "contains": lambda room: [("tags", "contains", room)],
    "range": lambda room: [("room", ">=", room), ("room", "<", room + 1)],
    "id prefix": lambda room: [("$id", "starts_with", f"{room}/")],
}


@on_asyncio
@pytest.mark.parametrize("order", ["together", "oldest first", "newest first"])
@pytest.mark.parametrize("get_where", DISJOINT_QUERIES.values(), ids=DISJOINT_QUERIES)
async def test_disjoint_fences_cost_linear_work(monkeypatch, get_where, order):
    fence_count, work_counts = 64, count_validation_work(monkeypatch)
    async with open_db(Memory()) as db:
        transactions = []
        for room in range(fence_count):
            await db.collection("other").put("1", {})
            transactions.append(tx := db.transaction())
            tx.fence(await db.read_basis(records=[("rooms", str(room))], queries=[("bookings", get_where(room))]))
            value = {"kind": "booking", "room": room, "floor": room // 8, "door": room % 8}
            tx.put("bookings", f"{room}/1", value | {"guests": [{"room": -1}, {"room": room}], "tags": [-1, room]})
        if order == "together":
            results = await gather_outcomes(tx.commit() for tx in transactions)
        else:
            results = [await tx.commit() for tx in (transactions if order == "oldest first" else transactions[::-1])]
        assert len({result.state_after for result in results}) == fence_count
    # Each pair of fences would make 32 for each.
    assert work_counts["commits"] <= 10 * fence_count
    assert work_counts["values"] <= 8 * fence_count


async def check_concurrent_transact_calls(db, monkeypatch):
    async def book_room(room, tx):
        if not await tx.count("bookings", {"room": room}):
            tx.put("bookings", str(room), {"room": room})

    work_counts = count_validation_work(monkeypatch)
    await db.collection("bookings").create_index("room")
    assert (
        await gather_outcomes(db.transact(partial(book_room, room), attempts=1) for room in range(200)) == [None] * 200
    )
    assert 0 < work_counts.total() <= 8 * 200


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_concurrent_transact_calls_cost_linear_work(monkeypatch, tmp_path, kind):
    async with make_store_spec(kind, tmp_path).open() as db:
        await check_concurrent_transact_calls(db, monkeypatch)


SCALARS = [None, 1, 2, 2.0, 3, "a", "ab", "b" * 2000, date(2030, 1, 1), datetime(2030, 1, 1, 5, tzinfo=UTC)]


def generate_value(generator):
    def generate_field():
        members = generator.choices(SCALARS, k=generator.randrange(3))
        return generator.choice([generator.choice(SCALARS), members, [{"x": member} for member in members]])

    return {name: generate_field() for name in "ab" if generator.random() < 0.9}


def generate_condition(generator):
    path = generator.choice(["a", "a", "a.x", "a.x", "a.0", "b"])
    operator = generator.choice(["==", "==", "!=", "<", "<=", ">", ">=", "in", "contains", "starts_with", "exists"])
    operands = {"in": generator.sample(SCALARS, 2), "starts_with": "a", "exists": generator.random() < 0.5}
    return path, operator, operands.get(operator, generator.choice(SCALARS[operator[0] in "<>" :]))


@on_asyncio
@pytest.mark.parametrize("cache_bytes", [48 * 1024 * 1024, 3000], ids=["cached", "overflowing"])
async def test_fence_conflicts_exactly_if_the_result_of_its_query_has_changed(monkeypatch, cache_bytes):
    monkeypatch.setattr(recent_changes, "_MAX_BYTES", cache_bytes)
    monkeypatch.setattr(recent_changes, "_MIN_TRIM_BYTES", 2000)
    monkeypatch.setattr(recent_changes, "_FEW_CANDIDATES", 0)
    generator, pending, conflict_counts = random.Random(cache_bytes), [], Counter()
    async with open_db(Memory()) as db:
        items = db.collection("items")

        async def get_versions(where):
            return {(record.id, record.version) async for record in items.iterate(where)}

        for _ in range(600):
            where = [generate_condition(generator) for _ in range(generator.randint(1, 3))]
            pending.append((where, await db.read_basis(queries=[(items, where)]), await get_versions(where)))
            if len(pending) < 10:
                continue
            where, read_basis, versions = pending.pop(generator.randrange(len(pending)))
            fenced, write = db.transaction(), db.transaction()
            fenced.fence(read_basis)
            write.put(items, str(generator.randrange(12)), generate_value(generator))
            if generator.random() < 0.1:
                write.delete(items, str(generator.randrange(12)), missing_ok=True)
            # Both are in one commit group, so the fence meets stored changes and one that is not stored yet.
            _, result = await gather_outcomes([write.commit(), fenced.commit()])
            is_conflict = isinstance(result, ConditionalConflictError)
            assert is_conflict == (await get_versions(where) != versions), where
            conflict_counts[is_conflict] += 1
    assert min(conflict_counts[True], conflict_counts[False]) > 100


async def test_fence_ignores_the_writes_of_a_batch_that_failed():
    async with open_db(faults := with_faults(Memory())) as db:
        first, failing, second = [db.transaction() for _ in range(3)]
        read_basis = await db.read_basis(records=[("items", "read")])
        await db.collection("items").put("other", {})
        first.fence(read_basis)
        second.fence(read_basis)
        failing.put("items", "read", {})
        faults.fail_next_write()
        await gather_outcomes([failing.commit(), first.commit()])
        await db.collection("items").put("other", {})
        await second.commit()


async def read_everything(tx):
    await tx.get("items", "absent")
    await tx.get("items", "read")
    tx.put("items", "staged", {"kind": "queried"})
    await tx.query("items", {"kind": "queried"}, order_by="-$id", limit=2)
    async for _ in tx.iterate("items", {"kind": "iterated"}):
        tx.put("items", "staged later", {"kind": "iterated"})
        await tx.count("items", {"kind": "counted"})


async def outlast_log(db):
    revision = await db.revision()
    for _ in range(12):
        await db.collection("items").put("unrelated", {})
    await db.compact()
    assert (await db.verify()).logged_commits < await db.revision() - revision


CHANGES = {
    "none": ("unrelated", {}),
    "absent record": ("absent", {}),
    "record": ("read", {}),
    "match": ("queried", {"kind": "queried"}),
    "new match": ("r", {"kind": "queried"}),
    "iterated": ("new", {"kind": "iterated"}),
    "counted": ("new", {"kind": "counted"}),
}


async def check_transact_that_outlasts_log(db, change):
    items, run_count = db.collection("items"), 0
    for name in "read", "queried", "iterated":
        await items.put(name, {"kind": name})

    async def read_and_wait(tx):
        nonlocal run_count
        run_count += 1
        await read_everything(tx)
        if run_count == 1:
            await items.put(*CHANGES[change])
        await outlast_log(db)

    await db.transact(read_and_wait)
    assert run_count == (1 if change == "none" else 2)
    assert await items.get("staged later") is not None


@pytest.mark.parametrize("change", CHANGES)
async def test_transact_that_outlasts_the_log_runs_again_only_after_a_real_conflict(change):
    async with open_db(Memory(), retention=Retention(commits=5)) as db:
        await check_transact_that_outlasts_log(db, change)


@on_asyncio
@pytest.mark.parametrize("change", ["none", "new match"])
async def test_transact_outlasts_the_log_of_a_durable_store(durable_store, change):
    async with durable_store.open(retention=Retention(commits=5)) as db:
        await check_transact_that_outlasts_log(db, change)


@on_asyncio
@pytest.mark.parametrize("change", ["none", "counted"])
async def test_remote_transact_outlasts_the_log(change):
    db = await open_db(Memory(), retention=Retention(commits=5))
    async with db, serve_in_task(db) as server, server.connect() as remote_db:
        await check_transact_that_outlasts_log(remote_db, change)


async def test_transact_outlasts_a_log_that_is_bounded_in_bytes():
    async with open_db(Memory(), retention=Retention(commit_log_bytes=200)) as db:
        await check_transact_that_outlasts_log(db, "none")


@pytest.mark.parametrize("is_changed_meanwhile", [False, True])
async def test_repeating_the_reads_may_outlast_the_log_too(monkeypatch, is_changed_meanwhile):
    has_same_results = read_basis.FencedReader.has_same_results

    async def reread_slowly(reader, snapshot):
        result = await has_same_results(reader, snapshot)
        for index in range(30):
            await items.put("read" if is_changed_meanwhile and index == 15 else "unrelated", {})
            await db.compact()
        return result

    async def increment(tx):
        await tx.get(items, "read")
        tx.upsert(items, "counter", {"count": Increment(1)})
        await outlast_log(db)

    monkeypatch.setattr(read_basis.FencedReader, "has_same_results", reread_slowly)
    monkeypatch.setattr(revalidation, "_ADVANCE_INTERVAL_SECONDS", 0)
    async with open_db(Memory(), retention=Retention(commits=10)) as db:
        items = db.collection("items")
        with anyio.fail_after(30):
            (result,) = await gather_outcomes([db.transact(increment, attempts=1)])
        assert isinstance(result, VersionConflictError) == is_changed_meanwhile
        assert (await items.get("counter") is None) == is_changed_meanwhile
