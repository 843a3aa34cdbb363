"""`feltdb serve` with its defaults, beside the web workload's Starlette handler over aiosqlite.

The peer is always loaded over plain sockets, which costs it less than any client library would.
"""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from benchmarks.driver import TASK_COUNT, Writer, check_written, measure_warm_rate
from benchmarks.workload import Measurement, Target, Trial, Workload
from benchmarks.workloads import web

COMMAND = sys.executable, "-m", "feltdb_async.cli"
PEERS = ("aiosqlite",)


@asynccontextmanager
async def serve(trial: Trial, scope: str = "write:records") -> AsyncIterator[tuple[str, str]]:
    """Yield the server's URL and a token."""
    target = f"{'sqlite:///' if trial.engine == 'SQLiteWAL' else ''}{trial.directory / 'store'}"
    key = await anyio.run_process([*COMMAND, "keys", "create", target, "--principal=shop", f"--scope={scope}"])
    async with await anyio.open_process([*COMMAND, "serve", target, "--port=0"]) as server:
        try:
            line = await BufferedByteReceiveStream(server.stderr).receive_until(b"\n", 4096)
            yield line.decode().split()[-1], key.stdout.decode().strip()
        finally:
            server.terminate()


async def measure_client_writes(trial: Trial) -> Measurement:
    if trial.engine in PEERS:
        return await web.measure_web_writes(trial)
    # Imported here so that a peer's process does not load our library.
    from benchmarks.engines.feltdb import FeltStore
    from feltdb_async import open_db

    async with serve(trial) as (url, token), open_db(url, token=token) as db:
        writer = Writer(FeltStore(db))
        per_second = await measure_warm_rate(writer.write, TASK_COUNT, trial)
    await check_written(trial, writer.count)
    return Measurement(per_second)


async def measure_json_writes(trial: Trial) -> Measurement:
    if trial.engine in PEERS:
        return await web.measure_web_writes(trial)
    async with serve(trial) as (url, token):
        sent_count, measurement = await web.generate_load(
            trial, url.rpartition(":")[2], "/v1/collections/records/records", token
        )
    await check_written(trial, sent_count)
    return measurement


CLIENT = Workload(
    title=f"feltdb serve, {TASK_COUNT} tasks through our client",
    measure=measure_client_writes,
    targets={"File": Target(minimum=2, goal=3), "SQLiteWAL": Target(minimum=2, goal=3)},
    peers=PEERS,
)
JSON_ROUTES = Workload(
    title=f"feltdb serve, {TASK_COUNT} plain HTTP connections",
    measure=measure_json_writes,
    targets={"File": Target(minimum=1, goal=1.5), "SQLiteWAL": Target(minimum=1, goal=1.5)},
    peers=PEERS,
    runs_on_trio=False,  # The server is on asyncio either way.
)
