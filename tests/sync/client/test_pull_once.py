import pytest

from feltdb_async import InvalidRequestError
from feltdb_async.limits import MAX_TRANSACTION_BYTES
from feltdb_async.sync import BucketUnsetError, LocalSyncError, Table
from tests.support.stores import make_store_spec
from tests.support.sync_pair import TODOS, make_failing_hook, make_row, open_sync_pair, read_rows, record_events

pytestmark = pytest.mark.anyio

BY_LIST = Table("todos", bucket="list")


async def put_server_rows(p, numbers):
    for id, n in enumerate(numbers):
        await p.server_todos.put(str(id), make_row(n=n))


async def test_pull_is_visible_after_last_page_with_queued_writes_applied():
    async with open_sync_pair(pull_limit=2) as p:
        await put_server_rows(p, range(5))
        await p.todos.upsert("0", {"mine": True})
        for _ in range(2):
            assert await p.client.pull_once()
            assert (await p.todos.count(), (await p.client.checkpoint()).cursor) == (1, "0")
        assert not await p.client.pull_once()
        assert await read_rows(p.todos) == await read_rows(p.server_todos) | {"0": make_row(n=0, mine=True)}
        assert p.remote.pushes == []


async def test_bucket_change_reloads_after_failed_pull_and_restart():
    async with open_sync_pair(BY_LIST) as p:
        for name in "xy":
            await p.server_todos.put(name, make_row(list=name))
        with pytest.raises(BucketUnsetError):
            await p.client.pull_once()
        await p.client.set_bucket(list="y")
        await p.client.sync()
        assert [*await read_rows(p.todos)] == ["y"]
        await p.client.set_bucket(list="x")
        p.remote.on_pull = make_failing_hook(ConnectionError())
        with pytest.raises(ConnectionError):
            await p.client.pull_once()
        p.remote.on_pull = None
        await p.restart()
        await p.client.sync()
        assert [*await read_rows(p.todos)] == ["x"]


async def test_added_table_pulls_existing_rows():
    async with open_sync_pair(TODOS, Table("notes")) as p:
        await p.server.db.collection("notes").put("n", make_row())
        await p.todos.put("a", make_row())
        p.options["tables"] = [TODOS]
        other = await p.open_other_client()
        await p.client.sync()
        await other.sync()
        other = await type(other).open(other.db, p.remote, tables=[TODOS, Table("notes")])
        await other.sync()
        assert await read_rows(other.collection("notes")) == {"n": make_row()}


async def test_expired_tombstones_cause_reload_that_preserves_queued_writes():
    async with open_sync_pair() as p:
        await put_server_rows(p, range(2))
        await p.client.sync()
        await p.server_todos.delete("0")
        await p.server.reap(everything=True)
        await p.todos.put("mine", make_row())
        async with record_events(p.client) as events:
            while await p.client.pull_once():
                pass
        assert ([it.type for it in events], [*await read_rows(p.todos)]) == (["CHECKPOINT_EXPIRED"], ["1", "mine"])


async def test_overwrite_is_reported_and_dismissal_survives_reload():
    async with open_sync_pair(Table("todos", journal=True)) as p:
        other = await p.open_other_client()
        await p.todos.put("a", make_row(title="mine"))
        await p.client.sync()
        await other.collection("todos").upsert("a", make_row(title="theirs"))
        await other.sync()
        async with record_events(p.client) as events:
            await p.client.sync()
        (lost,) = await p.client.overwrites()
        assert (lost.column, lost.loser_value, await other.overwrites()) == ("title", "mine", [])
        assert [it.type for it in events] == ["COLUMN_OVERWRITTEN"]
        assert await p.client.dismiss_overwrite(lost.id)
        await p.server.reload_clients()
        await p.client.sync()
        assert await p.client.overwrites() == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_second_handle_sees_all_of_a_pull_larger_than_a_transaction_or_nothing(tmp_path):
    store, row_count = make_store_spec("sqlite", tmp_path), MAX_TRANSACTION_BYTES // 2**20 + 1
    async with open_sync_pair(store=store) as p, store.open() as second_handle:
        for index in range(row_count):
            await p.server_todos.put(str(index), make_row(data=bytes(2**20)))
        async with second_handle.watch("now", ["todos"]) as feed:
            await p.client.sync()
            assert len((await anext(feed)).changes) == row_count


