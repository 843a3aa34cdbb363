"""Shows that the simulation detects a missing flush. The flushes are found in the source, so new ones are covered."""

import ast
import sys
from pathlib import Path

import pytest

from feltdb_async import errors
from feltdb_async.backends import file
from tests.simulation import runner

FLUSHING_CALLS = {"flush", "flush_directory", "_truncate_and_flush"}
# It only shortens the flush that follows it.
EXEMPT_FLUSH = "compaction.append.flush"
SEED_COUNTS = {"power_cuts": 5, "faults": 10, "torn_retries": 100}
RUNS = sorted(((name, seed) for name, seeds in SEED_COUNTS.items() for seed in range(seeds)), key=lambda run: run[1])


def find_flush_sites():
    for path in sorted(Path(file.__file__).parent.glob("*.py")):
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for call in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
                if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in FLUSHING_CALLS:
                    name = f"{path.stem}.{function.name}.{call.func.attr}"
                    if name != EXEMPT_FLUSH:
                        yield pytest.param(str(path), call.lineno, id=name)


def test_find_flush_sites_includes_known_flushes():
    assert {"journal_writer.commit.flush", "store_directory._create_with_parents.flush_directory"} <= {
        site.id for site in find_flush_sites()
    }


@pytest.mark.parametrize(("path", "line"), list(find_flush_sites()))
def test_simulation_fails_if_any_flush_is_skipped(path, line):
    def is_called_from_site():
        callers = sys._getframe(2), sys._getframe(3)
        return any((frame.f_code.co_filename, frame.f_lineno) == (path, line) for frame in callers)

    with pytest.raises((AssertionError, errors.JournalCorruptionError)) as caught:
        for workload, seed in RUNS:
            runner.run_workload(workload, seed, skips_flush=is_called_from_site)
    assert f'make soak ARGS="--workload {workload} --seed {seed} ' in caught.value.__notes__[0]
