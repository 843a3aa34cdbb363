"""Tests of typed collections. They are skipped if pydantic is not installed."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from importlib.util import find_spec

import pytest

from feltdb_async import ContractViolationError, Database, Increment, InvalidRequestError, ReadingTransaction
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen

needs_pydantic = pytest.mark.skipif(find_spec("pydantic") is None, reason="needs the `models` extra")


class Plan(Enum):
    FREE = "free"
    PAID = "paid"


@dataclass
class Account:
    plan: Plan
    balance: Decimal
    opened: datetime
    trial: timedelta
    tags: set[str]


ACCOUNT = Account(Plan.FREE, Decimal("1.50"), datetime(2024, 2, 29, tzinfo=UTC), timedelta(days=9), {"b", "a"})


class ModelsContract(ContractBase):
    @needs_pydantic
    async def test_model_round_trips_and_is_queried_by_its_field_types(self, reopen: Reopen) -> None:
        accounts = (await reopen()).collection("accounts", Account)
        paid = replace(ACCOUNT, plan=Plan.PAID, trial=timedelta(days=10))
        await accounts.put("free", ACCOUNT)
        await accounts.put("paid", paid)
        await accounts.create_index("plan", "trial")

        accounts = (await reopen()).collection("accounts", Account)
        page = await accounts.query([("plan", "==", Plan.PAID), ("trial", ">", timedelta(days=9))])
        assert [record.value for record in page.records] == [paid]

    @needs_pydantic
    async def test_model_is_validated_on_write_and_read(self, db: Database) -> None:
        accounts = db.collection("accounts", Account)
        with pytest.raises(InvalidRequestError, match="opened"):
            await accounts.upsert("new", {"balance": Increment(1)})
        assert await db.revision() == 0

        await db.collection("accounts").put("odd", {"plan": "gold"})
        with pytest.raises(ContractViolationError, match="odd"):
            await accounts.get("odd")

    @needs_pydantic
    async def test_a_repeated_transaction_returns_the_first_model(self, db: Database) -> None:
        accounts = db.collection("accounts", Account)

        async def open_account(tx: ReadingTransaction) -> Account:
            tx.insert(accounts, "a", ACCOUNT)
            return ACCOUNT

        for _ in range(2):
            assert await db.transact(open_account, transaction_id="t", payload=ACCOUNT, returns=Account) == ACCOUNT
