"""Stores that another release, or another system, has written to."""

from dataclasses import replace

import cbor2
import pytest

from feltdb_async import (
    File,
    IdempotencyUnverifiableError,
    Increment,
    InvalidRequestError,
    Memory,
    SQLiteWAL,
    UnsupportedDurableFormatError,
    open_db,
)
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.idempotency import IdempotencyRecord
from feltdb_async.testing.conformance.database.base import read_stored

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[Memory, File, SQLiteWAL])
def backend(request, tmp_path):
    return Memory() if request.param is Memory else request.param(tmp_path / "store")


def rewrite_entry(backend, key, change):
    backend.open("exclusive")
    try:
        backend.turn(lambda view: {key: change(view.get([key])[0])})
    finally:
        backend.close()


def read_backend_entries(backend):
    backend.open("exclusive")
    view = backend.view()
    try:
        return view.scan(b"\x00", keys.END, 1000, False)
    finally:
        view.close()
        backend.close()


def pay(db, amount):
    tx = db.transaction(transaction_id="pay")
    tx.upsert("accounts", "ada", {"paid": Increment(amount)})
    return tx.commit()


async def pay_and_alter_idempotency_record(backend, **changes):
    async with open_db(backend) as db:
        original = await pay(db, 5)
    rewrite_entry(
        backend, keys.make_idempotency_key("pay"), lambda old: replace(IdempotencyRecord.unpack(old), **changes).pack()
    )
    return original


async def test_idempotency_record_without_a_digest_makes_any_valid_request_a_duplicate(backend):
    original = await pay_and_alter_idempotency_record(backend, scheme=None, digest=None)
    async with open_db(backend) as db:
        for amount in (5, 6):
            result = await pay(db, amount)
            assert (result.duplicate, result.binding) == (True, "legacy-unverified")
            assert (result.state_before, result.state_after) == (original.state_before, original.state_after)
        with pytest.raises(InvalidRequestError):
            await pay(db, "five")
        assert await read_stored(db, "accounts", "ada") == (1, {"paid": 5})


async def test_unverified_duplicate_reports_no_versions_for_other_records(backend):
    await pay_and_alter_idempotency_record(backend, scheme=None, digest=None)
    async with open_db(backend) as db:
        async with db.transaction(transaction_id="pay") as tx:
            tx.put("accounts", "bob", {})
            tx.put("accounts", "eve", {})
        assert tx.result.binding == "legacy-unverified"
        assert not tx.result.versions.keys() & {("accounts", "bob"), ("accounts", "eve")}
        assert await db.collection("accounts").get_many(["bob", "eve"]) == [None, None]


async def test_idempotency_record_with_an_unknown_scheme_is_unverifiable(backend):
    await pay_and_alter_idempotency_record(backend, scheme="from the future")
    async with open_db(backend) as db:
        for amount in (5, 6):
            with pytest.raises(IdempotencyUnverifiableError) as caught:
                await pay(db, amount)
            assert (caught.value.code, caught.value.status) == ("IDEMPOTENCY_UNVERIFIABLE", 409)
        assert await read_stored(db, "accounts", "ada") == (1, {"paid": 5})


@pytest.mark.parametrize("version", [keys.FORMAT_VERSION + 1, keys.OLDEST_FORMAT_VERSION - 1])
async def test_unsupported_engine_format_is_rejected_without_modification(backend, version):
    await (await open_db(backend)).close()
    rewrite_entry(backend, keys.IDENTITY, lambda old: cbor2.dumps(cbor2.loads(old) | {"format": version}))
    before = read_backend_entries(backend)
    with pytest.raises(UnsupportedDurableFormatError, match=f"version {version}"):
        await open_db(backend)
    assert read_backend_entries(backend) == before


async def test_backend_with_foreign_data_is_rejected_without_modification(backend):
    rewrite_entry(backend, b"someone else's", lambda old: b"data")
    with pytest.raises(UnsupportedDurableFormatError):
        await open_db(backend)
    assert read_backend_entries(backend) == [(b"someone else's", b"data")]
