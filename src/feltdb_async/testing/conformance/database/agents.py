"""Tests of agent tasks: single ownership, handoff, and resumption from the previous owner's state."""

from contextlib import suppress

import anyio
import pytest

from feltdb_async import Database
from feltdb_async.testing.conformance.database.base import ContractBase
from feltdb_async.work import AgentState, LeaseLostError, Ownership, StaleHandoffError, UncertainIntentsError


class AgentsContract(ContractBase):
    async def test_delete_task_removes_only_that_task_and_its_history(self, db: Database) -> None:
        agents = AgentState(db)
        for task_id in ("t10", "t1"):
            ownership = await agents.acquire(await agents.create("Refund", id=task_id), owner="planner")
            assert ownership is not None
            await ownership.checkpoint(1, "Approved")
            await ownership.intend("pay")
        assert ownership is not None
        assert [await agents.delete_task("t1"), await agents.delete_task("t1")] == [True, False]
        assert await agents.get("t1") is None
        assert await agents.intent("t1", "pay") is None
        assert [checkpoint async for checkpoint in agents.checkpoints("t1")] == []
        with pytest.raises(LeaseLostError):
            await ownership.checkpoint(2, "Paid")
        await agents.acquire(await agents.create("Review", id="t1"), owner="planner")
        with pytest.raises(LeaseLostError):
            await ownership.checkpoint(1, "Paid")
        other = await agents.resume("t10")
        assert other.checkpoint is not None and len(other.uncertain) == 1

    async def test_task_completes_only_after_uncertain_intents_are_settled(self, db: Database) -> None:
        agents = AgentState(db)
        task = await agents.create("Refund")
        first = await agents.acquire(task, owner="first")
        assert first is not None
        await first.checkpoint(1, "Approved", {"cents": 5})
        await first.intend("pay")
        await first.release()

        second = await agents.acquire(task, owner="second")
        assert second is not None
        resumption = await agents.resume(task)
        assert resumption.checkpoint is not None
        assert (resumption.checkpoint.state, [intent.key for intent in resumption.uncertain]) == ({"cents": 5}, ["pay"])
        with pytest.raises(UncertainIntentsError):
            await second.complete()
        await second.settle("pay", "paid")
        await second.complete()
        resumption = await agents.resume(task)
        assert (resumption.task.status, resumption.uncertain) == ("completed", [])

    async def test_a_handoff_moves_a_task_to_exactly_one_claimant(self, db: Database) -> None:
        agents = AgentState(db)
        task = await agents.create("Refund")
        first = await agents.acquire(task, owner="first")
        assert first is not None
        handoff = await first.offer()
        winners: list[Ownership] = []

        async def claim(owner: str) -> None:
            with suppress(StaleHandoffError):
                winners.append(await agents.claim(handoff, owner=owner))

        async with anyio.create_task_group() as claims:
            for owner in "abcd":
                claims.start_soon(claim, owner)

        assert [winner.lease.owner for winner in winners] == [(await agents.resume(task)).task.owner]
        with pytest.raises(LeaseLostError):
            await first.checkpoint(1, "Too late")
