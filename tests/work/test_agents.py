import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import feltdb_async
from feltdb_async import (
    ConditionalConflictError,
    IdempotencyConflictError,
    Increment,
    InvalidRequestError,
    Memory,
    NotFoundError,
    open_db,
    work,
)
from feltdb_async.testing import ManualClock
from feltdb_async.work import AgentState, LeaseLostError, Pin, StaleHandoffError, TaskStateError
from feltdb_async.work.agents import tables

pytestmark = pytest.mark.anyio
ROOT = Path(__file__).parents[2]


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
async def db(clock):
    async with open_db(Memory(), clock=clock) as db:
        yield db


@pytest.fixture
def agents(db):
    return AgentState(db)


@pytest.fixture
async def ownership(agents):
    return await agents.acquire(await agents.create("Refund", id="t"), owner="me")


async def list_task_ids(agents, status):
    return [task.id async for task in agents.tasks(status)]


async def test_expired_owner_cannot_write_and_task_becomes_ready(agents, ownership, clock):
    assert await agents.acquire("t", owner="other") is None
    assert (await list_task_ids(agents, "running"), await list_task_ids(agents, "ready")) == (["t"], [])
    clock.advance(31)
    for write in (
        lambda: ownership.checkpoint(1, "Late"),
        lambda: ownership.intend("k"),
        ownership.offer,
        ownership.complete,
    ):
        with pytest.raises(LeaseLostError):
            await write()
    assert (await list_task_ids(agents, "running"), await list_task_ids(agents, "ready")) == ([], ["t"])
    assert (await agents.acquire("t", owner="other")).lease.token > ownership.lease.token


async def test_create_rejects_same_id_with_different_objective(agents, ownership):
    assert await agents.create("Refund", id="t") == "t"
    with pytest.raises(IdempotencyConflictError):
        await agents.create("Another", id="t")
    with pytest.raises(NotFoundError):
        await agents.resume("other")


async def test_checkpoint_requires_next_number_and_current_pins(db, agents, ownership):
    await ownership.checkpoint(1, "One")
    for number in (1, 3):
        with pytest.raises(TaskStateError, match="is 2"):
            await ownership.checkpoint(number, "Wrong")
    await db.collection("orders").put("7", {})
    with pytest.raises(ConditionalConflictError):
        await ownership.checkpoint(2, "Wrong", evidence=[Pin("orders", "7", 2)])
    assert [checkpoint.summary async for checkpoint in agents.checkpoints("t")] == ["One"]


async def test_intent_is_recorded_once_and_settled_once(agents, ownership):
    await ownership.intend("k")
    with pytest.raises(TaskStateError):
        await ownership.intend("k")
    await ownership.settle("k", None)
    for repeat_call in (lambda: ownership.intend("k"), lambda: ownership.settle("k", 2)):
        with pytest.raises(TaskStateError):
            await repeat_call()
    intent = await agents.intent("t", "k")
    assert (intent.outcome, intent.reconciled, intent.settled_at) == (None, False, intent.at)


async def test_handoff_is_claimable_only_by_addressee_until_task_changes(agents, ownership):
    handoff = await ownership.offer(to="you")
    assert [offer async for offer in agents.offers("other")] == []
    with pytest.raises(TaskStateError, match="is for"):
        await agents.claim(handoff, owner="other")
    await ownership.intend("k")
    with pytest.raises(StaleHandoffError):
        await agents.claim(handoff, owner="you")
    handoff = await ownership.offer(to="you")
    await ownership.lease.renew()
    await ownership.release()
    await agents.claim(handoff, owner="you")
    assert (await agents.get("t")).owner == "you"


async def test_blocked_task_cannot_be_acquired_until_unblocked(agents, ownership):
    await ownership.block("Needs approval")
    with pytest.raises(TaskStateError, match="Unblock"):
        await agents.acquire("t", owner="other")
    await agents.unblock("t")
    assert await agents.acquire("t", owner="other")


async def test_cancel_revokes_owner_and_leaves_intents_to_reconcile(agents, ownership):
    await ownership.intend("k")
    await agents.cancel("t")
    with pytest.raises(LeaseLostError):
        await ownership.settle("k", "paid")
    assert await list_task_ids(agents, "cancelled") == ["t"]
    await agents.settle_cancelled("t", "k", "paid")
    assert (await agents.intent("t", "k")).reconciled


async def test_invalid_input_is_rejected_and_writes_nothing(db, ownership):
    before = await db.revision()
    for call in (
        lambda: ownership.checkpoint(True, "One"),
        lambda: ownership.checkpoint(1, "One", Increment(1)),
        lambda: ownership.checkpoint(1, "One", evidence="https://example.com"),
        lambda: ownership.checkpoint(1, "One", evidence=[Pin("orders", "7", None)]),
        lambda: ownership.intend(7),
        lambda: ownership.offer(to=""),
        lambda: ownership.complete(object()),
    ):
        with pytest.raises(InvalidRequestError):
            await call()
    assert await db.revision() == before


async def test_resume_reads_only_uncertain_intents_of_its_task(db, agents, ownership):
    other = await agents.acquire(await agents.create("Other", id="t2"), owner="me")
    for key in "abcdefghij":
        await other.intend(key)
        await ownership.intend(key)
        await ownership.settle(key, None)
    await ownership.intend("z")
    await ownership.intend("y")
    assert [intent.key for intent in (await agents.resume("t")).uncertain] == ["z", "y"]
    page = await db.collection(tables.UNCERTAIN).query(tables.make_task_filter("t"), order_by="number")
    assert page.plan.examined == 2


async def test_the_guide_runs_as_written(db):
    source = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL))
    code = compile(source, "agents.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    await eval(code, {**vars(feltdb_async), **vars(work), "db": db})


def test_agent_killed_between_intent_and_outcome_is_resumed_and_pays_once():
    run = subprocess.run([sys.executable, ROOT / "examples/agent.py"], capture_output=True, text=True, timeout=60)

    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.splitlines() == [
        "first: starts after checkpoint 0, uncertain: []",
        "first: sent order-2",
        "first: killed",
        "second: starts after checkpoint 1, uncertain: ['order-2']",
        "second: completed",
        "The bank refunded: ['order-1', 'order-2', 'order-3']",
    ]
