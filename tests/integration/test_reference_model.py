"""Random histories produce the same results from a store as from a reference model of dicts."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from feltdb_async import (
    ConditionalConflictError,
    IdempotencyConflictError,
    Increment,
    NotFoundError,
    Unset,
)
from tests.support.stores import ALL_KINDS, make_store_spec

NAMES, IDS = ["a", "b"], ["x", "y", "z"]
CALLS = ["insert", "put", "put", "upsert", "upsert", "update", "delete", "require"]
keys = st.tuples(st.sampled_from(NAMES), st.sampled_from(IDS))
fields = st.dictionaries(st.sampled_from("pq"), st.integers(0, 3), max_size=2)
# A step's guard is an offset from the record's version, so that it often holds.
steps = st.tuples(st.sampled_from(CALLS), keys, fields, st.sampled_from([None, None, None, 0, 0, 1]))


def to_changes(fields):
    """In a merge, 0 stands for Unset, 1 for Increment(1), and any other number for itself."""
    return {name: {0: Unset(), 1: Increment(1)}.get(n, n) for name, n in fields.items()}


def merge_fields(value, fields):
    value = value | {name: value.get(name, 0) + 1 if n == 1 else n for name, n in fields.items()}
    return {name: n for name, n in value.items() if fields.get(name) != 0}


class Model:
    def __init__(self, revision):
        self.rows = {}  # (collection, id) -> (version, value)
        self.high_water_marks = dict.fromkeys(NAMES, 0)
        self.revision = revision

    def resolve(self, call, key, fields, offset):
        """The step with its guard as a version, and without whatever its call does not take."""
        guarded = offset is not None and call not in ("insert", "upsert")
        version = self.rows.get(key, (1,))[0] + offset if guarded else None
        return call, key, {} if call in ("delete", "require") else fields, version

    def get_expected_error(self, call, key, fields, version):
        row = self.rows.get(key)
        if version is not None:
            return None if row and row[0] == version else ConditionalConflictError
        if call in ("insert", "require") and row:
            return ConditionalConflictError
        return NotFoundError if call in ("update", "delete") and not row else None

    def apply(self, steps, reported):
        """Apply the steps, and check the versions that the store reported for them."""
        writes = {key: (call, fields) for call, key, fields, _ in steps if call != "require"}
        assert reported.keys() == writes.keys()
        self.revision += bool(writes)
        previous_marks = dict(self.high_water_marks)
        for key in [key for key, (call, _) in writes.items() if call == "delete"]:
            del writes[key]
            assert reported[key] is None
            self.high_water_marks[key[0]] = max(self.high_water_marks[key[0]], self.rows.pop(key)[0])
        for key, (call, fields) in writes.items():
            version, value = self.rows.get(key, (None, {}))
            if version is None:
                # A delete in the same commit may or may not have raised the high-water mark yet.
                assert previous_marks[key[0]] < reported[key] <= self.high_water_marks[key[0]] + 1
            else:
                assert reported[key] == version + 1
            self.rows[key] = reported[key], fields if call in ("insert", "put") else merge_fields(value, fields)


def build_arguments(call, fields, version):
    if call == "require":
        return {"absent": True} if version is None else {"version": version}
    given = {} if version is None else {"expected_version": version}
    if call in ("update", "upsert"):
        return given | {"changes": to_changes(fields)}
    return given if call == "delete" else given | {"value": fields}


async def commit(db, steps, transaction_id):
    tx = db.transaction(transaction_id=transaction_id)
    for call, key, fields, version in steps:
        getattr(tx, call)(*key, **build_arguments(call, fields, version))
    return await tx.commit()


async def read_rows(source):
    found = [(name, record) for name in NAMES for record in await source.collection(name).get_many(IDS)]
    return {(name, record.id): (record.version, record.value) for name, record in found if record}


class History(RuleBasedStateMachine):
    def __init__(self, kind, portal):
        super().__init__()
        self.portal, self.run = portal, portal.call
        self.directory = tempfile.TemporaryDirectory()
        self.store = make_store_spec(kind, Path(self.directory.name))
        self.handle = ExitStack()
        self.reopen()
        self.model = Model(self.run(self.db.revision))
        self.idempotency_records = {}  # transaction id -> (steps, result)

    def teardown(self):
        with self.directory:
            self.handle.close()

    def enter(self, manager):
        return self.handle.enter_context(self.portal.wrap_async_context_manager(manager))

    @rule()
    def reopen(self):
        self.handle.close()
        self.snapshots = []
        self.db = self.enter(self.store.open())

    @precondition(lambda self: len(self.snapshots) < 3)
    @rule()
    def take_snapshot(self):
        snapshot = self.enter(self.db.snapshot())
        assert snapshot.revision == self.model.revision
        self.snapshots.append((snapshot, dict(self.model.rows)))

    @rule(step=steps.filter(lambda step: step[0] != "require"))
    def write_one(self, step):
        call, key, fields, version = step = self.model.resolve(*step)

        async def write():
            return await getattr(self.db.collection(key[0]), call)(key[1], **build_arguments(call, fields, version))

        missing = call in ("update", "delete") and key not in self.model.rows
        if expected_error := NotFoundError if missing else self.model.get_expected_error(*step):
            with pytest.raises(expected_error):
                self.run(write)
        elif call == "delete":
            assert self.run(write) is True
            self.model.apply([step], {key: None})
        else:
            record = self.run(write)
            self.model.apply([step], {key: record.version})
            assert record.value == self.model.rows[key][1]

    @rule(
        steps=st.lists(steps, min_size=1, max_size=3, unique_by=lambda step: step[1]),
        transaction_id=st.none() | st.sampled_from("ijklm"),
    )
    def transact(self, steps, transaction_id):
        steps = [self.model.resolve(*step) for step in steps]
        if all(call == "require" for call, *_ in steps):
            transaction_id = None
        if transaction_id in self.idempotency_records:
            original = self.idempotency_records[transaction_id][0]
            # Moving a condition among the operations need not make another request.
            if any(step not in original for step in steps):
                with pytest.raises(IdempotencyConflictError):
                    self.run(commit, self.db, steps, transaction_id)
        elif expected_errors := tuple(filter(None, (self.model.get_expected_error(*step) for step in steps))):
            with pytest.raises(expected_errors):
                self.run(commit, self.db, steps, transaction_id)
        else:
            result = self.run(commit, self.db, steps, transaction_id)
            assert (result.duplicate, result.state_before) == (False, self.model.revision)
            self.model.apply(steps, result.versions)
            assert result.state_after == self.model.revision
            if transaction_id:
                self.idempotency_records[transaction_id] = steps, result

    @precondition(lambda self: self.idempotency_records)
    @rule()
    def repeat_every_id(self):
        for transaction_id, (steps, result) in self.idempotency_records.items():
            duplicate = replace(result, duplicate=True, binding="verified")
            assert self.run(commit, self.db, steps, transaction_id) == duplicate

    @invariant()
    def store_and_snapshots_match_the_model(self):
        for source, rows in [(self.db, self.model.rows), *self.snapshots]:
            assert self.run(read_rows, source) == rows
        assert self.run(self.db.revision) == self.model.revision
        assert self.run(self.db.collections) == sorted({name for name, _ in self.model.rows})


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_store_matches_reference_model(kind, loop):
    seeded = settings(
        max_examples=15,
        stateful_step_count=40,
        derandomize=True,
        phases=[Phase.generate],  # Shrinking a history on real files would outlast the timeout.
        report_multiple_bugs=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with start_blocking_portal(loop) as portal:
        run_state_machine_as_test(lambda: History(kind, portal), settings=seeded)
