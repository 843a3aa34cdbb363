"""A handle behaves correctly when its program starts, exits, forks or is cancelled."""

import asyncio
import os
import signal
import subprocess
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx
import pytest
import pytest_asyncio
from fastapi import FastAPI

from feltdb_async import DatabaseClosedError, NotFoundError, WrongEventLoopError, open_db
from feltdb_async.testing.conformance.database.base import gather_outcomes, read_stored
from tests.support.backends import Barrier, FaultInjectingBackend
from tests.support.cancellation import cancel_at, parametrize_cancellation
from tests.support.processes import LOOPS
from tests.support.waiting import wait_until

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def list_own_threads():
    """Return the live threads, excluding the pools of anyio and trio."""
    return {t for t in threading.enumerate() if not t.name.startswith(("AnyIO", "Trio", "Dummy"))}


def list_open_files(directory):
    """Return the files under `directory` that this process has open, if the system can list them."""
    paths = []
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            paths.append(descriptor.readlink())
    return [path for path in paths if path.is_relative_to(directory)]


@pytest.mark.anyio
@pytest.mark.parametrize("ending", ["return", "raise", pytest.param("interrupt", marks=posix_only)])
async def test_exit_without_close_preserves_acknowledged_writes(shared_store, programs, anyio_backend, ending):
    arguments = (anyio_backend, shared_store.target, "exclusive", ending)
    program = programs.start("exit_without_close", *arguments, stderr=subprocess.PIPE)
    acknowledged = [program.stdout.readline().strip() for _ in range(3)]
    if ending == "interrupt":
        program.send_signal(signal.SIGINT)
    program.wait(20)
    acknowledged += program.stdout.read().split()
    last_stderr_lines = program.stderr.read().splitlines()[-1:]
    assert (
        last_stderr_lines == {"return": [], "raise": ["ZeroDivisionError"], "interrupt": ["KeyboardInterrupt"]}[ending]
    )
    async with shared_store.open() as db:
        assert all(await db.collection("things").get_many(acknowledged))


@pytest.mark.anyio
@parametrize_cancellation
async def test_open_cancelled_at_any_await_leaks_no_resource(shared_store, tmp_path, anyio_backend, how):
    threads = list_own_threads()
    for position in range(100):
        reached, db = await cancel_at(position, how, open_db(shared_store.target, access="exclusive"))
        if db is not None:
            await db.close()
        assert list_open_files(tmp_path) == []
        async with open_db(shared_store.target, access="exclusive") as db:
            assert (await db.collection("opens").put("1", {})).version == position + 1
        await wait_until(lambda: list_own_threads() <= threads)
        if not reached:
            break
    assert position > 0


@pytest.mark.anyio
async def test_open_cancelled_inside_backend_closes_the_backend():
    faulty_backend, threads = FaultInjectingBackend(), list_own_threads()
    barrier = faulty_backend.barriers["open"] = Barrier()

    async def open_and_wait():
        async with open_db(faulty_backend):
            await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_and_wait)
        await wait_until(barrier.reached.is_set)
        tasks.cancel_scope.cancel()
        barrier.opened.set()
    await wait_until(lambda: list_own_threads() <= threads)
    assert not faulty_backend.is_open


@pytest.mark.anyio
@parametrize_cancellation
async def test_close_cancelled_at_any_await_can_be_repeated(shared_store, tmp_path, anyio_backend, how):
    for position in range(100):
        db = await open_db(shared_store.target, access="exclusive")
        reached, _ = await cancel_at(position, how, db.close())
        await db.close()
        assert list_open_files(tmp_path) == []
        if not reached:
            break
    assert position > 0


@pytest.mark.anyio
async def test_cancelled_block_releases_the_store(shared_store):
    with anyio.CancelScope() as scope:
        async with open_db(shared_store.target, access="exclusive") as db:
            await db.collection("things").put("1", {})
            scope.cancel()
            await anyio.sleep_forever()
    async with open_db(shared_store.target, access="exclusive") as db:
        assert await read_stored(db, "things", "1") == (1, {})


@pytest.mark.anyio
async def test_exception_in_block_propagates_unwrapped(durable_store):
    with pytest.raises(NotFoundError):
        async with durable_store.open() as db:
            await db.collection("things").delete("1")
    with pytest.raises(DatabaseClosedError):
        await db.revision()


@pytest.mark.anyio
async def test_handle_outlives_the_task_and_scope_that_opened_it(durable_store):
    with anyio.CancelScope() as scope:
        (db,) = await gather_outcomes([durable_store.open()])
        scope.cancel()
    assert (await db.collection("things").put("1", {})).version == 1
    assert await gather_outcomes([db.close()]) == [None]


