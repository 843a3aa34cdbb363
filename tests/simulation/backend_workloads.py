"""Random operations on the File backend alone, checked against a model of its guarantees."""

from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from feltdb_async import errors
from feltdb_async.backends.file import journal_format
from tests.backends.file.support import read_contents
from tests.simulation.disk import ProcessKilled
from tests.simulation.trial import find_journal

_STEP_COUNT = 24
_SERIAL_KEY = b"#"


@dataclass
class Expectations:
    state: dict = field(default_factory=dict)
    """The last state that was acknowledged or read."""
    possible_states: tuple = ()
    """The states that commits with an unknown outcome would produce. Any of them may appear until the next commit."""
    attempt_count: int = 0
    last_batch: dict = field(default_factory=dict)

    def copy(self):
        return replace(self)

    def observe(self, actual_state):
        if actual_state != self.state:
            serials = [state.get(_SERIAL_KEY) for state in (self.state, *self.possible_states)]
            assert actual_state in self.possible_states, (
                f"found commit {actual_state.get(_SERIAL_KEY)}, expected a complete commit among {serials}"
            )
            self.state, self.possible_states = actual_state, ()

    def commit(self, store, batch):
        """Every attempt has its own serial number, so a rejected one cannot be mistaken for a later one."""
        self.attempt_count += 1
        self.last_batch, attempted = batch, []

        def build_batch(view):
            self.observe(dict(view.scan(b"", b"\xff", 10**9, False)))
            numbered = {_SERIAL_KEY: b"%04d" % self.attempt_count} | batch
            attempted.append({key: value for key, value in (self.state | numbered).items() if value is not None})
            self.possible_states += (*attempted,)
            return numbered

        try:
            store.turn(build_batch)
        except errors.FeltDBError as error:
            if error.committed is False:
                self.possible_states = tuple(state for state in self.possible_states if state not in attempted)
            raise
        self.state, self.possible_states = attempted[0], ()


def _generate_batch(rng):
    sizes = rng.choices([None, 0, 20, 300, 700, 3000, 70_000], [10, 5, 25, 25, 25, 5, 0.2], k=rng.randint(1, 3))
    return {b"%d" % rng.randrange(8): None if size is None else rng.randbytes(size) for size in sizes}


def _recover(trial, machine, expectations, *, rebooted, second_crash_count=2):
    """Check that the store opens, matches `expectations` and accepts a write. Then crash that recovery too."""
    crashes = trial.record_crashes(machine, expectations) if second_crash_count else []
    with closing(trial.start_process(machine)) as store:
        store.open(trial.rng.choice(store.access_modes))
        expectations.observe(read_contents(store))
        if rebooted:
            expectations.possible_states = ()
        trial.count_recovery(machine)
        store.check()
        # A retry, whose sectors are the likeliest to combine with those of a torn frame.
        expectations.commit(store, expectations.last_batch)
    machine.before_change()
    for crashed, crash_expectations in trial.rng.choices(crashes, k=second_crash_count):
        _recover(trial, trial.cut_power(crashed), crash_expectations.copy(), rebooted=True, second_crash_count=0)


def _check_crash_states(trial, crashes):
    for crashed, crash_expectations in crashes:
        _recover(trial, trial.cut_power(crashed), crash_expectations.copy(), rebooted=True)
        if trial.rng.random() < 0.3:
            # Only the process is killed here, and the power is cut while the next process runs.
            _recover(trial, crashed, crash_expectations, rebooted=False)


