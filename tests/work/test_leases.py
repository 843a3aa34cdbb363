from datetime import timedelta

import anyio
import pytest

from feltdb_async import ConditionalConflictError, InvalidRequestError, open_db
from feltdb_async.work import LeaseLostError, Leases
from tests.support.waiting import cancel_after, wait_until

pytestmark = pytest.mark.anyio


async def test_expired_lease_rejects_writes_without_a_new_holder(db, clock):
    lease = await Leases(db).acquire("l", ttl=10)
    tx = db.transaction()
    tx.require_lease(lease)
    tx.put("c", "k", {})
    clock.advance(10)
    with pytest.raises(ConditionalConflictError) as raised:
        await tx.commit()
    assert raised.value.failure.predicate == "lease"
    assert await db.collection("c").get("k") is None
    with pytest.raises(LeaseLostError) as lost:
        await lease.renew()
    assert lost.value.code == "LEASE_LOST"
    assert not await lease.release()


async def test_tokens_increase_across_expiry_release_and_restart(durable_store, clock):
    tokens = []
    for round_index in range(4):
        async with durable_store.open(clock=clock) as db:
            lease = await Leases(db).acquire("l", ttl=10)
            tokens.append(lease.token)
            if round_index % 2:
                await lease.release()
            clock.advance(10)
            await db.compact()
    assert tokens == sorted(set(tokens))


async def test_renew_counts_ttl_from_now(db, clock):
    lease = await Leases(db).acquire("l", owner="ada", ttl=timedelta(seconds=10))
    clock.advance(9)
    await lease.renew()
    assert lease.expires_at == await db.now() + timedelta(seconds=10)
    clock.advance(9)
    assert await Leases(db).owner("l") == "ada"


async def test_renew_does_not_conflict_with_transact(db):
    lease = await Leases(db).acquire("l", ttl=10)

    async def write(tx):
        tx.require_lease(lease)
        tx.put("c", "k", {})
        await lease.renew()

    await db.transact(write, attempts=1)
    assert await db.collection("c").get("k")


async def test_hold_renews_and_survives_failed_renewal(db, clock, faults):
    async with Leases(db).hold("l", ttl=3) as lease:  # A stall of a third of this would lose it.
        first_expiry = lease.expires_at
        faults.fail_next_write()
        clock.advance(0.5)

        async def is_renewed():
            return lease.expires_at > first_expiry

        await wait_until(is_renewed)
    assert faults.pending == 0


async def test_hold_cancels_block_on_loss_without_releasing_next_holder(db, clock):
    leases = Leases(db)
    with anyio.fail_after(30), pytest.raises(LeaseLostError, match="'l'"):
        async with leases.hold("l", ttl=0.15):
            with anyio.CancelScope(shield=True):
                clock.advance(1)
                await leases.acquire("l", owner="next", ttl=10)
            await anyio.sleep_forever()
    assert await leases.owner("l") == "next"


async def test_hold_cancels_block_when_every_renewal_fails(db, faults):
    with anyio.fail_after(30), pytest.raises(LeaseLostError):
        async with Leases(db).hold("l", ttl=0.1):
            for _ in range(20):
                faults.fail_next_write()
            await anyio.sleep_forever()


@pytest.mark.parametrize("error", [KeyError("k"), ExceptionGroup("own", [KeyError("a"), OSError("b")])])
async def test_hold_propagates_error_unwrapped_and_releases(db, error):
    with pytest.raises(type(error)) as raised:
        async with Leases(db).hold("l", ttl=10):
            raise error
    assert raised.value is error
    assert await Leases(db).owner("l") is None


async def test_error_during_cancelled_hold_propagates(db):
    with pytest.raises(KeyError), anyio.CancelScope() as scope:
        async with Leases(db).hold("l", ttl=10):
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            raise KeyError
    assert await Leases(db).owner("l") is None


async def test_hold_acquires_lease_after_it_expires():
    async with open_db("memory://") as db:
        abandoned = await Leases(db).acquire("l", ttl=0.05)
        with anyio.fail_after(30):
            async with Leases(db).hold("l", ttl=10) as lease:
                assert lease.token > abandoned.token


async def test_cancelled_acquire_leaves_lease_free(durable_store):
    async with durable_store.open() as db:
        leases = Leases(db)
        for steps in range(12):
            if lease := await cancel_after(steps, lambda: leases.acquire("l", ttl=600)):
                await lease.release()
            await db.collection("c").put("after", {})
            assert await leases.owner("l") is None


@pytest.mark.parametrize("bad", [{"ttl": 0}, {"ttl": None}, {"ttl": "1"}, {"name": ""}, {"name": 1}, {"owner": 1}])
async def test_invalid_input_is_rejected(db, bad):
    with pytest.raises(InvalidRequestError):
        await Leases(db).acquire(**{"name": "l", "ttl": 1} | bad)
