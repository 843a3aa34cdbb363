"""Every valid form of a target, and the invalid ones that must not open a store."""

import sys
from pathlib import Path

import pytest

from feltdb_async import (
    ContractUnsupportedError,
    File,
    InvalidRequestError,
    LocalStateLockedError,
    Memory,
    SQLiteWAL,
    open_db,
)
from feltdb_async.api.targets import resolve_backend
from feltdb_async.testing.conformance.database.base import read_stored

pytestmark = pytest.mark.anyio

PLUGIN = """
from feltdb_async import Memory

def from_url(url, flavour="plain"):
    backend = Memory()
    backend.name, backend.location = flavour, url
    return backend

def not_a_backend(url):
    return {}
"""
ENTRY_POINTS = """
[feltdb_async.backends]
wool = felt_wool:from_url
wrong = felt_wool:not_a_backend
broken = felt_wool:no_such_name
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """Change to an empty working directory."""
    (directory := tmp_path / "some directory").mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    site = tmp_path / "site"
    (info := site / "felt_wool-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: felt-wool\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (site / "felt_wool.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(site)
    yield
    sys.modules.pop("felt_wool", None)


async def get_common_deployment(targets):
    deployments = set()
    for version, target in enumerate(targets, start=1):
        async with open_db(target) as db:
            assert (await db.collection("opens").put("1", {})).version == version
            assert db.capabilities().durable
            assert db.capabilities().shared == (db.deployment.access == "shared")
            deployments.add(db.deployment)
    (deployment,) = deployments
    return deployment


async def test_every_form_of_a_path_opens_one_exclusive_file_store(directory):
    path = directory / "data"
    deployment = await get_common_deployment(["data", "./data", Path("data"), str(path), File(path), path.as_uri()])
    assert (deployment.mode, deployment.backend, deployment.access, deployment.location) == (
        "local",
        "file",
        "exclusive",
        str(path),
    )


async def test_every_form_of_a_sqlite_target_opens_one_shared_store(directory):
    path = directory / "app.db"
    deployment = await get_common_deployment(
        ["sqlite:///app.db", f"sqlite:///{path}", SQLiteWAL("app.db"), SQLiteWAL(path)]
    )
    assert (deployment.mode, deployment.backend, deployment.access, deployment.location) == (
        "local",
        "sqlite",
        "shared",
        str(path),
    )


async def test_each_memory_target_is_a_new_volatile_store(directory):
    store_ids = set()
    for target in ("memory://", "memory://", Memory()):
        async with open_db(target) as db:
            assert (await db.collection("opens").put("1", {})).version == 1
            assert (db.deployment.mode, db.deployment.access) == ("memory", "exclusive")
            assert not db.capabilities().durable
            store_ids.add(db.deployment.store_id)
    assert len(store_ids) == 3
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("target", ["data", "sqlite:///app.db"])
async def test_relative_path_is_unaffected_by_chdir(target, directory, monkeypatch):
    async with open_db(target) as db:
        (elsewhere := directory / "elsewhere").mkdir()
        monkeypatch.chdir(elsewhere)
        await db.collection("things").put("1", {})
        async with db.snapshot() as first, db.snapshot() as second:
            assert await read_stored(first, "things", "1") == await read_stored(second, "things", "1") == (1, {})
    assert list(elsewhere.iterdir()) == []


async def test_invalid_target_is_rejected_and_creates_nothing(directory):
    for target in (
        *(None, "", "  ", 7, b"data", Memory, ":memory:", "a\0b", "memory://name", "nosuch://data"),
        *("sqlite://", "sqlite://app.db", "sqlite:/app.db", "sqlite:app.db", "sqlite:///:memory:", "file://"),
        Path("sqlite:///app.db"),
    ):
        with pytest.raises(InvalidRequestError):
            await open_db(target)
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("target", ["data", "sqlite:///app.db", "memory://"])
async def test_invalid_option_is_rejected_by_name_and_creates_nothing(target, directory):
    for name, value in (("access", "readonly"), ("acess", "shared"), ("clock", 7)):
        with pytest.raises(InvalidRequestError, match=name):
            await open_db(target, **{name: value})
    assert list(directory.iterdir()) == []


async def test_unsupported_access_mode_is_rejected():
    with pytest.raises(ContractUnsupportedError, match="shared"):
        await open_db("memory://", access="shared")


@pytest.mark.parametrize("make_target", [Memory, lambda: File("data"), lambda: "data"])
async def test_second_exclusive_open_is_rejected_without_affecting_the_first(make_target):
    target = make_target()
    async with open_db(target) as db:
        with pytest.raises(LocalStateLockedError) as caught:
            await open_db(target)
        assert (caught.value.code, caught.value.status) == ("STATE_LOCKED", 503)
        assert (await db.collection("things").put("1", {})).version == 1


async def test_two_shared_handles_in_one_process_see_each_other(shared_store):
    async with shared_store.open() as first:
        async with shared_store.open() as second:
            for version, db in enumerate([first, second] * 3, start=1):
                assert (await db.collection("things").put("1", {})).version == version
        assert (await first.collection("things").put("1", {})).version == 7


async def test_plugin_is_loaded_by_scheme_and_receives_url_and_options(plugin):
    async with open_db("wool://flock/7", flavour="merino") as db:
        assert (db.deployment.backend, db.deployment.location) == ("merino", "wool://flock/7")
        assert (await db.collection("things").put("1", {})).version == 1


async def test_unknown_scheme_error_lists_installed_schemes_and_omits_password(plugin):
    with pytest.raises(InvalidRequestError, match=r"silk.*sqlite.*wool") as caught:
        await open_db("silk://user:hunter2@flock/7")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["wrong", "broken"])
async def test_faulty_plugin_error_names_its_scheme(plugin, scheme):
    with pytest.raises(ContractUnsupportedError, match=scheme):
        await open_db(f"{scheme}://flock")


@pytest.mark.parametrize(
    "target",
    [
        "host=db user=app password=secret",
        "host=/run/postgresql dbname=secret",
        "dbname=secret",
        "user=app dbname=secret",
        "Server=db;Database=app;Pwd=secret",
        "Data Source=secret.db;Version=3",
        "jdbc:postgresql://db/app?password=secret",
        "jdbc:sqlite:secret.db",
        '"postgresql://app:secret@db/app"',
        "'./secret'",
        Path("'postgresql://app:secret@db/app'"),
        "DATABASE_URL=postgresql://app:secret@db/app",
        "app:secret@db/app",
        "sqlite+pysqlcipher://:secret@/app.db",
        "postgresql://app:secret@db/app\0",
        b"postgresql://app:secret@db/app",
    ],
)
async def test_connection_string_is_rejected_without_repeating_it(directory, target):
    with pytest.raises(InvalidRequestError) as raised:
        await open_db(target)
    assert "secret" not in str(raised.value)
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("target", ["./host=db user=app", "host=a/store", "tenant=7", "ada@example.com", "it's data"])
async def test_path_that_resembles_connection_string_is_directory(directory, target):
    async with open_db(target) as db:
        assert db.deployment.location == str(directory / target)


async def test_sqlalchemy_driver_in_scheme_is_ignored(directory):
    deployment = await get_common_deployment(
        ["sqlite+aiosqlite:///app.db", "sqlite+pysqlite:///app.db", "sqlite:///app.db"]
    )
    assert deployment.location == str(directory / "app.db")
    for driver in ("psycopg", "psycopg2", "asyncpg"):
        backend = resolve_backend(f"postgresql+{driver}://app:secret@db/shop")
        assert backend.location == "postgresql://app@db/shop?store=default"
