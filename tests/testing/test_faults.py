from datetime import UTC, datetime, timedelta

import pytest

from feltdb_async import errors, open_db
from feltdb_async.testing import ManualClock, with_faults
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["memory", "file", "sqlite", "async"])
def faults(request, tmp_path):
    targets = {"memory": "memory://", "file": tmp_path / "store", "sqlite": f"sqlite:///{tmp_path}/store.db"}
    return with_faults(targets.get(request.param) or AsyncBackendAdapter(FaultInjectingBackend()))


async def test_write_faults_apply_in_order_store_nothing_and_leave_the_handle_usable(faults):
    faults.fail_next_write(errors.StorageFullError)
    faults.fail_next_write()
    async with open_db(faults) as db:
        notes = db.collection("notes")
        for error in errors.StorageFullError, errors.StorageWriteFailedError:
            with pytest.raises(error):
                await notes.put("a", {})
            assert await notes.get("a") is None
        assert (await notes.put("a", {})).version == 1


@pytest.mark.parametrize("stored", [True, False])
async def test_retry_after_a_lost_acknowledgement_applies_once(faults, stored):
    async with open_db(faults) as db:
        notes = db.collection("notes")
        faults.lose_next_answer(stored=stored)
        with pytest.raises(errors.CommitOutcomeUnknownError) as caught:
            await notes.put("a", {}, transaction_id="t")
        assert caught.value.transaction_id == "t"
        assert (await notes.get("a") is not None) == stored
        await notes.put("a", {}, transaction_id="t")
        assert (await notes.get("a")).version == 1


@pytest.mark.parametrize("stored", [True, False])
async def test_an_interrupted_write_stops_writing_until_a_reopen(faults, stored):
    async with open_db(faults) as db:
        faults.interrupt_next_write(stored=stored)
        for error in errors.DurabilityFailureError, errors.RecoveryRequiredError:
            with pytest.raises(error):
                await db.collection("notes").put("a", {})
    async with open_db(faults) as db:
        assert (await db.collection("notes").put("a", {})).version == 1 + stored


async def test_reads_fail_within_the_block_only(faults):
    async with open_db(faults) as db:
        notes = db.collection("notes")
        await notes.put("a", {})
        async with db.snapshot() as snapshot:
            with faults.failing_reads():
                for read in lambda: notes.get("a"), notes.count, snapshot.collection("notes").count:
                    with pytest.raises(errors.ServiceUnavailableError):
                        await read()
                await notes.put("b", {})
        assert await notes.count() == 2


async def test_maintenance_does_not_consume_a_fault(faults):
    clock = ManualClock()
    async with open_db(faults, clock=clock) as db:
        notes = db.collection("notes")
        await notes.put("a", {}, ttl=60, transaction_id="t")
        before = await db.revision()
        faults.fail_next_write()
        clock.advance(timedelta(days=400))
        await db.compact()
        assert await db.revision() == before + 1
        assert faults.pending == 1
        with pytest.raises(errors.StorageWriteFailedError):
            await notes.put("b", {})
        assert faults.pending == 0


async def test_a_record_expires_when_the_clock_is_moved(faults):
    clock = ManualClock(datetime(2030, 1, 1, tzinfo=UTC))
    async with open_db(faults, clock=clock) as db:
        notes = db.collection("notes")
        await notes.put("a", {}, ttl=60)
        clock.advance(59)
        assert await notes.get("a") is not None
        clock.set(datetime(2030, 1, 1, 0, 1, tzinfo=UTC))
        assert await notes.get("a") is None


@pytest.mark.parametrize("timestamp", [9, float("nan"), datetime(2030, 1, 1), "noon"])
def test_clock_rejects_earlier_and_invalid_times(timestamp):
    with pytest.raises(errors.InvalidRequestError):
        ManualClock(10).set(timestamp)


def test_fail_next_write_rejects_a_class_that_is_not_a_storage_error():
    with pytest.raises(errors.InvalidRequestError, match="StorageError"):
        with_faults("memory://").fail_next_write(OSError)


async def test_index_builds_and_rejected_writes_do_not_consume_a_fault(faults):
    async with open_db(faults) as db:
        notes = db.collection("notes")
        await notes.put("a", {"rank": 1})
        faults.fail_next_write()
        await notes.create_index("rank")
        with pytest.raises(errors.ConditionalConflictError):
            await notes.put("a", {}, expected_version=7, transaction_id="t")
        assert faults.pending == 1


async def test_wrapped_backend_keeps_its_deployment_mode():
    backend = AsyncBackendAdapter(FaultInjectingBackend())
    backend.networked = True
    async with open_db(with_faults(backend)) as db:
        assert db.deployment.mode == "remote"
