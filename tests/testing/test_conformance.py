from functools import partial

import pytest

from feltdb_async import File, Memory, SQLiteWAL
from feltdb_async.limits import MAX_BACKEND_KEY_BYTES
from feltdb_async.testing import BackendContract
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend


class TestMemory(BackendContract):
    @pytest.fixture
    def make_backend(self):
        memory = Memory()
        return lambda: memory


class TestFile(BackendContract):
    @pytest.fixture
    def make_backend(self, tmp_path):
        return partial(File, tmp_path / "store")


class TestSharedFile(TestFile):
    @pytest.fixture
    def open_options(self):
        return {"access": "shared"}


class TestSQLiteWAL(BackendContract):
    @pytest.fixture
    def make_backend(self, tmp_path):
        return partial(SQLiteWAL, tmp_path / "store.db")


class TestAsyncBackend(BackendContract):
    @pytest.fixture
    def make_backend(self):
        """Also check that the engine and the kit close every view and respect the key length limit."""
        backend = AsyncBackendAdapter(FaultInjectingBackend())
        yield lambda: backend
        assert not backend.open_views
        assert not backend.inner.is_open
        assert all(0 < len(key) <= MAX_BACKEND_KEY_BYTES for batch in backend.inner.batches for key in batch)
