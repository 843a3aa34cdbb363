"""Tests of the sync server through protocol messages."""

import time
from datetime import timedelta
from functools import partial
from uuid import UUID, uuid4

import anyio
import pytest

from feltdb_async import (
    CollectionContract,
    Contract,
    FieldContract,
    Memory,
    ServiceUnavailableError,
    dump,
    open_db,
    restore,
)
from feltdb_async.core.transaction.change_index import EPOCHS, OVERWRITES
from feltdb_async.limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH
from feltdb_async.sync import OwnerPolicy, SyncServer, Table
from feltdb_async.sync.errors import RefusedRequestError
from feltdb_async.sync.server.state import GRANTS, PULLED, PUSHED, USERS
from feltdb_async.testing import ManualClock
from tests.backends.postgres.conftest import server as postgres_server  # noqa: F401
from tests.formats.sample import VALUES
from tests.support.stores import ALL_KINDS, Store, make_store_spec

pytestmark = pytest.mark.anyio
on_every_backend = pytest.mark.parametrize("store", [*ALL_KINDS, "postgres"], indirect=True)


class ColumnPolicy(OwnerPolicy):
    def hidden_columns(self, user, table):
        return () if user == "root" else ("secret",)

    def read_only_columns(self, user, table):
        return ("rank",)


@pytest.fixture
async def db(store):
    async with store.open() as db:
        yield db


@pytest.fixture
def store(request, tmp_path):
    kind = getattr(request, "param", "memory")
    if kind == "postgres":
        return Store(request.getfixturevalue("postgres_server").url(f"s{uuid4().hex}"), "shared")
    return make_store_spec(kind, tmp_path)


async def open_server(db, bucket="owner", policy=None, **settings):
    return await SyncServer.open(
        db, tables=[Table("t", bucket=bucket, **settings)], policy=policy or ColumnPolicy("owner")
    )


def make_mutation(op, pk, columns=None, **fields):
    return {"mutation_id": str(uuid4()), "table": "t", "pk": pk, "op": op, "columns": columns or {}, **fields}


def make_insert(pk, owner="ada", **columns):
    return make_mutation("insert", pk, {"owner": owner, **columns})


def make_update(pk, **columns):
    return make_mutation("update", pk, columns)


def make_transform(pk, **transforms):
    return make_mutation("update", pk, transforms=transforms)


def with_hlc(second, change, counter=0):
    return {**change, "hlc": f"2020-01-01T00:00:{second:02}.000Z|{counter}|node"}


async def push(server, *mutations, user="ada", atomic=False):
    batch = {"atomic": atomic, "mutations": list(mutations)}
    return await server.connect(user).push({"schema_version": 1, "batch": batch})


async def push_for_reasons(server, *mutations, **options):
    return [verdict.get("reason") for verdict in (await push(server, *mutations, **options))["verdicts"]]


def make_pull_request(cursor="0", **params):
    return {"schema_version": 1, "cursor": cursor, "buckets": [{"table": "t", "params": params}]}


async def pull(server, cursor="0", user="ada", **params):
    return await server.connect(user).pull(make_pull_request(cursor, **params or {"owner": user}))


def get_page_ids(page):
    return [row["pk"] for row in page["rows"]], [tombstone["pk"] for tombstone in page["tombstones"]]


async def read_rows(db):
    return {record.id: record.value for record in (await db.collection("t").query()).records}


@on_every_backend
async def test_push_returns_each_rejection_reason_and_retry_returns_same_verdicts(db):
    server = await open_server(db, conflict="hlc")
    cases = [
        (with_hlc(5, make_insert("a", title="x")), None),
        (with_hlc(5, make_insert("b")), None),
        (with_hlc(6, make_mutation("delete", "b")), None),
        (with_hlc(7, make_insert("b")), "DELETE_WINS"),
        (with_hlc(7, make_insert("c", "eve")), "RLS_DENIED"),
        (with_hlc(7, make_update("a", rank=1)), "COLUMN_DENIED"),
        (with_hlc(7, make_mutation("update", "a", {"title": "y"}, precondition={"title": "z"})), "PRECONDITION"),
        (with_hlc(7, make_transform("a", title={"op": "increment", "by": 1})), "CONSTRAINT"),
        (with_hlc(4, make_update("a", title="early")), "SUPERSEDED"),
        (with_hlc(4, make_update("a", title="early", note="new")), None),
    ]
    mutations, expected = zip(*cases, strict=True)
    assert await push_for_reasons(server, *mutations) == await push_for_reasons(server, *mutations) == list(expected)
    assert await read_rows(db) == {"a": {"owner": "ada", "title": "x", "note": "new"}}


