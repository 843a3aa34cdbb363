"""Several processes write to one store on a local disk."""

import sys
from contextlib import ExitStack
from subprocess import PIPE, Popen

from benchmarks.driver import TASK_COUNT, WrongResultError
from benchmarks.engines import PEERS, open_engine
from benchmarks.workload import Measurement, Trial, Workload

PROCESSES = 4


async def measure(trial: Trial) -> Measurement:
    async with open_engine(trial.engine, trial.directory, shared=True):
        pass  # So that the writers do not race to create it.

    with ExitStack() as stack:
        writers = []
        for process_index in range(PROCESSES):
            arguments = map(str, (trial.engine, trial.loop, trial.seconds, trial.directory, process_index, PROCESSES))
            command = [sys.executable, "-m", "benchmarks.shared_load", *arguments]
            writers.append(stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True)))

        for _stage in ("opened", "warm", "measured"):
            lines = [writer.stdout.readline() for writer in writers]
            if not all(lines):
                raise WrongResultError(f"A process of {trial.engine} failed.")
            for writer in writers:
                print(file=writer.stdin, flush=True)
        if any(writer.wait() for writer in writers):
            raise WrongResultError(f"A process of {trial.engine} failed its check.")
    rates = [float(line) for line in lines]
    return Measurement(sum(rates), "by process: " + ", ".join(f"{rate:.0f}" for rate in rates))


WORKLOAD = Workload(
    title=f"{PROCESSES} processes of {TASK_COUNT // PROCESSES} tasks, one store",
    measure=measure,
    targets={"File": None, "SQLiteWAL": None},
    peers=tuple(peer for peer in PEERS if peer != "rocksdict"),  # RocksDB allows one writing process.
)
