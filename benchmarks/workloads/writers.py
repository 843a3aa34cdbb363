"""Many tasks, each waiting for its own commit before it sends the next."""

from functools import partial

from benchmarks.driver import TASK_COUNT, measure_writes
from benchmarks.workload import Target, Workload

WORKLOAD = Workload(
    title=f"{TASK_COUNT} tasks, one record per commit",
    measure=partial(measure_writes, tasks=TASK_COUNT),
    targets={"File": Target(minimum=7, goal=12), "SQLiteWAL": Target(minimum=2.5, goal=4)},
)
