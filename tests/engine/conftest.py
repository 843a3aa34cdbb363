import pytest

from feltdb_async import open_db
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend


@pytest.fixture
def faulty_backend():
    return FaultInjectingBackend()


@pytest.fixture(params=["blocking", "async"])
def backend(request, faulty_backend):
    return faulty_backend if request.param == "blocking" else AsyncBackendAdapter(faulty_backend)


@pytest.fixture
async def db(backend):
    async with open_db(backend) as db:
        yield db
