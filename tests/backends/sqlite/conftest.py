import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from feltdb_async.backends.sqlite import SQLiteWAL

PRELUDE = """
import os, sys
from feltdb_async import errors
from feltdb_async.backends.sqlite import SQLiteWAL

path = sys.argv[1]

def open_store():
    store = SQLiteWAL(path)
    store.open("shared")
    return store

def put(store, batch):
    store.turn(lambda view: batch)

def increment(store):
    store.turn(lambda view: {b"n": b"%d" % (int(view.get([b"n"])[0] or 0) + 1)})
"""


@pytest.fixture
def path(tmp_path):
    directory = tmp_path / "store"
    directory.mkdir()
    return directory / "app.db"


@pytest.fixture
def open_store(path):
    """Return a function that opens a store, which is closed after the test."""
    stores = []

    def open_and_track(store_path=path, access="shared"):
        stores.append(SQLiteWAL(store_path))
        stores[-1].open(access)
        return stores[-1]

    yield open_and_track
    for store in stores:
        store.close()


@pytest.fixture
def start_program(path):
    """Return a function that starts a Python program, prefixed with `PRELUDE`."""
    processes = []

    def start(program, **environment):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), str(path)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, text=True, env=os.environ | environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_program(start_program):
    """Return a function that runs such a program to completion and returns the words that it printed."""

    def run(program, **environment):
        process = start_program(program, **environment)
        output, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        assert "Traceback" not in errors, errors
        return output.split()

    return run


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library_path = tmp_path_factory.mktemp("faults") / "faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library_path, Path(__file__).with_name("faults.c")], check=True)
    return str(library_path)
