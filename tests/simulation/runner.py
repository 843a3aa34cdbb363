"""Runs workloads by name and seed.

python -m tests.simulation.runner --states 100000
python -m tests.simulation.runner --workload faults --seed 7 --states 1
"""

import argparse
import logging
import time
from collections import Counter
from itertools import count

from tests.simulation import backend_workloads, database_workloads
from tests.simulation.trial import Trial

WORKLOADS = {
    "power_cuts": backend_workloads.simulate_power_cuts,
    "torn_retries": backend_workloads.simulate_torn_retries,
    "kills": backend_workloads.simulate_kills,
    "faults": backend_workloads.simulate_faults,
    "shared_kills": backend_workloads.simulate_shared_kills,
    "shared_faults": backend_workloads.simulate_shared_faults,
    "database": database_workloads.simulate_database,
    "database_faults": database_workloads.simulate_database_faults,
}


def run_workload(workload, seed, **options):
    trial = Trial(f"{workload} {seed}", **options)
    try:
        WORKLOADS[workload](trial)
    except Exception as error:
        error.add_note(f'Seed {seed} failed. Replay: make soak ARGS="--workload {workload} --seed {seed} --states 1"')
        raise
    return trial


def main():
    parser = argparse.ArgumentParser(description="Crash the File backend on a simulated disk.")
    parser.add_argument("--workload", choices=WORKLOADS, help="default: all of them")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--states", type=int, default=100_000, help="stop after the seed that reaches this many")
    arguments = parser.parse_args()
    logging.getLogger("feltdb_async").setLevel(logging.ERROR)
    event_counts, start_time = Counter(), time.monotonic()
    for seed in count(arguments.seed):
        for workload in [arguments.workload] if arguments.workload else WORKLOADS:
            workload_counts = run_workload(workload, seed).event_counts
            event_counts += workload_counts + Counter({f"crash states in {workload}": workload_counts["crash states"]})
        if event_counts["crash states"] >= arguments.states:
            break
    for event, event_count in sorted(event_counts.items()):
        print(f"{event_count:>9,} {event}")
    print(f"Seeds {arguments.seed} to {seed} passed in {time.monotonic() - start_time:.0f} s.")


if __name__ == "__main__":
    main()
