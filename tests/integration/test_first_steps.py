"""A new user's experience: the base install, other platforms, and common mistakes."""

import functools
import gc
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

import feltdb_async
from feltdb_async import InvalidRequestError, open_db
from feltdb_async.work import Queue

pytestmark = pytest.mark.anyio

PACKAGE = Path(feltdb_async.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if path.stem != "__main__"
)
OPTIONAL = [
    *("aiofiles", "click", "httptools", "httpx", "prometheus_client", "psycopg"),
    *("pydantic", "pydantic_core", "pytest", "rich", "starlette", "trio", "uvicorn"),
]


@dataclass
class Email:
    to: str


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        yield db


def run_program(program, *arguments, missing=(), cwd=None):
    program = f"import sys\nsys.modules.update(dict.fromkeys({list(missing)}))\n{program}"
    run = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=cwd)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_importing_loads_no_optional_package():
    program = """
import feltdb_async, feltdb_async.cli, feltdb_async.http, feltdb_async.sync, feltdb_async.testing, feltdb_async.work
print(*sys.modules)
"""
    loaded = set(run_program(program).split())
    assert "cbor2" in loaded
    assert loaded.isdisjoint(OPTIONAL)


def test_local_stores_and_queues_need_no_extra(tmp_path):
    program = """
import asyncio
from feltdb_async import open_db
from feltdb_async.work import Queue

async def main():
    for target in ("memory://", "./data", "sqlite:///app.db"):
        async with open_db(target) as db:
            await Queue(db, "emails").enqueue("sent")
            print((await Queue(db, "emails").claim()).payload)

asyncio.run(main())
"""
    assert run_program(program, missing=[*OPTIONAL, "_ctypes"], cwd=tmp_path).split() == ["sent"] * 3


@pytest.mark.parametrize(
    ("extra", "missing", "use"),
    [
        ("models", OPTIONAL, "await Queue(await open_db('memory://'), 'q', model=dict).enqueue({})"),
        ("postgres", OPTIONAL, "from feltdb_async import Postgres"),
        ("remote", OPTIONAL, "await open_db('http://unused.invalid')"),
        ("server", OPTIONAL, "from feltdb_async.http import create_app"),
        ("testing", OPTIONAL, "from feltdb_async.testing import BackendContract"),
        *[("cli", [name], "from feltdb_async.cli import main; main()") for name in ("aiofiles", "click", "rich")],
    ],
)
def test_missing_extra_error_quotes_the_requirement(extra, missing, use):
    program = f"""
import asyncio
from feltdb_async import ContractUnsupportedError, open_db
from feltdb_async.work import Queue

async def use():
    try:
        {use}
    except (ContractUnsupportedError, SystemExit) as error:
        print(error)

asyncio.run(use())
"""
    assert f'"feltdb-async[{extra}]"' in run_program(program, missing=missing)


