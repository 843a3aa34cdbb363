"""Writers on a temporary PostgreSQL with its default settings, from one process or from several."""

import sys
from contextlib import ExitStack
from functools import partial
from subprocess import PIPE, Popen

from benchmarks.driver import TASK_COUNT, WrongResultError
from benchmarks.workload import Measurement, Target, Trial, Workload
from tests.support.postgres import MISSING_SERVER_REASON, Pooler, Server, find_pgbouncer, find_programs


async def measure(trial: Trial, process_count: int, is_pooled: bool) -> Measurement:
    from benchmarks.engines.psycopg import CREATE

    with ExitStack() as stack:
        server = stack.enter_context(Server(fsync=True))
        server.sql(CREATE)
        url = (stack.enter_context(Pooler(server, pool_size=TASK_COUNT)) if is_pooled else server).url()
        writers = []
        for index in range(process_count):
            arguments = map(str, (trial.engine, trial.loop, trial.seconds, url, index, process_count, int(is_pooled)))
            writer = Popen(
                [sys.executable, "-m", "benchmarks.postgres_load", *arguments], stdin=PIPE, stdout=PIPE, text=True
            )
            writers.append(stack.enter_context(writer))

        def pass_barrier() -> list[str]:
            lines = [writer.stdout.readline() for writer in writers]
            for writer in writers:
                print(file=writer.stdin, flush=True)
            return lines

        pass_barrier()
        rates = pass_barrier()
        if any(writer.wait() for writer in writers):
            raise WrongResultError(f"A process of {trial.engine} failed.")
    return Measurement(sum(map(float, rates)))


def create_workload(title: str, process_count: int, target: Target | None, is_pooled: bool = False) -> Workload:
    return Workload(
        title=title,
        measure=partial(measure, process_count=process_count, is_pooled=is_pooled),
        targets={"Postgres": target},
        peers=("psycopg",),
        unavailable=None if find_programs() and find_pgbouncer() else MISSING_SERVER_REASON,
    )


WORKLOAD = create_workload(f"PostgreSQL, {TASK_COUNT} tasks, one record per commit", 1, Target(minimum=3, goal=6))
POOLED = create_workload(f"PostgreSQL through PgBouncer, {TASK_COUNT} tasks", 1, None, is_pooled=True)
PROCESSES = create_workload(f"PostgreSQL, 4 processes of {TASK_COUNT // 4} tasks", 4, None)
