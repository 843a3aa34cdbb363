"""Tests of leases."""

import anyio
import pytest

from feltdb_async import Database
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes, read_stored
from feltdb_async.work import LeaseLostError, Leases


class LeasesContract(ContractBase):
    async def test_exactly_one_concurrent_acquire_succeeds_and_lease_persists_across_reopen(
        self, db: Database, reopen: Reopen
    ) -> None:
        results = await gather_outcomes(Leases(db).acquire("leader", owner=f"o{n}", ttl=600) for n in range(8))
        [winner] = [lease for lease in results if lease is not None]
        leases = Leases(await reopen())
        assert await leases.owner("leader") == winner.owner
        assert await leases.acquire("leader", owner=winner.owner, ttl=600) is None

    async def test_released_lease_cannot_renew_release_or_guard_a_write(self, db: Database) -> None:
        leases = Leases(db)
        former = await leases.acquire("leader", owner="same", ttl=600)
        assert former is not None
        token, first_expiry = former.token, former.expires_at
        await leases.renew(former, 1200)
        assert (former.token, former.expires_at > first_expiry) == (token, True)
        assert await leases.release(former)
        current = await leases.acquire("leader", owner="same", ttl=600)
        assert current is not None
        assert current.token > token
        with pytest.raises(LeaseLostError):
            await former.renew()
        assert not await former.release()
        with pytest.raises(LeaseLostError) as caught:
            async with db.transaction() as tx:
                tx.put("notes", "n", {"by": "former"})
                tx.require_lease(former)
        assert caught.value.failure.predicate == "lease"
        async with db.transaction() as tx:
            tx.insert("notes", "n", {"by": "present"})
            tx.require_lease(current)
        assert await read_stored(db, "notes", "n") == (1, {"by": "present"})

    async def test_lease_holders_are_mutually_exclusive_with_increasing_tokens(self, db: Database) -> None:
        tokens: list[int] = []

        async def hold_lease() -> None:
            async with Leases(db).hold("leader", ttl=600) as lease:
                tokens.append(lease.token)
                await db.collection("notes").put("n", {})
                assert tokens[-1] == lease.token

        with anyio.fail_after(30):
            assert await gather_outcomes(hold_lease() for _ in range(4)) == [None] * 4
        assert tokens == sorted(set(tokens))
        assert await Leases(db).owner("leader") is None
