"""A commit wakes the subscribers that it affects, and only those."""

import random
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, date, datetime

import anyio
import pytest

from feltdb_async import CursorExpiredError, Memory, Retention, open_db
from feltdb_async.core.query import executor
from feltdb_async.core.query.predicates import matches_all, parse_where
from feltdb_async.core.query.query_index import QueryIndex
from feltdb_async.work import Queue
from tests.support.backends import yield_to_tasks
from tests.support.call_counter import count_calls
from tests.support.server_process import serve_in_task
from tests.support.stores import ALL_KINDS, SHARED_KINDS, make_store_spec
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def run_in_background(functions):
    async with anyio.create_task_group() as tasks:
        for function in functions:
            tasks.start_soon(function)
        yield
        tasks.cancel_scope.cancel()


async def wait_for_idle_watches(db, count):
    if poll := getattr(db._store, "_filtered_poll", None):
        await wait_until(lambda: len(poll._waiters) == count)
        return
    subscribers = db._store._notifier._subscribers
    await wait_until(lambda: sum(subscriber.wake_event is not None for subscriber in subscribers.values()) == count)


async def consume(subscription):
    async with subscription as updates:
        async for _ in updates:
            pass


SUBSCRIBERS = {
    "feed": lambda db, index: consume(db.watch("now", [f"other{index}"])),
    "equality": lambda db, index: consume(db.collection("orders").live({"status": "open", "tenant": index})),
    "membership": lambda db, index: consume(db.collection("orders").live([("tenant", "in", [index, str(index)])])),
    "contains": lambda db, index: consume(db.collection("orders").live([("tags", "contains", f"tag{index}")])),
    "prefix": lambda db, index: consume(db.collection("orders").live([("$id", "starts_with", f"{index}/")])),
    "queue": lambda db, index: Queue(db, f"queue{index}").claim(wait=600),
}


@pytest.mark.parametrize("kind", SUBSCRIBERS)
async def test_commit_cost_does_not_depend_on_unaffected_subscribers(kind):
    async def count_commit_calls(subscriber_count):
        async with open_db(Memory()) as db:
            functions = [lambda index=index: SUBSCRIBERS[kind](db, index) for index in range(subscriber_count)]
            async with run_in_background(functions):
                await wait_for_idle_watches(db, subscriber_count)
                call_counts = []
                for _ in range(10):
                    with count_calls() as counter:
                        await db.collection("orders").put("x", {"status": "open", "tenant": -1, "tags": ["none"]})
                        await yield_to_tasks()
                    call_counts.append(counter.call_count)
                return sorted(call_counts)[2]

    assert await count_commit_calls(60) < await count_commit_calls(3) + 100


@asynccontextmanager
async def open_writer_and_reader(kind, directory, anyio_backend):
    """`kind` is "remote", a kind of store, or a kind of store with "+" for two handles."""
    if kind == "remote" and anyio_backend != "asyncio":
        pytest.skip("uvicorn needs asyncio.")
    store = make_store_spec("memory" if kind == "remote" else kind.removesuffix("+"), directory)
    async with AsyncExitStack() as stack:
        writer = reader = await stack.enter_async_context(store.open())
        if kind == "remote":
            server = await stack.enter_async_context(serve_in_task(writer))
            reader = await stack.enter_async_context(server.connect())
        elif kind.endswith("+"):
            reader = await stack.enter_async_context(store.open())
        yield writer, reader


TWO_HANDLES = [*[f"{kind}+" for kind in SHARED_KINDS], "remote"]


@pytest.mark.parametrize("kind", TWO_HANDLES)
async def test_commit_by_another_handle_runs_only_the_affected_query(kind, tmp_path, anyio_backend, monkeypatch):
    pages, queries, find = [], [], executor.execute_query
    monkeypatch.setattr(executor, "execute_query", lambda at, query: queries.append(query) or find(at, query))

    async def collect_pages(tenant):
        async for page in reader.collection("orders").live({"tenant": tenant}):
            pages.append((tenant, [record.id for record in page.records]))

    functions = [lambda tenant=tenant: collect_pages(tenant) for tenant in range(20)]
    async with open_writer_and_reader(kind, tmp_path, anyio_backend) as (writer, reader), run_in_background(functions):
        await wait_for_idle_watches(reader, 20)
        del pages[:], queries[:]
        await writer.collection("other").put("1", {"tenant": 3})
        await writer.collection("orders").put("1", {"tenant": 7})
        await wait_until(lambda: pages)
        await wait_for_idle_watches(reader, 20)
    assert pages == [(7, ["1"])]
    assert len(queries) == 1


async def test_idle_feed_advances_past_more_commits_than_the_log_retains():
    async with open_db(Memory(), retention=Retention(commits=5)) as db, db.watch("now", ["quiet"]) as feed:
        async with run_in_background([feed.__anext__]):
            await wait_for_idle_watches(db, 1)
            for index in range(20):
                await db.collection("busy").put("1", {"index": index})
            assert feed.revision == 20
        assert feed.revision == 20
        await db.collection("quiet").put("1", {})
        assert (await anext(feed)).revision == 21


def generate_scalar(generator):
    return generator.choice(
        [0, 1, 1.0, 2, True, None, "a", "ab", "b", date(2030, 1, 2), datetime(2030, 1, 2, 3, tzinfo=UTC)]
    )


def generate_value(generator):
    def generate_field():
        scalars = [generate_scalar(generator) for _ in range(generator.randrange(3))]
        nested = [{"c": scalar} for scalar in scalars]
        return generator.choice([generate_scalar(generator)] * 3 + [scalars, nested, {"c": generate_scalar(generator)}])

    return {name: generate_field() for name in "ab" if generator.random() < 0.85}


