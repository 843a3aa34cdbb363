import uuid

import pytest

from tests.support import postgres
from tests.support.proxy import Proxy


@pytest.fixture
def server(postgres_server):
    return postgres_server


@pytest.fixture
def store():
    return f"s{uuid.uuid4().hex}"


@pytest.fixture
def url(server, store):
    return server.url(store)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_url(server, store, proxy):
    return server.url(store, port=proxy.port)


@pytest.fixture(scope="session")
def pooler(postgres_server):
    with postgres.Pooler(postgres_server) as pooler:
        yield pooler


@pytest.fixture
def primary(server):
    """A server that the test may reconfigure. Like the shared one, it needs PostgreSQL to be installed."""
    with postgres.Server() as primary:
        yield primary


@pytest.fixture
def standby(primary):
    with postgres.Server(primary) as standby:
        yield standby