@on_every_backend
async def test_pull_returns_every_value_type_and_then_tombstone(db):
    server = await open_server(db)
    await push(server, make_insert("a", **VALUES))
    page = await pull(server)
    assert repr(page["rows"][0]["row"]) == repr({"owner": "ada", **VALUES})
    await db.collection("t").delete("a")
    assert get_page_ids(await pull(server, page["cursor"])) == ([], ["a"])


async def test_ids_with_shared_prefix_are_deduplicated_for_verdict_ttl():
    now = [1e9]
    async with open_db(Memory(), clock=lambda: now[0]) as db:
        server = await SyncServer.open(db, tables=[Table("t")], policy=OwnerPolicy("owner"), verdict_ttl=100)
        await push(server, make_insert("a", n=0))
        shared_prefix_mutations = [
            {**make_transform("a", n={"op": "increment", "by": 1}), "mutation_id": str(UUID(int=number))}
            for number in range(250)
        ]
        await push(server, *shared_prefix_mutations[:150])
        now[0] += 90
        await push(server, *shared_prefix_mutations[150:])
        assert await push_for_reasons(server, *shared_prefix_mutations) == [None] * 250
        assert (
            await push_for_reasons(server, shared_prefix_mutations[0], shared_prefix_mutations[-1], user="eve")
            == ["RLS_DENIED"] * 2
        )
        now[0] += 90
        await push(server, *shared_prefix_mutations[150:])
        assert (await read_rows(db))["a"]["n"] == 250
        now[0] += 20
        await push(server, shared_prefix_mutations[-1])
        assert (await read_rows(db))["a"]["n"] == 251


@on_every_backend
async def test_retry_of_aborted_batch_applies_nothing(db):
    server = await open_server(db)
    batch = [make_insert("a"), make_update("b", n=1)]
    first = (await push(server, *batch, atomic=True))["batch"]
    await push(server, make_insert("b"))
    late = (await push(server, *batch, atomic=True))["batch"]
    assert first["offender_mutation_id"] == late["offender_mutation_id"] == batch[1]["mutation_id"]
    assert await read_rows(db) == {"b": {"owner": "ada"}}


async def test_can_write_is_checked_before_and_after_write(db):
    server = await open_server(db)
    await push(server, make_insert("mine"))
    await push(server, other_insert := make_insert("theirs", "eve"), user="eve")
    probe = make_mutation("update", "theirs", {"n": 1}, precondition={"owner": "wrong"})
    attempts = [
        make_update("theirs", owner="ada"),
        make_insert("theirs"),
        make_mutation("delete", "theirs"),
        probe,
        make_update("no", n=1),
    ]
    verdicts = (await push(server, *attempts, other_insert))["verdicts"]
    assert [(it["reason"], it["server_row"]) for it in verdicts] == [("RLS_DENIED", None)] * 6
    ownership_changes = [
        make_update("mine", owner="eve"),
        make_insert("mine", "eve"),
        make_transform("mine", owner={"op": "unset"}),
    ]
    assert await push_for_reasons(server, *ownership_changes) == ["RLS_DENIED"] * 3
    assert await read_rows(db) == {"mine": {"owner": "ada"}, "theirs": {"owner": "eve"}}


async def test_hidden_column_cannot_be_read_written_or_probed(db):
    server = await open_server(db)
    await db.collection("t").put("a", {"owner": "ada", "secret": "word"})
    guess = make_mutation("update", "a", {"n": 1}, precondition={"secret": "word"})
    verdicts = (await push(server, guess, make_update("a", secret=1), make_transform("a", secret={"op": "unset"})))[
        "verdicts"
    ]
    assert [it["reason"] for it in verdicts] == ["PRECONDITION", "COLUMN_DENIED", "COLUMN_DENIED"]
    assert "word" not in repr([verdicts, await pull(server)])
    right, wrong = [get_page_ids(await pull(server, owner="ada", secret=word)) for word in ("word", "other")]
    assert right == wrong
    assert right[0] == []
    with pytest.raises(RefusedRequestError) as raised:
        await pull(await open_server(db, "secret"), secret="word")
    assert raised.value.code == "KZL02"


