"""Every Python example in the README and the manual runs. Some pages need a server first, or a caller afterwards."""

import os
import re
import runpy
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import pytest

from feltdb_async import open_db
from feltdb_async.http import Keys
from feltdb_async.sync import SyncClient, SyncServer, Table
from tests.support import postgres
from tests.support.doc_examples import ROOT, Examples, list_example_pages

pytestmark = pytest.mark.anyio

SYNC_FACTORY = """
from feltdb_async.sync import OwnerPolicy, SyncServer, Table

async def todos(db):
    tables = [Table("todos", bucket="owner", attachments=("photo",))]
    return await SyncServer.open(db, tables=tables, policy=OwnerPolicy("owner"))
"""


@pytest.fixture
async def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_db("./main") as db:
        yield db


async def create_key(target, scope):
    async with open_db(target) as db:
        return await Keys(db).create("ada", [scope])


@contextmanager
def run_serve_command(*arguments):
    command = [sys.executable, "-m", "feltdb_async.cli", "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.fullmatch(r"Serving at (\S+)\n", process.stderr.readline())[1]
        finally:
            process.kill()


@asynccontextmanager
async def open_app_client(app):
    transport = httpx.ASGITransport(app)
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=transport, base_url="http://app") as http:
        yield http


async def run_web(examples, monkeypatch):
    await examples.run()
    async with open_app_client(examples.names["app"]) as http:
        for key, count in [("a", 1), ("a", 1), ("b", 2)]:
            assert (await http.post("/users/ada/visits", headers={"Idempotency-Key": key})).json() == {"count": count}
        assert (await http.get("/users/ada/visits")).json() == {"count": 2}
        response = await http.post("/users/ada/visits", headers={"Idempotency-Key": "k" * 2000})
        assert (response.status_code, response.json()) == (400, {"code": "INVALID_REQUEST"})


async def run_server(examples, monkeypatch):
    monkeypatch.setenv("FELTDB_TOKEN", token := await create_key("./data", "write:orders"))
    with run_serve_command("./data") as examples.placeholders["http://127.0.0.1:7700"]:
        await examples.run()
    async with open_app_client(examples.names["app"]) as http:
        order = await http.get("/db/v1/collections/orders/records/o-1", headers={"Authorization": f"Bearer {token}"})
        assert order.json()["value"] == {"total": 12}


async def run_sync(examples, monkeypatch):
    monkeypatch.setenv("FELTDB_TOKEN", await create_key("./data", "sync"))
    Path("served.py").write_text(SYNC_FACTORY)
    with run_serve_command("./data", "--sync=served:todos") as examples.placeholders["https://db.example.com"]:
        await examples.run()
    async with open_db("memory://") as board, open_db("memory://") as local:
        server = await SyncServer.open(board, tables=[Table("notes")], policy=examples.names["Noticeboard"]())
        client = await SyncClient.open(local, server.connect("ada"), tables=[Table("notes")])
        await client.collection("notes").insert("plain", {"owner": "ada"})
        await client.collection("notes").insert("approved", {"owner": "ada", "approved": True})
        await client.sync()
        assert [note.id async for note in board.collection("notes").iterate()] == ["plain"]


async def run_postgres(examples, monkeypatch):
    if not postgres.find_programs():
        (pytest.fail if os.environ.get("FELTDB_REQUIRE_POSTGRES") else pytest.skip)(postgres.MISSING_SERVER_REASON)
    with postgres.Server() as server:
        examples.placeholders["postgresql://shop:secret@db.example.com/app?store=orders"] = server.url("orders")
        await examples.run()


async def run_testing(examples, monkeypatch):
    await examples.run()
    tests = [test for name, test in examples.names.items() if name.startswith("test_")]
    assert tests
    for test in tests:
        await test()


async def run_write_a_backend(examples, monkeypatch):
    """The page shows parts of the plugin, which is registered here as an installer would."""
    if sys.version_info >= (3, 15):
        pytest.importorskip("rocksdict", reason="rocksdict has no build for Python 3.15")
    examples.names |= runpy.run_path(ROOT / "examples/feltdb-rocksdb/feltdb_rocksdb.py")
    await examples.run()
    plugin = type(sys)("plugin_on_the_page")
    plugin.from_url = examples.names["from_url"]
    monkeypatch.setitem(sys.modules, plugin.__name__, plugin)
    (installed := Path("plugin-1.dist-info")).mkdir()
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[feltdb_async.backends]\nrocksdb = {plugin.__name__}:from_url\n")
    monkeypatch.syspath_prepend(Path.cwd())

    make_backend = examples.names["TestRocksDB"].make_backend.__wrapped__(None, Path.cwd())
    async with open_db(make_backend()) as db:
        await db.collection("users").put("ada", {})
        await db.compact()
    async with open_db("rocksdb:///store") as db:
        assert [user.id async for user in db.collection("users").iterate()] == ["ada"]


async def run_write_an_async_backend(examples, monkeypatch):
    await examples.run()
    backend = examples.names["ObjectStoreBackend"](examples.names["DirectoryBucket"]("bucket"))
    async with open_db(backend, create=False) as db:
        assert (await db.collection("users").get("ada")).value == {"name": "Ada"}


PAGE_RUNNERS = {
    "web.md": run_web,
    "server.md": run_server,
    "sync.md": run_sync,
    "postgres.md": run_postgres,
    "testing.md": run_testing,
    "write-a-backend.md": run_write_a_backend,
    "write-an-async-backend.md": run_write_an_async_backend,
}


@pytest.mark.parametrize("page", list_example_pages(), ids=lambda page: page.relative_to(ROOT).as_posix())
async def test_the_examples_of_a_page_run(page, db, monkeypatch):
    examples = Examples(page, db)
    await (PAGE_RUNNERS[page.name](examples, monkeypatch) if page.name in PAGE_RUNNERS else examples.run())
    assert examples.never_called == set()


@pytest.mark.parametrize(("page_name", "block_count"), [("write-a-backend.md", 5), ("write-an-async-backend.md", 1)])
def test_the_backend_guides_show_the_tested_code(page_name, block_count):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    blocks = re.findall(r'^```\w+ title="(.+)"\n((?s:.*?))^```', text, re.MULTILINE)
    assert len(blocks) == block_count
    for path, code in blocks:
        # The lookahead rejects a block that omits the end of a class or function.
        source = "\n" + (ROOT / path).read_text(encoding="utf-8") + "\n"
        assert re.search(rf"\n{re.escape(code)}\n+(?![\n ])", source), f"{page_name} differs from {path}."


@pytest.mark.parametrize(
    ("example", "error"),
    [
        ("assert await db.collections() == ['users']", AssertionError),
        ("import asyncio\nasyncio.run(db.revision())", AssertionError),
        ("address = 'https://db.example.com'", KeyError),
    ],
    ids=["failing assertion", "incomplete program", "address without a placeholder"],
)
async def test_a_broken_example_fails(db, example, error):
    (page := Path("page.md")).write_text(f"```python\n{example}\n```\n")
    with pytest.raises(error):
        await Examples(page, db).run()


async def test_uncalled_function_is_reported(db):
    (page := Path("page.md")).write_text("```python\ndef used(): ...\ndef unused(): ...\nused()\n```\n")
    await (examples := Examples(page, db)).run()
    assert examples.never_called == {"unused, line 3"}
