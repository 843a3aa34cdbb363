"""Each of 64 workers enqueues a job, then claims one and completes it."""

import itertools

from benchmarks.driver import TASK_COUNT, WrongResultError, measure_warm_rate
from benchmarks.engines.jobs import open_jobs
from benchmarks.records import make_record, make_record_id
from benchmarks.workload import Measurement, Target, Trial, Workload


async def measure(trial: Trial) -> Measurement:
    ids, unfinished = map(make_record_id, itertools.count()), set()
    async with open_jobs(trial) as jobs:

        async def run_job() -> None:
            unfinished.add(id := next(ids))
            await jobs.enqueue(make_record(id))
            while (payload := await jobs.process_job()) is None:
                pass
            unfinished.remove(payload["order"])

        per_second = await measure_warm_rate(run_job, TASK_COUNT, trial)
        if unfinished or await jobs.process_job():
            raise WrongResultError(f"{trial.engine} did not deliver each job once")
    return Measurement(per_second)


WORKLOAD = Workload(
    title=f"Jobs enqueued, claimed and completed, {TASK_COUNT} workers",
    measure=measure,
    targets={"File": Target(minimum=2, goal=5), "SQLiteWAL": Target(minimum=1, goal=2)},
    peers=("huey",),
)