def generate_condition(generator):
    path = generator.choice(["a", "a", "b", "a.c", "b.c", "a.0"])
    return generator.choice(
        [
            (path, generator.choice(["==", "==", "!=", "contains"]), generate_scalar(generator)),
            (path, "in", [generate_scalar(generator) for _ in range(generator.randrange(3))]),
            (path, generator.choice(["<", ">="]), generator.choice([1, "ab"])),
            (path, "starts_with", generator.choice(["", "a", "ab"])),
            (path, "exists", generator.random() < 0.5),
            ("$id", generator.choice(["==", "starts_with"]), generator.choice(["1", "10"])),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_query_index_agrees_with_testing_every_query(seed):
    generator, index, queries = random.Random(seed), QueryIndex(), {}
    for number in range(600):
        queries[number] = parse_where([generate_condition(generator) for _ in range(generator.choice([0, 1, 1, 1, 2]))])
        index.add_query(number, queries[number])
        if number % 2:
            index.remove_query(removed := generator.choice([*queries]))
            del queries[removed]
            record_id, value, matches = str(generator.randrange(12)), generate_value(generator), set()
            index.collect_matches(record_id, value, matches)
            assert matches == {owner for owner, where in queries.items() if matches_all(where, record_id, value)}


@pytest.mark.parametrize("kind", [*ALL_KINDS, *TWO_HANDLES])
async def test_live_queries_equal_fresh_queries(kind, tmp_path, anyio_backend):
    generator = random.Random(f"{kind} {anyio_backend}")
    queries = [
        {
            "where": [generate_condition(generator) for _ in range(generator.choice([1, 1, 2]))],
            "order_by": generator.choice([None, "-$id"]),
            "limit": generator.choice([1, 2, 20]),
        }
        for _ in range(40)
    ]
    last_pages = {}

    def summarize(page):
        return page.records, page.next_cursor is None

    async def follow_query(index):
        async for page in reader.collection("items").live(**queries[index]):
            last_pages[index] = summarize(page)

    functions = [lambda index=index: follow_query(index) for index in range(len(queries))]
    async with open_writer_and_reader(kind, tmp_path, anyio_backend) as (writer, reader), run_in_background(functions):
        for _ in range(12):
            for _ in range(generator.randint(1, 3)):
                async with writer.transaction() as tx:
                    for record_id in generator.sample(range(12), generator.randint(1, 3)):
                        if generator.random() < 0.2:
                            tx.delete("items", str(record_id), missing_ok=True)
                        else:
                            tx.put("items", str(record_id), generate_value(generator))
            items = writer.collection("items")
            expected = {index: summarize(await items.query(**query)) for index, query in enumerate(queries)}
            await wait_until(lambda expected=expected: last_pages == expected)


async def test_commit_that_is_too_large_for_the_actor_is_dispatched_from_the_log():
    async with open_db(Memory()) as db, db.collection("items").live({"index": 999}) as pages:
        assert not (await anext(pages)).records

        async def write_records():
            await wait_for_idle_watches(db, 1)
            async with db.transaction() as tx:
                for index in range(1000):
                    tx.put("items", str(index), {"index": index})

        async with run_in_background([write_records]):
            with anyio.fail_after(30):
                assert [record.id for record in (await anext(pages)).records] == ["999"]


class ReplicatedMemory(Memory):
    """A shared store whose latest commits can be lost, as in a failover."""

    access_modes = ("shared",)

    def __init__(self):
        super().__init__()
        self.read_count = 0

    def get_nowait(self, key):
        self.read_count += 1
        return super().get_nowait(key)

    def copy_store(self):
        copy = Memory()
        copy.turn(lambda view: dict(self.view().scan(b"", b"\xff", 10**6, False)))
        return copy

    def fail_over(self, standby):
        self._table = standby._table


@pytest.mark.parametrize("new_commit_count", [0, 3, 5])
async def test_waiters_notice_that_commits_were_lost(new_commit_count):
    backend, record_ids, errors = ReplicatedMemory(), [], []

    async def follow_query():
        async for page in db.collection("orders").live():
            record_ids[:] = [record.id for record in page.records]

    async def follow_feed():
        with pytest.raises(CursorExpiredError) as caught:
            await consume(db.watch("now", ["orders"]))
        errors.append(caught.value)

    async with open_db(backend) as db:
        await db.collection("orders").put("replicated", {})
        standby = backend.copy_store()
        async with open_db(standby) as standby_db:
            for index in range(new_commit_count):
                await standby_db.collection("other").put(str(index), {})
        async with run_in_background([follow_query, follow_feed]):
            await wait_for_idle_watches(db, 2)
            for index in range(3):
                await db.collection("orders").put(f"lost{index}", {})
            await wait_until(lambda: len(record_ids) == 4)
            await wait_for_idle_watches(db, 2)
            read_count = backend.read_count
            await wait_until(lambda: backend.read_count > read_count + 1)
            backend.fail_over(standby)
            await wait_until(lambda: errors and record_ids == ["replicated"])

            await wait_for_idle_watches(db, 1)
            await db.collection("orders").put("new", {})
            await wait_until(lambda: record_ids == ["new", "replicated"])


async def test_server_does_not_end_a_long_poll_for_commits_to_other_collections(anyio_backend, tmp_path):
    async with (
        open_writer_and_reader("remote", tmp_path, anyio_backend) as (writer, reader),
        reader.watch("now", ["quiet"]) as feed,
        run_in_background([feed.__anext__]),
    ):
        await wait_for_idle_watches(writer, 1)
        subscribers = {*writer._store._notifier._subscribers}
        for index in range(20):
            await writer.collection("busy").put("1", {"index": index})
        assert {*writer._store._notifier._subscribers} == subscribers
        await wait_for_idle_watches(writer, 1)