@pytest.mark.parametrize("restart", [False, True])
async def test_pull_that_violates_a_local_index_applies_nothing_until_the_index_is_dropped(restart):
    async with open_sync_pair(pull_limit=2) as p:
        await p.todos.create_index("n", unique=True)
        await put_server_rows(p, [0, 1, 2, 3, 0, 5])
        with pytest.raises(LocalSyncError, match="Drop that index"):
            await p.client.sync()
        assert await p.todos.count() == await p.db.collection("todos").count() == 0
        await p.todos.drop_index("n")
        if restart:
            await p.restart()
        await p.client.sync()
        assert await read_rows(p.todos) == await read_rows(p.server_todos)


async def test_pull_resumes_from_its_last_page_after_a_failure_and_a_restart():
    async with open_sync_pair(pull_limit=2) as p:
        await put_server_rows(p, range(10))

        async def fail_every_second_request(request):
            if len(p.remote.pulls) % 2 == 0:
                raise ConnectionError("dropped")
            return await p.remote.inner.pull(request)

        p.remote.on_pull = fail_every_second_request
        for _ in range(4):
            with pytest.raises(ConnectionError):
                await p.client.sync()
            await p.restart()
        await p.client.sync()
        assert (await read_rows(p.todos), len(p.remote.pulls)) == (await read_rows(p.server_todos), 9)


async def test_list_of_buckets_pulls_each_and_follows_a_row_between_them():
    async with open_sync_pair(BY_LIST, buckets={"list": ["x", "y"]}, pull_limit=1) as p:
        for name in "xyz":
            await p.server_todos.put(name, make_row(list=name))
        await p.client.sync()
        assert [*await read_rows(p.todos)] == ["x", "y"]
        await p.todos.update("x", {"list": "y"})
        await p.client.push_once()
        assert (await read_rows(p.todos))["x"] == make_row(list="y")
        await p.server_todos.update("y", {"list": "z"})
        await p.client.set_bucket(list=("y", "x"))
        await p.client.sync()
        assert await read_rows(p.todos) == {"x": make_row(list="y")}
        assert [request["cursor"] for request in p.remote.pulls].count("0") == 1
        with pytest.raises(BucketUnsetError, match="pulls 2 buckets"):
            await p.todos.insert("new", make_row())
        with pytest.raises(InvalidRequestError, match="65 buckets"):
            await p.client.set_bucket(list=[*range(65)])


async def test_multi_page_pull_commits_last_change_of_each_row_once():
    async with open_sync_pair(pull_limit=1) as p:
        await p.db.collection("todos").create_index("n", unique=True)
        await put_server_rows(p, range(5))
        await p.client.sync()
        before = await p.todos.get("2")
        for id, n in ("2", 20), ("3", 30), ("0", 1), ("1", 0), ("new", 50):
            await p.server_todos.put(id, make_row(n=n))
        for _ in range(3):
            assert await p.client.pull_once()
        await p.server_todos.put("2", before.value)
        await p.server_todos.delete("3")
        async with p.db.watch("now", ["todos"]) as feed:
            await p.client.sync()
            commit = await anext(feed)
        assert sorted(change.id for change in commit.changes) == ["0", "1", "3", "new"]
        assert (await read_rows(p.todos), await p.todos.get("2")) == (await read_rows(p.server_todos), before)
        await p.db.verify()


async def test_pull_can_move_unique_value_between_rows():
    async with open_sync_pair(pull_limit=1) as p:
        await p.db.collection("todos").create_index("n", unique=True)
        await p.server_todos.put("first", make_row(n=1))
        await p.client.sync()
        for id, n in ("early", 5), ("second", 1), ("x", 6), ("y", 7), ("first", 2):
            await p.server_todos.put(id, make_row(n=n))
        await p.client.sync()
        assert await read_rows(p.todos) == await read_rows(p.server_todos)


@pytest.mark.parametrize("remedy", [{"max_pull_bytes": 10_000}, {"buckets": {"list": "x"}}], ids=["limit", "buckets"])
async def test_pull_over_max_pull_bytes_applies_nothing_until_the_limit_or_the_buckets_change(remedy):
    async with open_sync_pair(BY_LIST, buckets={"list": ["x", "y"]}, pull_limit=1, max_pull_bytes=3000) as p:
        for id, bucket in zip("abcd", "xxyy", strict=True):
            await p.server_todos.put(id, make_row(list=bucket, data=bytes(1000)))
        for _ in range(2):
            with pytest.raises(LocalSyncError, match="max_pull_bytes=3,000"):
                await p.client.sync()
            await p.restart()
        assert await p.todos.count() == 0
        await p.restart(**remedy)
        await p.client.sync()
        assert [*await read_rows(p.todos)] == [*("ab" if "buckets" in remedy else "abcd")]
        await p.server_todos.put("next pull", make_row(list="x", data=bytes(1000)))
        await p.restart(max_pull_bytes=3000)
        await p.client.sync()
        assert await p.todos.get("next pull")
