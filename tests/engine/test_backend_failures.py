"""Whatever a backend raises, each caller gets a typed error that correctly reports whether its write was stored."""

import itertools

import anyio
import pytest

from feltdb_async import (
    DatabaseClosedError,
    DurabilityFailureError,
    FeltDBError,
    Increment,
    JournalCorruptionError,
    RecoveryRequiredError,
    ServiceUnavailableError,
    StorageFullError,
    StorageSyncFailedError,
    StorageWriteFailedError,
    open_db,
)
from feltdb_async.testing.conformance.database.base import gather_outcomes, read_stored
from tests.support.backends import run_in_one_group

pytestmark = pytest.mark.anyio


def increment_counter(db, transaction_id, amount=1):
    tx = db.transaction(transaction_id=transaction_id)
    tx.upsert("counts", "1", {"n": Increment(amount)})
    return tx.commit()


@pytest.mark.parametrize("stage", ["open", "turn", "flush"])
async def test_failed_open_reports_its_cause_and_closes_the_backend(backend, faulty_backend, stage):
    cause = faulty_backend.faults[stage] = OSError("unplugged")
    with pytest.raises((ServiceUnavailableError, StorageWriteFailedError, DurabilityFailureError)) as caught:
        await open_db(backend)
    assert caught.value.__cause__ is cause
    assert stage != "open" or caught.type is ServiceUnavailableError
    assert not faulty_backend.is_open
    async with open_db(backend) as db:
        assert not (await increment_counter(db, "first")).duplicate


async def test_typed_backend_error_is_raised_unchanged(backend, faulty_backend):
    faulty_backend.faults["open"] = JournalCorruptionError("corruption at byte 7")
    with pytest.raises(JournalCorruptionError, match="byte 7"):
        await open_db(backend)


async def test_failed_read_raises_service_unavailable_and_the_next_read_succeeds(db, faulty_backend):
    items = db.collection("items")
    for read in (
        lambda: items.get("1"),
        lambda: items.get_many(["1", "2"]),
        lambda: db.snapshot().__aenter__(),
        db.collections,
    ):
        cause = faulty_backend.faults["read"] = OSError("unplugged")
        with pytest.raises(ServiceUnavailableError) as caught:
            await read()
        assert caught.value.__cause__ is cause
    assert await items.get("1") is None


async def test_failure_before_execution_commits_nothing_and_the_next_write_succeeds(db, faulty_backend):
    cause = OSError("unplugged")
    errors = await run_in_one_group(db, faulty_backend, [increment_counter(db, id) for id in "abc"], turn=cause)
    assert [(type(e), e.committed, e.__cause__) for e in errors] == [(StorageWriteFailedError, False, cause)] * 3
    assert len(set(map(id, errors))) == 3
    assert not (await increment_counter(db, "a")).duplicate
    assert await read_stored(db, "counts", "1") == (1, {"n": 1})


@pytest.mark.parametrize("error_type", [StorageFullError, StorageWriteFailedError, StorageSyncFailedError])
async def test_rejected_batch_consumes_no_transaction_id_version_or_revision(db, faulty_backend, error_type):
    revision = await db.revision() + 1
    errors = await run_in_one_group(
        db, faulty_backend, [increment_counter(db, id) for id in "abc"], flush=error_type("no")
    )
    assert [(type(error), error.committed) for error in errors] == [(error_type, False)] * 3
    assert (await db.revision(), await db.collections()) == (revision, ["held"])
    result = await increment_counter(db, "a", amount=5)
    assert (result.duplicate, result.state_before, result.versions) == (False, revision, {("counts", "1"): 1})


@pytest.mark.parametrize(
    ("fault", "expected_error"), [(StorageFullError, StorageFullError), (OSError, DurabilityFailureError)]
)
async def test_results_that_depend_on_a_failed_flush_are_replaced_by_its_error(
    db, faulty_backend, fault, expected_error
):
    items = db.collection("items")
    await items.put("old", {})
    original = await increment_counter(db, "durable")
    dependent_calls = [
        *(items.insert("new", {}), items.insert("new", {}), items.put_if_absent("new", {})),
        *(items.delete("old"), items.update("old", {})),
        *(increment_counter(db, "fresh"), increment_counter(db, "fresh"), increment_counter(db, "fresh", amount=2)),
    ]
    *errors, duplicate = await run_in_one_group(
        db, faulty_backend, [*dependent_calls, increment_counter(db, "durable")], flush=fault("no")
    )
    assert [type(error) for error in errors] == [expected_error] * len(dependent_calls)
    assert (duplicate.duplicate, duplicate.state_after) == (True, original.state_after)


async def test_writes_after_an_unknown_outcome_are_rejected_until_reopen(db, backend, faulty_backend):
    await increment_counter(db, "before")
    cause = faulty_backend.faults["flush"] = OSError("unplugged")
    with pytest.raises(DurabilityFailureError) as caught:
        await increment_counter(db, "unknown")
    assert (caught.value.committed, caught.value.__cause__) == ("unknown", cause)
    faulty_backend.batches.clear()
    for transaction_id in ("unknown", "other"):
        with pytest.raises(RecoveryRequiredError) as caught:
            await increment_counter(db, transaction_id)
        assert (caught.value.code, caught.value.committed) == ("RECOVERY_REQUIRED", False)
    assert faulty_backend.batches == []
    assert await read_stored(db, "counts", "1") == (1, {"n": 1})
    await db.close()
    async with open_db(backend) as db:
        await increment_counter(db, "unknown")
        assert await read_stored(db, "counts", "1") == (2, {"n": 2})


async def test_writes_queued_behind_an_unknown_outcome_are_not_attempted(db, faulty_backend):
    faulty_backend.faults["flush"] = OSError("unplugged")
    errors = await run_in_one_group(db, faulty_backend, [increment_counter(db, id) for id in "ab"])
    assert [type(error) for error in errors] == [RecoveryRequiredError] * 2
    assert await db.collections() == []


async def test_failed_close_is_reported_and_the_handle_is_closed(backend, faulty_backend):
    db, cause = await open_db(backend), OSError("unplugged")
    result, error = await run_in_one_group(
        db, faulty_backend, [increment_counter(db, "queued"), db.close()], close=cause
    )
    assert result.versions == {("counts", "1"): 1}
    assert (type(error), error.__cause__) == (StorageWriteFailedError, cause)
    await db.close()
    with pytest.raises(DatabaseClosedError):
        await increment_counter(db, "late")


async def test_failure_inside_the_actor_reaches_every_caller_and_close_returns(backend):
    readings = itertools.repeat(1e9)
    async with open_db(backend, clock=lambda: next(readings)) as db:
        readings = map(float, itertools.repeat("broken"))
        with anyio.fail_after(20):
            errors = await gather_outcomes(increment_counter(db, id) for id in "abc")
    assert all(isinstance(error, FeltDBError) and error.__cause__ for error in errors)
    async with open_db(backend) as db:
        assert await db.collections() == []
