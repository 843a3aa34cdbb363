"""Tests of a handle's capabilities and deployment reports, and of a closed handle."""

from dataclasses import FrozenInstanceError, asdict

import pytest

from feltdb_async import Database, DatabaseClosedError
from feltdb_async.limits import Limits
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen

FLAGS = {
    *("durable", "shared", "transactions", "snapshots", "queries", "change_feed", "state_contracts"),
    *("content", "durable_work", "agent_state", "history", "authorization"),
}


class ReportsContract(ContractBase):
    async def test_capabilities_have_the_same_fields_on_every_backend(self, db: Database) -> None:
        report = db.capabilities().as_dict()
        assert set(report) == FLAGS | {"transaction_id_retention", "limits"}
        assert {type(report[flag]) for flag in FLAGS} == {bool}
        assert report["transactions"] and report["snapshots"]
        assert report["limits"] == asdict(Limits())

    async def test_deployment_has_the_same_fields_on_every_backend(self, db: Database) -> None:
        report = db.deployment.as_dict()
        assert set(report) == {"mode", "backend", "location", "access", "store_id", "format_version"}
        assert report["mode"] in {"memory", "local", "remote"}
        assert report["access"] in {"exclusive", "shared"}
        assert report["backend"] and report["location"] and report["store_id"]
        assert report["format_version"] >= 1

    async def test_the_reports_are_frozen(self, db: Database) -> None:
        for report, field in ((db.capabilities(), "durable"), (db.deployment, "mode")):
            with pytest.raises(FrozenInstanceError):
                setattr(report, field, None)

    async def test_a_store_keeps_its_id(self, db: Database, reopen: Reopen) -> None:
        deployment = db.deployment
        assert (await reopen()).deployment == deployment

    async def test_closed_handle_rejects_every_call_except_close(self, db: Database) -> None:
        users, tx = db.collection("users"), db.transaction()
        tx.put(users, "ada", {})
        await db.close()
        await db.close()
        for call in (
            lambda: users.get("ada"),
            lambda: users.get_many(["ada"]),
            lambda: users.put("ada", {}),
            lambda: db.snapshot().__aenter__(),
            tx.commit,
            db.revision,
            db.collections,
        ):
            with pytest.raises(DatabaseClosedError) as caught:
                await call()
            assert (caught.value.code, caught.value.status) == ("DATABASE_CLOSED", 503)
