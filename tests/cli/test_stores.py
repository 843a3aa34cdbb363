import json
import subprocess
import sys

import anyio
import pytest

from tests.api.test_salvage import create_corrupt_store
from tests.formats import sample


@pytest.fixture
def run_command(tmp_path):
    def run_command(*arguments, input=b"", expected_code=None):
        command = [sys.executable, "-m", "feltdb_async.cli", *arguments]
        result = subprocess.run(command, input=input, capture_output=True, cwd=tmp_path, timeout=60, check=False)
        if expected_code:
            assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
            assert result.stderr.startswith(expected_code.encode())
        else:
            assert (result.returncode, result.stderr) == (0, b"")
        return result.stdout

    return run_command


def test_dump_restore_and_copy_preserve_store(run_command, tmp_path):
    def parse_stable_items(dump):
        """Omit what changes when a store is opened: its time, and the session that expires."""
        header, *items, _ = map(json.loads, dump.splitlines())
        stable_items = [item for item in items if item["type"] != "commits" and item.get("collection") != "sessions"]
        return header | {"time": None, "revision": None}, stable_items

    anyio.run(sample.write_sample, tmp_path / "a")
    run_command("dump", "a", "a.dump")
    run_command("dump", "a", "a.dump", expected_code="INVALID_REQUEST")
    dump = (tmp_path / "a.dump").read_bytes()
    run_command("restore", "b", "a.dump")
    run_command(
        "restore", "sqlite:///c.db", "-", input=b"\xef\xbb\xbf" + run_command("dump", "b").replace(b"\n", b"\r\n")
    )
    run_command("copy", "sqlite:///c.db", "d")
    assert (tmp_path / "d").is_dir()
    assert parse_stable_items(run_command("dump", "d", "-")) == parse_stable_items(dump)
    assert len(parse_stable_items(dump)[1]) > len(sample.VALUES)
    run_command("copy", "a", "d", expected_code="INVALID_REQUEST")
    run_command("restore", "e", input=dump[:-40], expected_code="INVALID_REQUEST")
    edited = dump.replace(b'"time":{"$felt.datetime":"2', b'"time":{"$felt.datetime":"1')
    run_command("restore", "e", input=edited, expected_code="INVALID_REQUEST")
    run_command("restore", "e", "--allow-edits", input=edited)


@pytest.mark.parametrize("command", ["dump", "copy", "salvage"])
def test_missing_source_creates_nothing(run_command, tmp_path, command):
    run_command(command, "typo", "new", expected_code="NOT_FOUND")
    assert list(tmp_path.iterdir()) == []


def test_salvage_reports_lost_revisions_and_quarantined_records(run_command, tmp_path):
    anyio.run(create_corrupt_store, tmp_path / "old")
    run_command("dump", "old", expected_code="STORE_CORRUPT")
    output = run_command("salvage", "old", "new")
    assert b"revisions 2 to 2" in output
    assert b"Moved users/a to set_aside_" in output
