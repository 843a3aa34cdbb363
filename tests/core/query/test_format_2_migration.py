"""A store from engine format 2, in which paths did not enter lists, is correct during and after its upgrade."""

import json
import shutil

import pytest

from feltdb_async import (
    ContractViolationError,
    File,
    Increment,
    Index,
    Memory,
    UniqueViolationError,
    dump,
    open_db,
    restore,
    salvage,
)
from feltdb_async.core.maintenance import index_build
from feltdb_async.engine.background import BackgroundMaintenance
from tests.core.query import reference_model
from tests.core.query.format_2_sample import ACCOUNTS, CONTRACT, DIRECTORY, EVENT_QUERIES, EVENTS, ORDERS
from tests.engine.test_stored_state import read_backend_entries
from tests.support.backends import FaultInjectingBackend
from tests.support.stores import ALL_KINDS, make_store_spec

pytestmark = pytest.mark.anyio


@pytest.fixture
def store_directory(tmp_path):
    return shutil.copytree(DIRECTORY / "store", tmp_path / "format-2")


@pytest.fixture
def no_background_maintenance(monkeypatch):
    async def do_nothing(*arguments):
        pass

    monkeypatch.setattr(BackgroundMaintenance, "run", do_nothing)


def load_batches(backend, batches):
    backend.open("exclusive")
    for batch in batches:
        backend.turn(lambda view, batch=batch: dict(batch))
    backend.close()
    return backend


def create_account(*names):
    return {"logins": [{"email": f"{name}@example.com"} for name in names]}


async def check_reads(db):
    orders, accounts = db.collection("orders"), db.collection("accounts")
    assert {record.id: record.value async for record in orders.iterate()} == ORDERS
    assert {record.id: record.value async for record in accounts.iterate()} == ACCOUNTS
    assert await orders.indexes() == [Index(("lines.sku",))]
    assert await accounts.indexes() == [Index(("logins.email",), unique=True)]
    assert await db.contract() == CONTRACT
    assert await orders.count({"lines.sku": "lamp"}) == 21
    assert await orders.count({"lines.sku": None}) == 0
    assert await accounts.count({"logins.email": "shared@example.com"}) == 3
    await db.verify()


async def check_upgraded_store(db):
    await check_reads(db)
    for name in ("19", "own", "shared"):
        with pytest.raises(UniqueViolationError):
            await db.collection("accounts").put("new", create_account(name))
    with pytest.raises(ContractViolationError, match="unique"):
        await db.collection("devices").put("new", {"ports": {"address": "2"}})
    await db.compact()
    await check_reads(db)
    page = await db.collection("orders").query({"lines.sku": "part 7"})
    assert ([record.id for record in page], page.plan.index, page.plan.examined) == (["07"], Index(("lines.sku",)), 1)


@pytest.mark.usefixtures("no_background_maintenance")
async def test_upgrade_continues_after_a_crash_at_any_batch(store_directory, monkeypatch):
    monkeypatch.setattr(index_build, "_RECORDS_PER_BATCH", 12)
    backend = load_batches(FaultInjectingBackend(), [read_backend_entries(File(store_directory))])
    async with open_db(backend) as db:
        await db.compact()
    assert len(backend.batches) > 8
    for batch_count in range(1, len(backend.batches) + 1):
        async with open_db(load_batches(Memory(), backend.batches[:batch_count])) as db:
            await check_upgraded_store(db)


