import errno
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

from feltdb_async.backends.file import Disk, File


@contextmanager
def open_backend(path, access="exclusive", **options):
    store = File(path, **options)
    store.open(access)
    try:
        yield store
    finally:
        store.close()


def write_batch(store, batch):
    store.turn(lambda view: batch)


def read_contents(store):
    return dict(store.view().scan(b"", b"\xff" * 9, 10**9, False))


def read_stored(path):
    with open_backend(path) as store:
        return read_contents(store)


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def write_files(path, image):
    path.mkdir(exist_ok=True)
    for file in path.iterdir():
        file.unlink()
    for name, data in image.items():
        (path / name).write_bytes(data)


def flip_bits(data, offset, bits=0xFF):
    return data[:offset] + bytes([data[offset] ^ bits]) + data[offset + 1 :]


def find_journal(path):
    (file,) = path.glob("journal-*")
    return file


def start_python(code, *arguments):
    prelude = "import os, sys\nfrom feltdb_async.backends.file import Disk, File\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


class RecordingDisk(Disk):
    """The real disk. It appends each modifying call to `calls`, after calling `before(name)`, which may raise."""

    def __init__(self):
        self.calls = []
        self.before = lambda name: None

    def fail(self, name, code=errno.EIO, *, skip=0, times=1):
        outcomes = iter([False] * skip + [True] * times)

        def before(called):
            if called == name and next(outcomes, False):
                raise OSError(code, os.strerror(code))

        self.before = before


def _make_recording_method(name):
    def method(self, *arguments, **options):
        self.before(name)
        self.calls.append(name)
        return getattr(Disk, name)(self, *arguments, **options)

    return method


for _name in ("create", "write", "flush", "flush_directory", "truncate", "rename", "remove"):
    setattr(RecordingDisk, _name, _make_recording_method(_name))