class _Program:
    """Opens the store, operates on it, and restarts after a kill."""

    def __init__(self, trial, machine, expectations, access):
        self._trial, self._machine, self._promises, self._access = trial, machine, expectations, access
        self._store = None
        self._has_unknown_outcome = False

    def run_step(self):
        faults = self._machine.faults.total()
        try:
            self._perform_action()
        except ProcessKilled:
            self._trial.event_counts["kills"] += 1
            self.stop()
        except errors.RecoveryRequiredError as error:
            assert self._machine.faults
            self._trial.event_counts[error.code] += 1
            self.stop()
        except (errors.StorageError, errors.ServiceUnavailableError, errors.DurabilityFailureError) as error:
            # A temporary journal that could not be removed fails the next compaction too.
            assert self._machine.faults.total() > faults or isinstance(error.__cause__, FileExistsError)
            self._trial.event_counts[error.code] += 1
            self._has_unknown_outcome |= isinstance(error, errors.DurabilityFailureError)

    def stop(self):
        store, self._store, self._has_unknown_outcome = self._store, None, False
        if store is not None:
            with suppress(ProcessKilled):
                store.close()

    def _perform_action(self):
        rng, store = self._trial.rng, self._store
        action = rng.choices(["commit", "compact", "read", "close"], [9, 5, 2, 2])[0]
        if store is None:
            store = self._trial.start_process(self._machine)
            store.open(self._access)
            self._store = store
            self._promises.observe(read_contents(store))
        elif action == "commit":
            self._promises.commit(store, _generate_batch(rng))
            assert not self._has_unknown_outcome, "a write was accepted after DURABILITY_FAILURE"
        elif action == "compact":
            while store.compact_step():
                if rng.random() < 0.3:
                    break
        elif action == "close":
            self.stop()
        elif self._access == "exclusive" or not self._machine.faults:
            # If a marker and the high-water mark both fail, other processes lag until the next write.
            self._promises.observe(read_contents(store))


def _run_workload_steps(trial, accesses, *, fault_rate=0, kill_rate=0):
    machine, expectations = trial.create_machine(), Expectations()
    machine.fault_rate, machine.kill_rate = fault_rate, kill_rate
    crashes = trial.record_crashes(machine, expectations)
    programs = [_Program(trial, machine, expectations, access) for access in accesses]
    try:
        for _ in range(_STEP_COUNT):
            trial.rng.choice(programs).run_step()
    finally:
        for program in programs:
            program.stop()
    machine.before_change()
    trial.event_counts.update({f"failed {call}": count for call, count in machine.faults.items()})
    _check_crash_states(trial, crashes)
    return machine, expectations


def simulate_power_cuts(trial):
    machine, expectations = _run_workload_steps(trial, ["exclusive"])
    with closing(trial.start_process(machine)) as store:
        store.open("exclusive")
        expectations.commit(store, {})
    assert_last_commit_has_flush_evidence(trial, machine)


def assert_last_commit_has_flush_evidence(trial, machine):
    """After a close and a power cut, a corrupt last commit must not be mistaken for a torn tail."""
    last_byte = len(find_journal(machine).cached) - journal_format.MARKER_BYTES - 1
    rebooted = trial.cut_power(machine)
    find_journal(rebooted).cached[last_byte] ^= 1
    with closing(trial.start_process(rebooted)) as store, suppress(errors.JournalCorruptionError):
        store.open("exclusive")
        raise AssertionError("a corrupt last commit was silently dropped")


def simulate_torn_retries(trial):
    """A commit of two sectors is torn, and then its retry is. The halves must not combine into the lost commit."""
    machine, expectations = trial.create_machine(), Expectations()
    with closing(trial.start_process(machine)) as store:
        store.open("exclusive")
        crashes = trial.record_crashes(machine, expectations)
        expectations.commit(store, {b"key": trial.rng.randbytes(600)})
    unflushed = [
        (crashed, crash_expectations) for crashed, crash_expectations in crashes if crash_expectations.possible_states
    ]
    for crashed, crash_expectations in trial.rng.choices(
        [crash for crash in unflushed if find_journal(crash[0]).pending], k=8
    ):
        _recover(trial, trial.cut_power(crashed), crash_expectations.copy(), rebooted=True, second_crash_count=20)


def simulate_kills(trial):
    _run_workload_steps(trial, ["exclusive"], kill_rate=0.06)


def simulate_faults(trial):
    _run_workload_steps(trial, ["exclusive"], fault_rate=0.07, kill_rate=0.01)


def simulate_shared_kills(trial):
    _run_workload_steps(trial, ["shared", "shared"], kill_rate=0.06)


def simulate_shared_faults(trial):
    _run_workload_steps(trial, ["shared", "shared"], fault_rate=0.07, kill_rate=0.02)
