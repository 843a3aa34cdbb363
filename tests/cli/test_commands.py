import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import date

import pytest

from feltdb_async import from_json, open_db
from feltdb_async.testing import ManualClock
from feltdb_async.work import Queue, queue_names

pytestmark = pytest.mark.anyio

COMMAND = [sys.executable, "-m", "feltdb_async.cli"]
CONTROL_CHARACTERS = "\x1b]0;title\x07\x9b31m\u202e\u2066\x7f"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


def run_command(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, encoding="utf-8", timeout=60)


def run_for_rows(*arguments):
    result = run_command(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return [from_json(line) for line in result.stdout.splitlines()]


def run_for_error(*arguments):
    result = run_command(*arguments)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    return line


def run_on_terminal(*arguments):
    controller_fd, terminal_fd = pytest.importorskip("pty").openpty()
    environment = os.environ | {"TERM": "dumb", "PYTHONUTF8": "1"}
    with subprocess.Popen([*COMMAND, *arguments], stdout=terminal_fd, env=environment) as process:
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):
            while chunk := os.read(controller_fd, 65536):
                output += chunk
        os.close(controller_fd)
    assert process.returncode == 0
    return output.decode()


def test_put_get_and_delete_round_trip_and_check_version(store):
    [written] = run_for_rows("put", store, "users", "ada", '{"born": {"$felt.date": "1815-12-10"}}')
    assert written["value"] == {"born": date(1815, 12, 10)}
    assert run_for_error("delete", store, "users", "ada", "--if-version", "7").startswith("PRECONDITION_FAILED: ")
    assert run_for_rows("get", store, "users", "ada", "--token", "unused") == [written]
    assert run_for_rows("delete", store, "users", "ada") == [{"id": "ada", "deleted": True}]
    assert run_for_error("get", store, "users", "ada").startswith("NOT_FOUND: ")


async def test_query_and_maintenance_commands_run_on_shared_store(store, tmp_path):
    async with open_db(store, access="shared") as db:
        for id, country, age in ("ada", "GB", 36), ("bob", "DE", 17), ("eve", "DE", 52):
            await db.collection("users").put(id, {"country": country, "age": age})
        index = {"fields": ["country", "-age"], "unique": False}
        assert run_for_rows("index", "create", store, "users", "--", "country", "-age") == [index]
        query = "query", store, "users", "-w", "country", "==", "DE", "--order-by", "-age"
        assert [row["id"] for row in run_for_rows(*query, "--limit", "1")] == ["eve"]
        assert run_for_rows(*query, "--plan")[0]["index"] == index
        assert run_for_rows("info", store)[0]["collections"] == [{"name": "users", "records": 3, "indexes": [index]}]
        assert run_for_rows("compact", store)[0]["bytes_after"] > 0
        assert run_for_rows("backup", store, str(tmp_path / "copy")) == [{"revision": await db.revision()}]
    [verification] = run_for_rows("verify", str(tmp_path / "copy"))
    assert list(verification) == ["sound", "revision", "records", "index_entries", "logged_commits", "receipts"]
    assert verification["records"] == 3


async def test_reset_time_corrects_the_store_time_that_other_commands_warn_about(store):
    async with open_db(store, clock=ManualClock(time.time() + 365 * 86_400)) as db:
        await db.collection("users").put("ada", {})
    reset = run_command("reset-time", store)
    assert "ahead of the clock" in reset.stderr
    assert from_json(reset.stdout)["seconds_set_back"] == pytest.approx(365 * 86_400, abs=120)
    assert run_for_rows("reset-time", store)[0]["seconds_set_back"] == 0


async def test_exclusively_open_store_rejects_write_command_and_allows_read(store):
    async with open_db(store):
        assert "open exclusively" in run_for_error("compact", store)
        assert run_for_rows("info", store)[0]["revision"] == 0


def test_read_command_creates_no_store_and_usage_error_is_one_line(store):
    assert store in run_for_error("info", store)
    assert run_for_error("get", store).startswith("INVALID_REQUEST: Missing argument")
    assert not os.path.exists(store)


async def test_jobs_are_counted_listed_and_retried(store):
    async with open_db(store, access="shared") as db:
        mail = Queue(db, "mail")
        id = await mail.enqueue({"to": "ada"})
        await mail.cancel(id)
        await Queue(db, "mail.bulk").enqueue(1)
        await db.collection("users").put("ada", {})
        assert await queue_names(db) == ["mail", "mail.bulk"]
        assert [(row["queue"], row["cancelled"]) for row in run_for_rows("jobs", "counts", store)] == [
            ("mail", 1),
            ("mail.bulk", 0),
        ]
        [job] = run_for_rows("jobs", "list", store, "mail")
        assert job["payload"] == {"to": "ada"}
        assert (
            " ".join(job) == "id state payload priority attempt max_attempts at checkpoint result error payload_error"
        )
        run_for_rows("jobs", "retry", store, "mail", id)
        assert (await mail.get(id)).state == "ready"


async def test_table_and_json_output_escape_control_characters(store):
    value = {CONTROL_CHARACTERS: CONTROL_CHARACTERS}
    async with open_db(store) as db:
        await db.collection("notes").put("[red]é\u202e", value)
    table, lines = run_on_terminal("query", store, "notes"), run_on_terminal("query", store, "notes", "--json")
    assert table.split()[:3] == ["id", "version", "value"]
    assert "[red]é\\u202e" in table
    assert json.loads(lines)["value"] == value
    assert (table + lines).replace("\r\n", "").isprintable()


@pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX pipes and signals.")
@pytest.mark.parametrize("termination", ["closed pipe", "interrupt"])
async def test_watch_allows_concurrent_open_and_exits_without_error_output(store, termination):
    run_for_rows("put", store, "users", "ada", "{}")
    arguments = [*COMMAND, "watch", store, "--since", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        try:
            commit = json.loads(watcher.stdout.readline())
            assert list(commit) == ["revision", "at", "transaction_id", "principal", "changes"]
            assert list(commit["changes"][0]) == ["collection", "id", "op", "version", "before", "after"]
            assert commit["changes"][0]["id"] == "ada"
            async with open_db(store, access="shared") as db:
                await db.collection("users").put("bob", {})
                assert json.loads(watcher.stdout.readline())["changes"][0]["id"] == "bob"
                if termination == "interrupt":
                    watcher.send_signal(signal.SIGINT)
                else:
                    watcher.stdout.close()
                    await db.collection("users").put("eve", {})
            assert watcher.wait(30) == (130 if termination == "interrupt" else 141)
            assert watcher.stderr.read() == b""
        finally:
            watcher.kill()


async def test_field_is_a_path_or_a_json_list_of_literal_names(store):
    async with open_db(store) as db:
        await db.collection("c").put("nested", {"a": [{"b": 1}]})
        await db.collection("c").put("literal", {"a.b": 1})
    assert run_for_rows("index", "create", store, "c", "--", '-["a.b"]')[0]["fields"] == [{"descending": ["a.b"]}]
    assert [row["id"] for row in run_for_rows("query", store, "c", "-w", "a.b", "==", "1")] == ["nested"]
    assert [row["id"] for row in run_for_rows("query", store, "c", "-w", '["a.b"]', "==", "1")] == ["literal"]
