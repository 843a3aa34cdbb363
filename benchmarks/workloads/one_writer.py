"""One task, so no commit shares a flush: the cost of a single commit."""

from functools import partial

from benchmarks.driver import measure_writes
from benchmarks.workload import Target, Workload

WORKLOAD = Workload(
    title="One task, one record per commit",
    measure=partial(measure_writes, tasks=1),
    targets={"File": Target(minimum=0.9, goal=1.5), "SQLiteWAL": Target(minimum=0.65, goal=1)},
)
