"""Writers on a disk whose flush takes 2 ms, as a cloud volume's does.

A library can be preloaded only as a process starts. So the measuring process builds `slow_flush.c`,
and then runs the same workload in a child that has it loaded.
"""

import ctypes
import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import anyio

from benchmarks.driver import TASK_COUNT, Writer, WrongResultError, measure_writes
from benchmarks.engines import open_engine
from benchmarks.workload import Measurement, Trial, Workload

FLUSH_MS = 2
PROBE_COUNT = 10
SOURCE = Path(__file__).parent.parent / "slow_flush.c"
LIBRARY = "slow_flush.so"


async def measure(trial: Trial, name: str, tasks: int) -> Measurement:
    if LIBRARY not in os.environ.get("LD_PRELOAD", ""):
        return await measure_in_child(trial, name)
    probe = trial.directory / "probe"
    probe.mkdir()
    flushes = await count_flushes_per_commit(replace(trial, directory=probe))
    return replace(await measure_writes(trial, tasks), note=f"slow flushes per commit: {flushes:g}")


async def measure_in_child(trial: Trial, name: str) -> Measurement:
    library = trial.directory.absolute() / LIBRARY
    build = ["cc", "-O2", "-shared", "-fPIC", f"-DFLUSH_NS={FLUSH_MS * 10**6}", "-o", library, SOURCE, "-ldl"]
    await anyio.run_process(build, stderr=None)
    arguments = map(str, (name, trial.engine, trial.loop, trial.seconds, trial.directory))
    # LD_PRELOAD splits at spaces, which a directory's path may contain. The search path does not.
    search_path = os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_PRELOAD": LIBRARY, "LD_LIBRARY_PATH": search_path}
    command = [sys.executable, "-m", "benchmarks.measure", *arguments]
    child = await anyio.run_process(command, env=environment, stderr=None)
    return Measurement(**json.loads(child.stdout))


async def count_flushes_per_commit(trial: Trial) -> float:
    """Return the slowed flushes per sequential commit. Raise if the engine bypasses the preloaded library."""
    slowed = ctypes.c_long.in_dll(ctypes.CDLL(None), "slowed_flushes")
    async with open_engine(trial.engine, trial.directory) as store:
        writer = Writer(store)
        await writer.write()  # The first may also create files.
        initial_count = slowed.value
        for _ in range(PROBE_COUNT):
            before, start = slowed.value, perf_counter()
            await writer.write()
            if slowed.value == before or perf_counter() - start < FLUSH_MS / 1000:
                raise WrongResultError(f"{trial.engine} acknowledged a commit without waiting for a slow flush.")
        return (slowed.value - initial_count) / PROBE_COUNT


def make_workload(name: str, label: str, tasks: int) -> Workload:
    return Workload(
        title=f"{label}, a flush of {FLUSH_MS} ms",
        measure=partial(measure, name=name, tasks=tasks),
        targets={"File": None, "SQLiteWAL": None},
        unavailable=None if sys.platform == "linux" and shutil.which("cc") else "it needs Linux and a C compiler, cc.",
    )


WORKLOAD = make_workload("slow-disk", f"{TASK_COUNT} writers", TASK_COUNT)
ONE_WRITER = make_workload("slow-disk-one", "One writer", 1)
