"""The kit, run as a plugin's author runs it: by pytest, in a project with no conftest."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from feltdb_async.backends import AsyncBackend
from feltdb_async.testing import BackendContract, DatabaseContract
from feltdb_async.testing.flush_trace import get_strace_error
from tests.testing import broken

PASSED = ("passed", "")
FLUSH_RULE = "test_each_batch_is_flushed_before_its_turn_returns"
KILL_RULE = "test_killed_process_leaves_no_lost_or_partial_batch"
LONG_KEY_RULE = "test_long_keys_and_bounds_are_compared_in_full"
OPEN_VIEW_RULE = "test_many_views_can_be_open_at_once"

# For each test, the backends that must fail it, and a part of the message.
BROKEN_BACKENDS = {
    "test_keys_are_in_byte_order": {"SignedOrder": "plain byte order"},
    "test_scan_respects_range_and_limit": {"InclusiveStop": "start <= key < stop"},
    "test_any_bytes_value_round_trips_and_only_none_deletes": {"EmptyDeletes": "only None deletes"},
    LONG_KEY_RULE: {"TruncatedForwardBound": "reverse=False", "TruncatedReverseBound": "reverse=True"},
    "test_a_scan_skips_deleted_keys": {"CountedTombstones": "deleted keys do not count"},
    "test_a_scan_returns_bytes": {"BufferScan": "tuples of bytes"},
    "test_no_reader_sees_part_of_a_batch": {"HalfBatches": "a batch is atomic"},
    "test_deletes_commit_together_with_puts": dict.fromkeys(
        ["SeparateDeletes", "AsyncSeparateDeletes", "LockedChunks"], "a batch is atomic"
    ),
    "test_a_batch_of_thousands_of_keys_is_not_split": {"SplitBatches": "12,000 keys", "CappedScan": "whole batch"},
    "test_a_view_sees_no_later_write": {"LiveGet": "no later write", "LiveReverseScan": "scan with reverse=True"},
    "test_a_view_can_move_between_threads": {"ThreadBoundView": "different threads"},
    "test_concurrent_reads_get_their_own_results": {"SharedResponseBuffer": "get their own result"},
    "test_error_from_decide_propagates_and_ends_the_turn": {"SwallowsErrors": "passes to the caller"},
    "test_reads_do_not_wait_for_a_turn": {"ReadsWait": "reads do not wait"},
    "test_a_cancelled_read_leaves_the_backend_usable": {"LeaksWhenCancelled": "a cancelled read"},
    OPEN_VIEW_RULE: {
        "LimitedViews": "126 views were open",
        "BlockingViewLimit": "did not return",
        "NoSlotForTurn": "max_views",
    },
    "test_views_are_released": {
        "UnreleasedViews": "a view is released",
        "UnreleasedAfterError": "a view is released",
        "ViewDescriptorLeak": "file descriptors leaked",
    },
    "test_closed_views_retain_no_old_values": {"RetainedViews": "Closed views retained"},
    "test_close_releases_descriptors_and_threads": {
        "DescriptorLeak": "left 4 descriptors",
        "FailedOpenLeak": "left 4 descriptors",
        "ThreadLeak": "(wait)",
    },
    "test_is_missing_is_true_only_without_a_store": {"AlwaysMissing": "open elsewhere", "CreatingIsMissing": "second"},
    "test_read_only_backend_reads_stored_data": {"EmptyReadOnly": "reads the same store"},
    "test_a_turn_excludes_other_openers": {"UnlockedDecide": "excludes every other writer"},
    "test_racing_processes_lose_no_turn": {"ProcessLocalTurn": "excludes every other writer"},
    "test_exclusive_store_rejects_a_second_opener": {"NoAccessLock": "raises LocalStateLockedError"},
    "test_a_shared_store_rejects_an_exclusive_opener": {"UnlockedSharedAccess": "raises LocalStateLockedError"},
    "test_an_exclusive_store_rejects_another_process": {"ProcessLocalAccessLock": "raises LocalStateLockedError"},
    KILL_RULE: {"StoresOnClose": "keeps every batch"},
}
# These fail only when a timeout expires.
SHORT_TIMEOUTS = {
    "ReadsWait": 0.05,
    "DescriptorLeak": 0.05,
    "FailedOpenLeak": 0.05,
    "ThreadLeak": 0.05,
    "BlockingViewLimit": 0.5,
}

MODULE_HEADER = """
import functools, pytest
from feltdb_async.testing import BackendContract
from tests.testing import broken

# Collecting every test of the kit for each backend would take longer than running the selected ones.
EmptyContract = type("EmptyContract", (BackendContract,), {n: None for n in dir(BackendContract) if n[:5] == "test_"})
"""
CLASS_TEMPLATE = """
class Test{name}(EmptyContract):
    locals().update({{test: getattr(BackendContract, test) for test in {tests}}})
    read_timeout_seconds = {timeout}

    @pytest.fixture
    def make_backend(self, tmp_path):
        return {factory}
