import pytest

from feltdb_async import JournalCorruptionError, Memory, NotFoundError, open_db

pytestmark = pytest.mark.anyio


async def test_open_without_create_rejects_missing_store(durable_store, tmp_path):
    with pytest.raises(NotFoundError, match="no store at"):
        await durable_store.open(create=False)
    assert list(tmp_path.iterdir()) == []
    await (await durable_store.open()).close()
    async with durable_store.open(create=False) as db:
        assert await db.revision() == 0


async def test_open_without_create_does_not_write_to_empty_backend():
    backend = Memory()
    with pytest.raises(NotFoundError):
        await open_db(backend, create=False)
    assert backend.size() == 0


async def test_open_reports_truncated_database_as_corrupt(tmp_path):
    await (await open_db(f"sqlite:///{tmp_path}/a.db")).close()
    (tmp_path / "a.db").write_bytes(b"")
    with pytest.raises(JournalCorruptionError):
        await open_db(f"sqlite:///{tmp_path}/a.db", create=False)
