from collections import Counter
from contextlib import closing

import pytest

from feltdb_async import errors
from feltdb_async.backends.file import journal_format
from tests.backends.file.support import read_contents, write_batch
from tests.simulation import runner
from tests.simulation.backend_workloads import assert_last_commit_has_flush_evidence
from tests.simulation.trial import Trial


def count_events(workload, seed_count):
    return sum((runner.run_workload(workload, seed).event_counts for seed in range(seed_count)), Counter())


def run_until_seen(workload, events):
    for seed in range(50):
        events = events - set(runner.run_workload(workload, seed).event_counts)
        if not events:
            return
    pytest.fail(f"The workload never produced {events}")


def test_power_cut_at_any_operation_preserves_every_acknowledged_commit_and_no_partial_one():
    assert count_events("power_cuts", 5)["crash states"] > 1000


def test_commit_lost_in_a_power_cut_never_reappears():
    assert count_events("torn_retries", 10)["crash states"] > 1000


@pytest.mark.parametrize("workload", ["kills", "shared_kills"])
def test_kill_followed_by_a_power_cut_loses_no_commit(workload):
    event_counts = count_events(workload, 6)
    assert event_counts["crash states"] > 1000
    assert event_counts["kills"] > 10


@pytest.mark.parametrize("workload", ["faults", "shared_faults"])
def test_storage_error_outcome_holds_through_reopens_and_power_cuts(workload):
    codes = {"STORAGE_FULL", "STORAGE_WRITE_FAILED", "STORAGE_SYNC_FAILED", "DURABILITY_FAILURE", "RECOVERY_REQUIRED"}
    calls = {"create", "write", "flush", "flush_directory", "truncate", "rename", "remove", "read"}
    run_until_seen(workload, codes | {f"failed {call}" for call in calls})


@pytest.mark.parametrize("workload", ["power_cuts", "shared_kills", "faults"])
def test_frame_written_in_chunks_survives_crashes(workload, monkeypatch):
    monkeypatch.setattr(journal_format, "_KEYS_PER_CHUNK", 1)
    assert count_events(workload, 3)["crash states"] > 300


def test_database_verifies_after_any_crash_and_a_retry_applies_exactly_once():
    assert count_events("database", 2)["crash states"] > 150


def test_retry_after_any_storage_error_applies_exactly_once():
    run_until_seen("database_faults", {"STORAGE_SYNC_FAILED", "DURABILITY_FAILURE"})


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("failures", "error"), [(1, errors.StorageError), (2, errors.DurabilityFailureError)])
def test_failed_flush_preserves_the_marker_of_the_previous_commit(seed, failures, error):
    trial = Trial(seed)
    machine = trial.create_machine()
    with closing(trial.start_process(machine)) as writer, closing(trial.start_process(machine)) as reader:
        writer.open("shared")
        reader.open("shared")
        write_batch(writer, {b"acknowledged": bytes(400)})
        machine.scheduled_faults = ["flush"] * failures
        with pytest.raises(error):
            write_batch(writer, {b"rejected": b""})
        assert list(read_contents(reader)) == [b"acknowledged"]
    assert_last_commit_has_flush_evidence(trial, machine)


@pytest.mark.parametrize("workload", ["shared_faults", "database_faults"])
def test_seed_reproduces_the_same_journal_bytes(workload):
    first, second = runner.run_workload(workload, 0), runner.run_workload(workload, 0)
    assert (first.fingerprint, first.event_counts) == (second.fingerprint, second.event_counts)
