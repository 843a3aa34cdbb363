import json
import subprocess
import sys
from contextlib import contextmanager

import anyio
import httpx
import pytest

from feltdb_async import open_db

COMMAND = [sys.executable, "-m", "feltdb_async.cli"]


def run_command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=60)


def run_for_output(*arguments):
    result = run_command(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def start_server(store, port=0):
    command = [*COMMAND, "serve", str(store), f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stderr.readline().split()[-1]
        finally:
            server.kill()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def token(store):
    (token,) = run_for_output("keys", "create", store, "--principal=me", "--scope=admin").splitlines()
    return token


def test_keys_are_created_listed_and_revoked_over_http(store, token):
    with start_server(store) as (_, url):
        other = run_for_output("keys", "create", url, "--principal=app", "--scope=write:a", "--token", token).strip()
        listed = run_for_output("keys", "list", url, "--token", token)
        assert other not in listed
        key = json.loads(listed.splitlines()[1])
        assert (key["principal"], key["scopes"]) == ("app", ["write:a"])
        run_for_output("put", url, "a", "x", '{"n": 1}', "--token", other)
        assert json.loads(run_for_output("get", url, "a", "x", "--token", other))["value"] == {"n": 1}
        run_for_output("keys", "revoke", url, key["id"], "--token", token)
        assert run_command("get", url, "a", "x", "--token", other).stderr.startswith("AUTHENTICATION_REQUIRED")


def test_invalid_scope_creates_no_store(store):
    assert "no scope" in run_command("keys", "create", store, "--principal=me", "--scope=root").stderr
    assert not store.exists()


def test_serve_reports_missing_keys_and_port_in_use(store):
    run_for_output("put", store, "a", "x", "{}")
    with start_server(store) as (server, url):
        assert "feltdb keys create" in server.stderr.readline()
        assert "Change --host or --port" in run_command("serve", store, "--port", url.rpartition(":")[2]).stderr


@pytest.mark.anyio
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch.")
async def test_sigterm_ends_streams_and_long_polls_cleanly_and_a_watch_resumes(store, token):
    seen = []

    async def read_next_change(feed):
        seen.append((await anext(feed)).changes[0].id)

    with start_server(store) as (server, url), httpx.Client(trust_env=False) as http:
        async with open_db(url, token=token) as db, db.watch("now") as feed, anyio.create_task_group() as group:
            group.start_soon(read_next_change, feed)
            await anyio.sleep(0.2)
            with http.stream("GET", f"{url}/v1/feed", headers={"Authorization": f"Bearer {token}"}) as events:
                server.terminate()
                assert events.read().startswith(b"id: ")
            assert (server.communicate(timeout=30), server.returncode) == (("", ""), 0)
            with start_server(store, url.rpartition(":")[2]):
                await db.collection("a").put("after", {})
                with anyio.fail_after(30):
                    while not seen:
                        await anyio.sleep(0.01)
    assert seen == ["after"]
