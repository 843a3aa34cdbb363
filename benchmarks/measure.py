"""Takes one measurement: `python -m benchmarks.measure WORKLOAD ENGINE LOOP SECONDS DIRECTORY`.

The runner starts a new process for each measurement. This is also the module to run under a profiler.
"""

import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from statistics import quantiles

import anyio

from benchmarks.workload import Trial
from benchmarks.workloads import WORKLOADS


def main(workload: str, engine: str, loop: str, seconds: str, directory: str) -> None:
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=directory) as store:
        trial = Trial(engine, Path(store), float(seconds), loop)
        measurement = anyio.run(WORKLOADS[workload].measure, trial, backend=loop)
    # A share compares two passes, so no one set of latencies describes it.
    if measurement.p50 is None and len(trial.latencies) > 1 and not WORKLOADS[workload].is_share:
        percentiles = quantiles(trial.latencies, n=100, method="inclusive")
        measurement = replace(measurement, p50=percentiles[49], p99=percentiles[98])
    print(json.dumps(asdict(measurement)))


if __name__ == "__main__":
    main(*sys.argv[1:])