@pytest.mark.anyio
async def test_store_works_while_shared_thread_pool_is_exhausted(durable_store):
    limiter = anyio.to_thread.current_default_thread_limiter()
    tokens, limiter.total_tokens = limiter.total_tokens, 1
    await limiter.acquire_on_behalf_of("a slow handler")
    try:
        with anyio.fail_after(20):
            async with durable_store.open() as db:
                record = await db.collection("things").put("1", {})
                assert await db.collection("things").get_many(["1"]) == [record]
    finally:
        limiter.release_on_behalf_of("a slow handler")
        limiter.total_tokens = tokens


@pytest.mark.anyio
@pytest.mark.parametrize("other_loop", LOOPS)
async def test_use_from_another_event_loop_raises_immediately(durable_store, other_loop):
    async with durable_store.open() as db:
        things = db.collection("things")
        for call in ((things.get, "1"), (things.put, "1", {}), (db.collections,), (db.close,)):
            with pytest.raises(WrongEventLoopError, match="loop") as raised:
                await anyio.to_thread.run_sync(lambda call: anyio.run(*call, backend=other_loop), call)
            assert raised.value.status == 500
        assert (await things.put("1", {})).version == 1


@pytest.mark.parametrize("loop", LOOPS)
def test_handle_of_ended_event_loop_rejects_calls_and_holds_no_lock(shared_store, loop):
    async def write():
        db = await open_db(shared_store.target, access="exclusive")
        return db, await db.collection("things").put("1", {})

    db, _ = anyio.run(write, backend=loop)
    with pytest.raises((DatabaseClosedError, WrongEventLoopError)):
        anyio.run(db.revision, backend=loop)
    assert anyio.run(write, backend=loop)[1].version == 2


@posix_only
@pytest.mark.anyio
async def test_forked_child_is_rejected_without_affecting_parent(shared_store, programs, anyio_backend):
    output, _ = programs.start("forks", anyio_backend, shared_store.target).communicate(timeout=30)
    assert output.splitlines() == [
        "child reads: DATABASE_CLOSED",
        "child writes: DATABASE_CLOSED",
        "child closes: ok",
        "child exits: 0",
        "second opener: STATE_LOCKED",
        "parent writes: ok",
        "reopen beside a live child: ok",
    ]
    async with shared_store.open() as db:
        records = await db.collection("things").get_many(["before", "child", "after"])
    assert [record is not None for record in records] == [True, False, True]


@pytest_asyncio.fixture
async def db_from_another_task(durable_store):
    async with durable_store.open() as db:
        yield db, asyncio.current_task()


@pytest.mark.asyncio
async def test_handle_works_in_pytest_asyncio_yield_fixture(db_from_another_task):
    db, opener = db_from_another_task
    assert opener is not asyncio.current_task()
    assert (await db.collection("things").put("1", {})).version == 1
    with pytest.raises(NotFoundError):
        await db.collection("things").delete("2")


@pytest.mark.anyio
async def test_handle_works_in_fastapi_lifespan_and_errors_propagate_unwrapped(durable_store):
    @asynccontextmanager
    async def lifespan(app):
        async with durable_store.open() as app.state.db:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.put("/{id}")
    async def put(id: str):
        return (await app.state.db.collection("things").put(id, {})).version

    @app.delete("/{id}")
    async def delete(id: str):
        return await app.state.db.collection("things").delete(id)

    # As a server does, run the lifespan in one task and each request in another.
    to_app, app_inbox = anyio.create_memory_object_stream(1)
    app_outbox, from_app = anyio.create_memory_object_stream(1)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    async with to_app, app_inbox, app_outbox, from_app, client, anyio.create_task_group() as tasks:
        tasks.start_soon(app, {"type": "lifespan", "state": {}}, app_inbox.receive, app_outbox.send)
        await to_app.send({"type": "lifespan.startup"})
        assert await from_app.receive() == {"type": "lifespan.startup.complete"}
        responses = await gather_outcomes(client.put("/1") for _ in range(8))
        assert sorted(response.json() for response in responses) == list(range(1, 9))
        with pytest.raises(NotFoundError):
            await client.delete("/2")
        await to_app.send({"type": "lifespan.shutdown"})
        assert await from_app.receive() == {"type": "lifespan.shutdown.complete"}
    async with durable_store.open() as db:
        assert await read_stored(db, "things", "1") == (8, {})