@pytest.mark.parametrize("bucket", [None, "list"])
async def test_hidden_row_in_shared_bucket_causes_no_tombstone_or_notification(db, bucket):
    server, rows = await open_server(db, bucket), db.collection("t")
    for id, owner in [("mine", "ada"), ("changed", "eve"), ("deleted", "eve")]:
        await rows.put(id, {"owner": owner, "list": 1})
    cursor = (await pull(server, list=1))["cursor"]
    await rows.update("changed", {"n": 1})
    await rows.delete("deleted")
    assert get_page_ids(await pull(server, cursor, list=1)) == ([], [])
    async with anyio.create_task_group() as tasks:
        woken = anyio.Event()

        async def wait():
            await server.wait("ada", make_pull_request(cursor, list=1))
            woken.set()

        tasks.start_soon(wait)
        await anyio.sleep(0.05)
        assert not woken.is_set()
        await rows.update("mine", {"owner": "eve"})
        with anyio.fail_after(20):
            await woken.wait()
    assert get_page_ids(await pull(server, cursor, list=1)) == ([], ["mine"])


async def test_row_pushed_or_returned_in_verdict_gets_tombstone(db):
    server = await open_server(db)
    await db.collection("t").put("seen", {"owner": "ada"})
    assert await push_for_reasons(server, make_insert("pushed"), make_update("seen", rank=1)) == [None, "COLUMN_DENIED"]
    for id in ("pushed", "seen"):
        await db.collection("t").delete(id)
    assert get_page_ids(await pull(server)) == ([], ["pushed", "seen"])


async def test_conflicts_contain_only_previously_readable_values(db):
    class AllowWritesPolicy(ColumnPolicy):
        def can_write(self, user, table, row):
            return True

    server = await open_server(db, policy=AllowWritesPolicy("owner"), journal=True)
    await push(server, make_insert("a", "root", title="private"), user="root")
    await push(server, make_update("a", owner="ada", title="public"), user="root")
    assert "conflicts" not in await pull(server)
    await push(server, make_update("a", title="later"))
    assert [it["loser_value"] for it in (await pull(server))["conflicts"]] == ["public"]


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    ("batch", "failing_indexes"),
    [
        ([make_insert("b", n="text"), make_update("b", note=1)], [0]),
        ([make_insert("b", code="taken"), make_update("a", note=1)], [0]),
        ([make_insert("b", code="new"), make_insert("c", code="new"), make_update("b", note=1)], [1]),
        ([make_insert("b"), make_insert("c", n="text"), make_insert("d", code="taken"), make_insert("e")], [1, 2]),
    ],
)
async def test_constraint_violation_rejects_only_failing_mutation(db, batch, failing_indexes, atomic):
    await db.apply_contract(Contract(1, {"t": CollectionContract({"n": FieldContract(int)})}))
    await db.collection("t").create_index("code", unique=True)
    server = await open_server(db)
    await push(server, make_insert("a", code="taken", n=0))
    batch = [{**it, "columns": {"n": 0, **it["columns"]}} if it["op"] == "insert" else it for it in batch]
    reply = await push(server, *batch, atomic=atomic)
    if atomic:
        assert reply["batch"]["reason"] == "CONSTRAINT"
        assert reply["batch"]["offender_mutation_id"] == batch[failing_indexes[0]]["mutation_id"]
        assert list(await read_rows(db)) == ["a"]
    else:
        assert [n for n, it in enumerate(reply["verdicts"]) if it.get("reason") == "CONSTRAINT"] == failing_indexes


async def test_transforms_apply_once_and_last_arrival_wins(db):
    server = await open_server(db)
    change = make_transform("a", n={"op": "increment", "by": "2"}, tags={"op": "arrayUnion", "values": [1, 2]})
    await push(
        server, with_hlc(9, make_insert("a", n=None, title=1)), change, change, with_hlc(1, make_update("a", title=2))
    )
    (verdict,) = (await push(server, make_transform("a", tags={"op": "arrayRemove", "values": [1]})))["verdicts"]
    assert verdict["server_row"] == {"owner": "ada", "title": 2, "n": 2, "tags": [2]}


async def test_server_clamps_future_hybrid_timestamp(db):
    server = await open_server(db, conflict="hlc")
    await push(server, {**make_insert("a"), "hlc": f"9999-01-01T00:00:00.000Z|{'9' * 15}|node"})
    when, counter, _ = (await pull(server))["hlc"].split("|")
    assert when < "9999"
    assert len(str(int(counter) + 10**9)) <= 15
    with pytest.raises(RefusedRequestError):
        await push(server, with_hlc(99, make_insert("b")))


