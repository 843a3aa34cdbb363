import pytest

from feltdb_async.testing import DatabaseContract
from feltdb_async.testing.conformance.database import maintenance
from tests.support.server_process import ServerFixtures


class TestRemote(ServerFixtures, DatabaseContract):
    @pytest.fixture
    def target(self, server, store):
        return server.url(store)

    @pytest.fixture
    def open_options(self, server):
        return {"token": server.token}

    async def test_a_backup_is_the_same_store_under_a_new_id(self, db, tmp_path, server, monkeypatch):
        """Transaction ids belong to a principal, so the backup is also served, and opened with the same key."""

        def open_served(directory):
            server.request("serve", directory.parent.name, str(directory))
            return server.open(directory.parent.name)

        monkeypatch.setattr(maintenance, "open_db", open_served)
        await super().test_a_backup_is_the_same_store_under_a_new_id(db, tmp_path)
