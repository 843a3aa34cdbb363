"""A Starlette handler that commits the JSON it is sent, under uvicorn, loaded from another process."""

import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from benchmarks.driver import TASK_COUNT, check_written
from benchmarks.engines import open_engine
from benchmarks.engines.base import Store
from benchmarks.workload import Measurement, Target, Trial, Workload


@asynccontextmanager
async def serve(store: Store) -> AsyncIterator[int]:
    """Serve on a free loopback port, and yield the port."""
    # Imported here so that the other workloads' processes do not load a web stack.
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    async def put_order(request: Request) -> Response:
        await store.put(request.path_params["id"], await request.json())
        return Response(status_code=204)

    app = Starlette(routes=[Route("/orders/{id}", put_order, methods=["PUT"])])
    server = uvicorn.Server(
        uvicorn.Config(app, host="127.0.0.1", port=0, http="httptools", access_log=False, log_level="warning")
    )
    async with anyio.create_task_group() as group:
        group.start_soon(server.serve)
        while not server.started:
            await anyio.sleep(0.005)
        yield server.servers[0].sockets[0].getsockname()[1]
        server.should_exit = True


async def measure_web_writes(trial: Trial) -> Measurement:
    async with open_engine(trial.engine, trial.directory) as store, serve(store) as port:
        sent_count, measurement = await generate_load(trial, str(port), "/orders")
    await check_written(trial, sent_count)
    return measurement


async def generate_load(trial: Trial, port: str, path: str, token: str = "") -> tuple[int, Measurement]:
    """Return the number of writes sent, and their rate."""
    arguments = map(str, (port, TASK_COUNT, trial.warm_up_seconds, trial.seconds, path, token))
    run = await anyio.run_process([sys.executable, "-m", "benchmarks.http_load", *arguments], stderr=None)
    summary = json.loads(run.stdout)
    return summary["sent"], Measurement(
        summary["per_second"], f"the generator used {summary['core_share']:.0%} of a core"
    )


WORKLOAD = Workload(
    title=f"Starlette handler that commits, {TASK_COUNT} connections",
    measure=measure_web_writes,
    targets={"File": Target(minimum=2, goal=3), "SQLiteWAL": Target(minimum=1.3, goal=2)},
    runs_on_trio=False,  # uvicorn needs asyncio.
)
