import pytest

from feltdb_async import open_db
from feltdb_async.testing import ManualClock, with_faults
from tests.support.stores import make_store_spec


@pytest.fixture
def clock():
    return ManualClock(1_800_000_000)


@pytest.fixture
def faults():
    return with_faults("memory://")


@pytest.fixture
async def db(faults, clock):
    """Open a store whose time is frozen until `clock` is advanced."""
    async with open_db(faults, clock=clock) as db:
        yield db


@pytest.fixture(params=["memory", "file", "sqlite"])
def store(request, tmp_path):
    return make_store_spec(request.param, tmp_path)
