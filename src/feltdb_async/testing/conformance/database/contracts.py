"""Tests of state contracts, history and purge."""

from typing import Any

import anyio
import pytest

from feltdb_async import (
    CollectionContract,
    Contract,
    ContractViolationError,
    Database,
    FieldContract,
    Increment,
    InvalidRequestError,
    Unset,
)
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes, read_stored
from feltdb_async.testing.conformance.database.expiry import MINIMAL_TTL, wait_for_expiry
from feltdb_async.testing.conformance.database.feed import read_next_commits


def make_users_contract(version: int, fields: Any = None, **flags: bool) -> Contract:
    return Contract(version, {"users": CollectionContract(fields or {}, **flags)})


async def insert_users(db: Database, count: int) -> None:
    async with db.transaction() as tx:
        for n in range(count):
            tx.put("users", f"{n:05}", {"n": n})


class ContractsContract(ContractBase):
    async def test_stored_contract_is_enforced_on_every_write(self, db: Database, reopen: Reopen) -> None:
        fields = {
            "n": int,
            "score": FieldContract(float, required=False, nullable=True),
            "home.city": str,
            ("a.b",): FieldContract((str, bytes), required=False),
        }
        assert await db.contract() is None
        await db.apply_contract(make_users_contract(1, fields))
        db = await reopen()
        assert await db.contract() == make_users_contract(1, fields)
        users = db.collection("users")
        valid: list[Any] = [{"score": None}, {"score": 1}, {"home": {"city": "x"}}, {"a.b": b"", "free": []}]
        for value in valid:
            await users.put("a", {"n": 1, **value})
        invalid: list[Any] = [{"n": Unset()}, {"n": None}, {"n": True}, {"n": Increment(0.5)}, {"home": {}}, {"a.b": 1}]
        for changes in invalid:
            with pytest.raises(ContractViolationError, match=next(iter(changes))):
                await users.update("a", {(name,): change for name, change in changes.items()})
        with pytest.raises(ContractViolationError):
            async with db.transaction() as tx:
                tx.put("other", "a", {})
                tx.put("users", "b", {})
        assert await db.revision() == len(valid)

    async def test_contract_violated_by_stored_data_is_rejected_and_not_enforced(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("first", {"n": 1})
        await users.put("violator", {"n": 1, "name": 2})
        await db.apply_contract(make_users_contract(1, {"n": int}))
        for fields in ({"name": FieldContract(str, required=False)}, {"n": FieldContract(unique=True)}):
            with pytest.raises(ContractViolationError, match="violator"):
                await db.apply_contract(make_users_contract(2, fields))
        assert await db.contract() == make_users_contract(1, {"n": int})
        await users.put("third", {"n": 1, "name": 3})
        assert await users.count() == 3

    async def test_only_a_later_version_replaces_the_contract(self, db: Database) -> None:
        users, current = db.collection("users"), make_users_contract(2, {"n": FieldContract(int, unique=True)})
        await users.put("a", {"n": 1})
        await db.apply_contract(current)
        for version in (1, 2):
            await db.apply_contract(make_users_contract(version, {"n": str}))
        assert await db.contract() == current
        with pytest.raises(ContractViolationError):
            await users.put("b", {"n": 1})
        await db.apply_contract(Contract(3, {}))
        await users.put("b", {"n": 1})
        assert await read_stored(db, "users", "a") == (1, {"n": 1})

    async def test_a_write_and_a_contract_that_forbids_it_never_both_succeed(self, db: Database) -> None:
        await insert_users(db, 500)
        write = db.collection("users").put("00000", {"n": "text"})
        results = await gather_outcomes([db.apply_contract(make_users_contract(1, {"n": int})), write])
        assert sum(isinstance(result, ContractViolationError) for result in results) == 1

    async def test_rejected_contract_does_not_block_another(self, db: Database) -> None:
        await insert_users(db, 700)
        await db.collection("users").put("last", {"n": None})
        invalid = [make_users_contract(version, {"n": int}) for version in (2, 3, 4)]
        valid = make_users_contract(1, {"n": FieldContract(int, nullable=True)})
        for contracts in (invalid, [invalid[0], valid]):
            with anyio.fail_after(30):
                results = await gather_outcomes(map(db.apply_contract, contracts))
            assert [isinstance(result, ContractViolationError) for result in results] == [
                contract != valid for contract in contracts
            ]
        assert await db.contract() == valid

    async def test_append_only_collection_accepts_only_inserts_without_ttl(self, db: Database) -> None:
        users = db.collection("users")
        await db.apply_contract(make_users_contract(1, append_only=True))
        await users.put("a", {"n": 1})
        calls = [users.put("a", {}), users.update("a", {}), users.delete("a"), users.purge("a")]
        results = await gather_outcomes([*calls, users.delete_where({"n": 1}), users.put("b", {}, ttl=60)])
        assert {type(result) for result in results} == {ContractViolationError}
        assert await read_stored(db, "users", "a") == (1, {"n": 1})

    async def test_history_and_the_feed_hold_every_value_until_a_purge(self, db: Database) -> None:
        users = db.collection("users")
        await db.apply_contract(make_users_contract(1, history=True))
        await users.put("a", {"n": 1})
        await users.update("a", {"n": 2})
        await users.delete("a")
        await users.put("a", {})
        await users.put("ab", {"kept": True})
        history = await users.history("a")
        assert [(entry.revision, entry.version, entry.op, entry.value) for entry in history] == [
            (1, 1, "insert", {"n": 1}),
            (2, 2, "update", {"n": 2}),
            (3, 2, "delete", None),
            (4, 3, "insert", {}),
        ]
        commits = await read_next_commits(await db.watch(since=0), 4)
        assert [commit.at for commit in commits] == [entry.at for entry in history]
        value_pairs = [(commit.changes[0].before, commit.changes[0].after) for commit in commits]
        assert value_pairs == [(None, {"n": 1}), ({"n": 1}, {"n": 2}), ({"n": 2}, None), (None, {})]

        for _ in range(2):
            await users.purge("a")
        assert (await users.get("a"), await users.history("a"), len(await users.history("ab"))) == (None, [], 1)
        changes = [commit.changes[0] for commit in await read_next_commits(await db.watch(since=0), 6)]
        assert {(change.before, change.after) for change in changes if change.id == "a"} == {(None, None)}
        assert (changes[-1].op, (await users.put("a", {})).version) == ("delete", 4)

    async def test_history_enabled_later_starts_at_the_current_version(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("a", {"n": 1})
        await users.put("a", {"n": 2})
        with pytest.raises(InvalidRequestError, match="history=True"):
            await users.history("a")
        await db.apply_contract(make_users_contract(1, history=True))
        (first,) = await users.history("a")
        assert (first.version, first.value, first.revision, first.at) == (2, {"n": 2}, None, None)
        await wait_for_expiry(db, await users.put("a", {"n": 3}, ttl=MINIMAL_TTL))
        await users.put("a", {"n": 4})
        later = [(entry.version, entry.op) for entry in await users.history("a")]
        assert later == [(2, "insert"), (3, "update"), (3, "expire"), (4, "insert")]
        commits = await read_next_commits(await db.watch(since=1), await db.revision() - 1)
        value_pairs = [(change.before, change.after) for commit in commits for change in commit.changes]
        assert value_pairs == [(None, None), ({"n": 2}, {"n": 3}), ({"n": 3}, None), (None, {"n": 4})]

    async def test_duplicate_after_purge_writes_nothing_and_returns_empty_value(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("a", {"secret": 1})
        await users.update("a", {"n": 1}, transaction_id="t")
        await users.purge("a")
        duplicate = await users.update("a", {"n": 1}, transaction_id="t")
        assert (duplicate.version, duplicate.value, await users.get("a")) == (2, {}, None)