async def test_pull_returns_rows_written_without_sync_server(durable_store):
    now = time.time()
    async with durable_store.open(clock=lambda: now) as db:
        for id in "abc":
            await db.collection("t").put(id, {"owner": "ada"}, ttl=100 if id == "c" else None)
        page = await pull(await open_server(db))
        assert get_page_ids(page) == (["a", "b", "c"], [])
    now += 200
    async with durable_store.open(clock=lambda: now) as db:
        await db.collection("t").update("a", {"owner": "eve"})
        await db.collection("t").put("d", {"owner": "ada"})
        await db.compact()
    async with durable_store.open(clock=lambda: now) as db:
        rows, tombstones = get_page_ids(await pull(await open_server(db), page["cursor"]))
        assert (rows, sorted(tombstones)) == (["d"], ["a", "c"])


async def test_cursor_expires_when_its_tombstones_are_reaped():
    now = time.time()
    async with open_db(Memory(), clock=lambda: now) as db:
        server = await open_server(db)
        await push(server, make_insert("a"), make_insert("b"))
        cursor = (await pull(server))["cursor"]
        await push(server, make_mutation("delete", "a"))
        await server.reap()
        assert get_page_ids(await pull(server, cursor)) == ([], ["a"])
        now += 31 * 86400
        await server.reap()
        assert (await pull(server, cursor))["signal"] == {"type": "CHECKPOINT_EXPIRED"}
        assert get_page_ids(await pull(server)) == (["b"], [])


class FaultyPolicy(OwnerPolicy):
    def can_read(self, user, table, row):
        return int(row.get("secret", 0)) == 0

    def can_write(self, user, table, row):
        return int(row.get("priority", 0)) == 0

    def hidden_columns(self, user, table):
        return [int("secret text")] if user == "faulty" else ["secret"]


async def test_policy_exception_denies_one_row_and_is_only_logged(db, caplog):
    server = await open_server(db, policy=FaultyPolicy("owner"))
    await db.collection("t").put("faulty", {"owner": "ada", "secret": "secret text"})
    reply = await push(
        server, make_update("faulty", n=1), make_insert("invalid", priority="high"), make_insert("valid")
    )
    assert [verdict.get("reason") for verdict in reply["verdicts"]] == ["RLS_DENIED", "RLS_DENIED", None]
    page = await pull(server)
    assert get_page_ids(page) == (["valid"], [])
    assert "secret text" in caplog.text
    assert "secret text" not in repr([reply, page])


async def test_exception_in_a_column_method_fails_the_request_without_its_text(db, caplog):
    server = await open_server(db, policy=FaultyPolicy("owner"))
    for request in partial(push, server, make_insert("a")), partial(pull, server):
        with pytest.raises(ServiceUnavailableError) as raised:
            await request(user="faulty")
        assert "secret text" not in str(raised.value)
    assert "secret text" in caplog.text
    assert await push_for_reasons(server, make_insert("a")) == [None]


async def test_server_rejects_a_delete_in_a_soft_delete_table(db):
    server = await open_server(db, soft_delete="deleted_at")
    mutations = make_insert("a"), make_mutation("delete", "a"), make_update("a", deleted_at=1)
    assert await push_for_reasons(server, *mutations) == [None, "CONSTRAINT", None]
    assert await read_rows(db) == {"a": {"owner": "ada", "deleted_at": 1}}


@on_every_backend
@pytest.mark.parametrize("is_deleted", [False, True])
async def test_purge_erases_overwritten_values(db, is_deleted):
    async def list_overwritten_ids():
        return [record.id[-1] async for record in db.collection(OVERWRITES).iterate()]

    server = await open_server(db, journal=True)
    await push(server, make_insert("a", phone=1), make_insert("b", phone=1))
    await push(server, make_update("a", phone=2), make_update("b", phone=2))
    if is_deleted:
        await db.collection("t").delete("a")
    assert await list_overwritten_ids() == ["a", "b"]
    await db.collection("t").purge("a")
    assert await list_overwritten_ids() == ["b"]
    await db.verify()


async def test_reload_clients_ends_a_long_poll(db):
    server = await open_server(db)
    request, has_ended = make_pull_request((await pull(server))["cursor"], owner="ada"), anyio.Event()

    async def wait_for_changes():
        await server.wait("ada", request)
        has_ended.set()

    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_for_changes)
            await anyio.sleep(0.05)
            assert not has_ended.is_set()
            await server.reload_clients()


