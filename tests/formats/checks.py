"""Assertions about the data that `sample.write_records` stores."""

import pytest

from feltdb_async import errors
from tests.formats.sample import CONTRACT, VALUES, issue_ticket, pay


async def check_values(values):
    assert await values.count() == len(VALUES)
    for id, value in VALUES.items():
        # Unlike ==, this sees types, key order, scale, offset and NaN.
        assert repr((await values.get(id)).value) == repr({"v": value})
        page = await values.query([("v", "==", value)])
        assert page.plan.index is not None
        assert [record.id for record in page.records] == [id]


async def check_idempotency_records(db):
    duplicate = await pay(db)
    assert (duplicate.duplicate, duplicate.binding) == (True, "verified")
    with pytest.raises(errors.IdempotencyConflictError):
        await pay(db, 6)
    assert (await db.collection("accounts").get("a")).value == {"balance": 5}
    assert await issue_ticket(db, "second") == "first"


async def check_constraints(db):
    assert await db.contract() == CONTRACT
    with pytest.raises(errors.UniqueViolationError):
        await db.collection("tickets").put("other", {"code": "first"})
    with pytest.raises(errors.ContractViolationError, match="unique"):
        await db.collection("people").put("other", {"email": "a@example.com"})
    with pytest.raises(errors.ContractViolationError):
        await db.collection("people").put("other", {"email": 1})
    with pytest.raises(errors.ContractViolationError):
        await db.collection("audit").delete("1")


async def check_history(people):
    assert [(entry.version, entry.value) for entry in await people.history("a")] == [
        (1, {"email": "a@example.com"}),
        (2, {"email": "a@example.com", "age": 36}),
    ]
    assert [entry.op for entry in await people.history("b")] == ["insert", "delete"]
