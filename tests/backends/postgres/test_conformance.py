from functools import partial

import pytest

from feltdb_async import Postgres
from feltdb_async.testing import BackendContract


class TestPostgres(BackendContract):
    @pytest.fixture
    def make_backend(self, url):
        return partial(Postgres, url)


class TestPostgresThroughPooler(BackendContract):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def make_backend(self, pooler, store):
        return partial(Postgres, pooler.url(store))