"""


def run_kit(directory, tests, factory="functools.partial(broken.{name}, tmp_path)", environment=None):
    """Run each (backend name, test). Return the outcome and message by backend name and parametrized test."""
    classes = [
        CLASS_TEMPLATE.format(
            name=name,
            tests=[test.partition("[")[0] for owner, test in tests if owner == name],
            factory=factory.format(name=name),
            timeout=SHORT_TIMEOUTS.get(name, 10),
        )
        for name in dict(tests)
    ]
    (directory / "test_plugin.py").write_text(MODULE_HEADER + "".join(classes))
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", "--basetemp=temp", "--tb=line"]
    subprocess.run(
        command + [f"test_plugin.py::Test{name}::{test}" for name, test in tests],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | (environment or {}),
        check=False,
    )
    results = {}
    for case in ElementTree.parse(directory / "report.xml").iter("testcase"):
        outcomes = [(child.tag, child.get("message")) for child in case]
        results.setdefault(
            (case.get("classname").rpartition(".Test")[2], case.get("name")), outcomes[0] if outcomes else PASSED
        )
    assert len(results) >= len(tests)
    return results


def check_failure(result, expected_text):
    outcome, message = result
    assert outcome == "failure"
    assert "Broken rule: " in message
    assert expected_text in message


def test_each_broken_backend_fails_by_its_rule(tmp_path):
    cases = [(name, test, text) for test, backends in BROKEN_BACKENDS.items() for name, text in backends.items()]
    results = run_kit(tmp_path, [(name, test) for name, test, _ in cases])

    # Only a rewritten assertion shows its values.
    assert "assert [b'" in results["SignedOrder", "test_keys_are_in_byte_order[asyncio]"][1]
    for name, test, expected_text in cases:
        check_failure(results[name, f"{test}[asyncio]"], expected_text)
        if issubclass(getattr(broken, name), AsyncBackend):
            check_failure(results[name, f"{test}[trio]"], expected_text)
        else:
            assert "runs only under the first one" in results[name, f"{test}[trio]"][1]


def test_correct_backends_pass_and_an_undeclared_event_loop_is_skipped(tmp_path):
    rules = sorted(name for name in set(dir(BackendContract)) - set(dir(DatabaseContract)) if name.startswith("test_"))
    database_test = min(name for name in dir(DatabaseContract) if name.startswith("test_"))
    tests = [("ValidBackend", rule) for rule in rules if rule != FLUSH_RULE]
    tests += [("HashedKeys", LONG_KEY_RULE), ("DeclaredViewLimit", OPEN_VIEW_RULE)]
    tests += [("SingleReaderThread", rule) for rule in ("test_deletes_commit_together_with_puts", OPEN_VIEW_RULE)]
    tests += [("AsyncioOnly", "test_keys_are_in_byte_order"), ("AsyncioOnly", database_test)]
    results = run_kit(tmp_path, tests)

    assert results.pop(("ValidBackend", "test_a_cancelled_read_leaves_the_backend_usable[asyncio]"))[0] == "skipped"
    for (name, test), result in results.items():
        if "asyncio" in test:
            assert result == PASSED, (name, test)
        elif name == "AsyncioOnly":
            assert result == ("skipped", "The backend's event_loops does not include trio.")
        else:
            assert result[0] in ("passed", "skipped"), (name, test)


def test_the_flush_rule_reads_system_calls(tmp_path):
    if error := get_strace_error():
        pytest.skip(error)
    expected_texts = {
        "NoFlush": "the first put returned without fsync",
        "FlushBeforeWrite": "temporary after writing the batch",
        "UnflushedRename": "did not flush the directory",
        "UnflushedDeletes": "only a delete returned without fsync",
    }
    test = f"{FLUSH_RULE}[asyncio]"
    results = run_kit(tmp_path, [(name, test) for name in [*expected_texts, "SynchronousWrites", "LocalServerClient"]])

    for name, expected_text in expected_texts.items():
        check_failure(results[name, test], expected_text)
    assert results["SynchronousWrites", test] == PASSED
    outcome, message = results["LocalServerClient", test]
    assert outcome == "skipped"
    assert "cannot be observed, because the backend writes through another process" in message


def test_the_flush_rule_is_skipped_without_strace(tmp_path):
    results = run_kit(tmp_path, [("NoFlush", f"{FLUSH_RULE}[asyncio]")], environment={"PATH": str(tmp_path)})
    assert [*results.values()] == [("skipped", "A flush cannot be observed, because strace is not installed.")]


def test_unpicklable_factory_fails_with_advice(tmp_path):
    results = run_kit(tmp_path, [("Lambda", f"{KILL_RULE}[asyncio]")], "lambda: broken.ValidBackend(tmp_path)")
    ((outcome, message),) = results.values()
    assert outcome == "error"
    assert "functools.partial" in message


def test_faults_and_the_clock_need_no_pytest():
    program = """
import sys
sys.modules["pytest"] = None
from feltdb_async.testing import ManualClock, with_faults
from feltdb_async.testing import BackendContract
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "line 5" in run.stderr
    assert 'Install "feltdb-async[testing]"' in run.stderr