async def test_grants_of_an_inactive_user_expire_and_only_that_user_reloads():
    async with open_db(Memory(), clock=(clock := ManualClock())) as db:
        server, cursors = await open_server(db, None), {}
        for user in "active", "inactive":
            await db.collection("t").put(user, {"owner": user})
            await push(server, make_update(user, n=1), user=user)
        for user in "active", "inactive":
            cursors[user] = (await pull(server, user=user))["cursor"]
        for _ in range(2):
            clock.advance(timedelta(days=50))
            await pull(server, cursors["active"], user="active")
            await server.reap()
        for name in GRANTS, PULLED, PUSHED, USERS:
            [record] = (await db.collection(name).query()).records
            assert "inactive" not in repr(record)
        # Another device of that user returns first, which must not make the old cursor valid again.
        await pull(server, user="inactive")
        assert (await pull(server, cursors["inactive"], user="inactive"))["signal"] == {"type": "CHECKPOINT_EXPIRED"}
        await db.collection("t").delete("active")
        assert get_page_ids(await pull(server, cursors["active"], user="active")) == ([], ["active"])


async def test_cursor_of_expired_era_gets_history_expired():
    clock, storage, cursors = ManualClock(), Memory(), []
    for index in range(3):
        async with open_db(storage, clock=clock) as db:
            server = await open_server(db)
            await db.collection("t").put("a", {"owner": "ada", "index": index})
            cursors.append((await pull(server))["cursor"])
    async with open_db(storage, clock=clock) as db:
        server = await open_server(db)
        for expected_count in 3, 0:
            clock.advance(timedelta(days=50))
            await pull(server)
            await server.reap()
            assert await db.collection(EPOCHS).count() == expected_count
        assert (await pull(server, cursors[0]))["signal"] == {"type": "CHECKPOINT_EXPIRED", "reason": "HISTORY_EXPIRED"}
        assert (await pull(server, cursors[-1]))["signal"] is None


async def test_rows_move_to_a_new_bucket_column(db):
    await push(await open_server(db), make_insert("a", list=1), make_insert("b", list=2))
    assert get_page_ids(await pull(await open_server(db, "list"), list=2)) == (["b"], [])


@pytest.mark.parametrize("field", ["mutation_id", "table", "pk", "op", "columns", "precondition", "transforms"])
async def test_malformed_mutation_rejects_whole_push(db, field):
    server = await open_server(db)
    for invalid_value in (7, ["x"], {1: 2}, b"x", {"n": {"op": "increment", "by": {1}}}):
        with pytest.raises(RefusedRequestError):
            await push(server, make_insert("a"), {**make_update("a", x=1), field: invalid_value})
    assert await read_rows(db) == {}


@pytest.mark.parametrize("field", ["cursor", "buckets", "limit"])
async def test_malformed_pull_is_rejected(db, field):
    server = await open_server(db)
    for invalid_value in (None, -1, "x", [1], [{"table": "t", "params": {}}], [{"table": "_felt.keys", "params": {}}]):
        with pytest.raises(RefusedRequestError):
            await server.pull("ada", {**make_pull_request(owner="ada"), field: invalid_value})


async def test_mutation_over_value_limits_is_rejected(db):
    server = await open_server(db, journal=True)
    deep = 1
    for _ in range(MAX_VALUE_DEPTH - 1):
        deep = [deep]
    with pytest.raises(RefusedRequestError):
        await push(server, make_insert("a", deep=[deep]))
    await push(server, make_insert("a", deep=deep))
    assert await push_for_reasons(server, make_update("a", deep=1), make_insert("b", id=10**5000)) == [
        None,
        "CONSTRAINT",
    ]
    assert await restore(Memory(), dump(db)) == await db.verify()
    half = bytes(MAX_VALUE_BYTES // 2)
    assert await push_for_reasons(server, make_update("a", x=half), make_update("a", y=half)) == [None, "CONSTRAINT"]


async def test_restored_dump_preserves_change_index_and_mutation_log(db):
    change = make_transform("a", n={"op": "increment", "by": 1})
    await push(await open_server(db), make_insert("a"), change, make_insert("gone"))
    await db.collection("t").delete("gone")
    await restore(backend := Memory(), dump(db))
    async with open_db(backend) as copy:
        await copy.collection("t").put("b", {"owner": "ada"})
        await copy.collection("t").delete("a")
        server = await open_server(copy)
        assert await push_for_reasons(server, change, make_insert("gone")) == [None, "DELETE_WINS"]
        assert get_page_ids(await pull(server)) == (["b"], ["gone", "a"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_processes_that_serve_one_store_apply_a_mutation_once(shared_store, programs):
    async with shared_store.open() as db:
        await db.collection("t").put("a", {"owner": "ada"})
        processes = [programs.start("sync_pusher", shared_store.target) for _ in range(2)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
        for process in processes:
            print(file=process.stdin, flush=True)
        assert [process.wait(60) for process in processes] == [0, 0]
        assert [it["row"] for it in (await pull(await open_server(db)))["rows"]] == [{"owner": "ada", "n": 40}]