@pytest.mark.usefixtures("no_background_maintenance")
async def test_writes_during_the_rebuild_are_indexed(store_directory):
    async with open_db(store_directory) as db:
        orders = db.collection("orders")
        await orders.update("00", {"lines.0.sku": "kettle"})
        await orders.delete("01")
        with pytest.raises(UniqueViolationError):
            await orders.create_index("lines.sku", unique=True)
        assert await orders.indexes() == [Index(("lines.sku",))]
        assert (await orders.query({"lines.sku": "kettle"})).plan.index is None
        await orders.create_index("lines.sku")
        page = await orders.query({"lines.sku": "kettle"})
        assert ([record.id for record in page], page.plan.examined) == (["00", "invalid"], 2)
        await db.verify()


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_existing_duplicates_are_allowed_and_new_ones_rejected(kind, store_directory, tmp_path):
    store = make_store_spec(kind, tmp_path)
    async with open_db(store_directory) as db:
        await db.backup(store.target)
    async with store.open() as db:
        accounts = db.collection("accounts")
        for owner_ids in (["dict", "list", "other list"], ["list", "other list"], ["other list"]):
            with pytest.raises(UniqueViolationError):
                async with db.transaction() as tx:
                    tx.put(accounts, "new", create_account("shared"))
                    for id in owner_ids:
                        tx.update(accounts, id, {"visits": Increment(1)})
            for id in owner_ids:
                await accounts.update(id, {"visits": Increment(1)}, ttl=1000)
            await db.verify()
            await accounts.delete(owner_ids[0])
        await accounts.put("new", create_account("shared", "own"))
        await db.verify()


async def test_read_only_handle_gives_correct_results_without_the_upgrade(store_directory):
    async with open_db(store_directory, read_only=True) as db:
        assert db.deployment.format_version == 2
        await check_reads(db)
        await db.backup(copied := Memory())
        await restore(restored := Memory(), dump(db))
    for target in (copied, restored):
        async with open_db(target) as db:
            await check_upgraded_store(db)


async def test_existing_contract_violation_is_allowed_and_new_one_rejected(store_directory):
    async with open_db(store_directory) as db:
        orders = db.collection("orders")
        await orders.update("invalid", {"status": "sent"})
        for id in ("invalid", "00"):
            with pytest.raises(ContractViolationError, match=r"lines\.qty"):
                await orders.update(id, {"lines.0.qty": "three"})


async def test_violations_are_logged_until_they_are_repaired(store_directory, caplog):
    async with open_db(store_directory) as db:
        await db.compact()
        assert sorted(record.args[0] for record in caplog.records) == ["'accounts'", "'orders'"]
        caplog.clear()
        await db.verify()
        assert "'accounts' has 3 constraint violations" in caplog.text
        assert "'invalid' in 'orders' violates version 1" in caplog.text
        await db.collection("orders").update("invalid", {"lines.0.qty": 2})
        await db.collection("accounts").delete_where([("$id", "in", ["dict", "list"])])
        caplog.clear()
        await db.verify()
        assert not caplog.records


@pytest.mark.usefixtures("no_background_maintenance")
async def test_dump_backup_and_salvage_keep_every_record_and_index(store_directory, tmp_path):
    async def read_format_2_dump():
        yield (DIRECTORY / "dump.jsonl").read_text()

    await restore(restored := Memory(), read_format_2_dump())
    await salvage(store_directory, salvaged := Memory())
    targets = [restored, salvaged]
    async with open_db(store_directory) as db:
        for _ in ("before the rebuild", "after it"):
            targets += Memory(), Memory()
            await db.backup(targets[-2])
            await restore(targets[-1], dump(db))
            await db.compact()
    for target in targets:
        async with open_db(target) as db:
            await check_upgraded_store(db)


async def test_format_2_cursors_and_digests_stay_valid(store_directory):
    cursors = json.loads((DIRECTORY / "cursors.json").read_text())
    async with open_db(store_directory) as db:
        for (where, order_by), cursor in zip(EVENT_QUERIES, cursors, strict=True):
            expected_ids = reference_model.select_ids(
                EVENTS, where, [order_by] if isinstance(order_by, str) else order_by
            )[3:]
            page = await db.collection("events").query(where, order_by=order_by, cursor=cursor)
            assert [record.id for record in page] == expected_ids
        duplicate = await db.collection("counters").upsert("a", {("stats.views",): Increment(1)}, transaction_id="view")
        assert (duplicate.version, duplicate.value) == (1, {"stats.views": 1})