# The standard library and the dependencies need the real platform, so they are imported first. Then only the
# package is imported again, without the features that the simulated platform lacks.
AS_ON_ANOTHER_PLATFORM = """
import errno, importlib, os, select, signal, socket, types

platform, *modules = sys.argv[1:]
for name in modules:
    importlib.import_module(name)
for name in modules:
    del sys.modules[name]

def remove(module, *prefixes):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)

remove(os, "fdatasync", "posix_f", "sched_", "pipe2", "eventfd", "memfd", "O_DIRECT", "O_TMPFILE", "O_NOATIME")
remove(select, "epoll")
remove(socket, "TCP_KEEPIDLE", "TCP_USER_TIMEOUT", "TCP_QUICKACK", "TCP_CORK")
if platform == "win32":
    remove(os, "fork", "register_at_fork", "pread", "pwrite", "readv", "writev", "fch", "chown", "statvfs", "uname")
    remove(os, "getuid", "geteuid", "getgid", "killpg", "setsid", "sysconf", "O_CLOEXEC", "O_NO", "O_SYNC", "O_DSYNC")
    remove(select, "poll")
    remove(signal, "SIGKILL", "SIGHUP", "SIGPIPE", "SIGALRM", "SIGUSR", "SIGCHLD", "SIGQUIT", "pthread_")
    remove(socket, "AF_UNIX", "SO_REUSEPORT", "MSG_DONTWAIT")
    sys.modules.update(dict.fromkeys(["fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios"]))
    os.O_BINARY = 0
    names = dict.fromkeys(["LOCK_EX", "LOCK_NB", "LOCK_SH", "AlreadyLocked", "lock", "unlock"])
    sys.modules["portalocker"] = types.SimpleNamespace(**names)
sys.platform = platform
for name in modules:
    print(importlib.import_module(name).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Simulates other platforms by removing Linux features.")
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_every_module_imports_without_what_another_platform_lacks(platform):
    assert run_program(AS_ON_ANOTHER_PLATFORM, platform, *MODULES).split() == MODULES


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("open_db", lambda db: open_db("memory://")),
        ("db.snapshot", lambda db: db.snapshot()),
        ("db.watch", lambda db: db.watch("now")),
    ],
)
async def test_missing_await_error_names_the_call(db, name, call):
    opener = call(db)
    with pytest.raises(AttributeError, match=f"await {name}"):
        opener.collection("users")
    with pytest.warns(RuntimeWarning, match=f"'{name}' was never awaited"):
        del opener
        gc.collect()
    with pytest.raises(TypeError, match=f"async with {name}"), call(db):
        pass
    with pytest.raises(TypeError, match=f"async with {name}"):
        aiter(call(db))


async def test_uncommitted_transaction_warns(db):
    tx = db.transaction()
    tx.put("users", "ada", {})
    with pytest.warns(RuntimeWarning, match="never committed"):
        del tx
    assert await db.revision() == 0


async def test_finished_or_empty_transaction_does_not_warn(db):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        db.transaction()
        with pytest.raises(InvalidRequestError):
            db.transaction(7)
        with pytest.raises(KeyError):
            async with db.transaction() as tx:
                tx.put("users", "ada", {})
                raise KeyError
        tx = db.transaction()
        tx.put("users", "ada", {})
        await tx.commit()
        del tx
        gc.collect()
    assert caught == []


async def test_unsupported_transaction_method_error_names_alternative(db):
    with pytest.raises(AttributeError, match=r"db\.transact\(fn\)"):
        db.transaction().get("users", "ada")
    with pytest.raises(AttributeError, match="Raise out of"):
        db.transaction().rollback()


async def test_record_or_dict_passed_as_model_error_names_expected_type(db):
    emails = db.collection("emails", Email)
    record = await emails.put("1", Email("ada"))
    with pytest.raises(AttributeError, match=r"in its \.value"):
        print(record.to)
    with pytest.raises(InvalidRequestError, match=r"record's \.value"):
        await emails.put("1", record)
    with pytest.raises(InvalidRequestError, match="an instance of Email"):
        await emails.put("1", {"to": "ada"})


@pytest.mark.parametrize("target", ["localhost:7700", "127.0.0.1:7700", "[::1]:7700", "db.invalid:5432/shop"])
async def test_address_without_scheme_creates_no_directory(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidRequestError, match="host and a port"):
        await open_db(target)
    assert list(tmp_path.iterdir()) == []


async def test_staging_a_job_needs_a_transaction(db):
    emails = Queue(db, "emails")
    with pytest.raises(InvalidRequestError, match="must be a transaction"):
        emails.stage(db, "hello")
    await emails.enqueue("hello")
    with pytest.raises(InvalidRequestError, match="must be a transaction"):
        (await emails.claim()).stage_complete(db)


async def handler_without_parameters():
    pass


@pytest.mark.parametrize("handler", [None, handler_without_parameters, lambda job: "not async"])
async def test_invalid_handler_stops_worker_and_counts_no_attempt(db, handler):
    emails = Queue(db, "emails")
    ids = [await emails.enqueue(number, max_attempts=1) for number in range(3)]
    with anyio.fail_after(30), pytest.raises(InvalidRequestError, match=r"async def handler\(job\)"):
        await emails.run(handler)
    jobs = [await emails.get(id) for id in ids]
    assert [(job.state, job.attempt) for job in jobs] == [("ready", 0)] * 3


async def test_run_accepts_wrapped_handler(db):
    emails = Queue(db, "emails")
    await emails.enqueue("hello")
    sent = []

    async def send(outbox, job):
        outbox.append(job.payload)
        worker.cancel()

    @functools.wraps(send)
    def with_outbox(job):
        return send(sent, job)

    with anyio.fail_after(30), anyio.CancelScope() as worker:
        await emails.run(with_outbox)
    assert sent == ["hello"]


@pytest.mark.parametrize("target", ["~/shop", "sqlite:///~/shop"])
async def test_tilde_expands_to_home_directory(target, tmp_path, monkeypatch):
    for name in "home", "elsewhere":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    async with open_db(target) as db:
        assert db.deployment.location == str(tmp_path / "home" / "shop")
    assert list((tmp_path / "elsewhere").iterdir()) == []


async def test_model_in_untyped_collection_error_names_model_parameter():
    @dataclass
    class Lamp:
        watts: int

    async with open_db("memory://") as db:
        with pytest.raises(InvalidRequestError, match=r"not \S+\.Lamp\. A model needs db\.collection\(name, model="):
            await db.collection("lamps").put("a", Lamp(40))
