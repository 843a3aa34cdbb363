import os
from pathlib import Path

import pytest

from tests.support import postgres
from tests.support.loop_variant import sitecustomize as loop_variant
from tests.support.processes import Programs
from tests.support.stores import DURABLE_KINDS, SHARED_KINDS, make_store_spec


def pytest_configure():
    if loop_variant.SELECTED_LOOP:
        search_path = [str(Path(loop_variant.__file__).parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests spend about half of their time waiting for flushes, timeouts and other processes."""
    return min(2 * os.process_cpu_count(), 8)


def pytest_terminal_summary(terminalreporter):
    if any(
        postgres.MISSING_SERVER_REASON in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())
    ):
        terminalreporter.write_line(f"The Postgres tests were skipped. {postgres.MISSING_SERVER_REASON}", yellow=True)


@pytest.fixture(params=["asyncio"] if loop_variant.SELECTED_LOOP else ["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=DURABLE_KINDS)
def durable_store(request, tmp_path):
    return make_store_spec(request.param, tmp_path)


@pytest.fixture(params=SHARED_KINDS)
def shared_store(request, tmp_path):
    return make_store_spec(request.param, tmp_path)


@pytest.fixture
def programs():
    """Starts the scripts in tests/programs, and kills those that outlive the test."""
    with Programs() as programs:
        yield programs


@pytest.fixture(scope="session")
def postgres_server():
    if not (postgres.find_programs() and postgres.find_pgbouncer()):
        (pytest.fail if os.environ.get("FELTDB_REQUIRE_POSTGRES") else pytest.skip)(postgres.MISSING_SERVER_REASON)
    with postgres.Server() as server:
        yield server
