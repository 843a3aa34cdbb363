"""Fills a store up to a real limit, and checks each result. Usage: fill_disk.py LOOP KIND DIRECTORY LIMIT

With LIMIT "disk", DIRECTORY is a small dedicated file system. With "file", RLIMIT_FSIZE is lowered.
"""

import os
import resource
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import pytest

from feltdb_async import errors
from tests.support.stores import make_store_spec

STORAGE_ERRORS = (errors.StorageFullError, errors.StorageWriteFailedError)
ORIGINAL_LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)


@contextmanager
def limit_disk_space(directory, free_bytes):
    filler_path = directory / "filler"
    with filler_path.open("ab", buffering=0) as file:
        with suppress(OSError):
            while file.write(bytes(4096)):
                pass
        file.truncate(max(os.fstat(file.fileno()).st_size - free_bytes, 0))
    yield
    filler_path.unlink()


@contextmanager
def limit_file_size(directory, free_bytes):
    # SQLite's index of its WAL is a file of 32 KiB.
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(free_bytes, 32 * 1024), ORIGINAL_LIMITS[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, ORIGINAL_LIMITS)


class ExpectedState:
    """The writes that the store has acknowledged."""

    def __init__(self):
        self.values = {}

    async def add(self, db):
        id, value = f"{len(self.values):05}", {"data": bytes([len(self.values) % 256]) * 3000}
        tx = db.transaction(transaction_id=id)
        tx.insert("things", id, value)
        assert not (await tx.commit()).duplicate
        self.values[id] = value

    async def add_until_rejected(self, db):
        with pytest.raises(STORAGE_ERRORS) as caught:
            for _ in range(2000):
                await self.add(db)
        assert caught.value.committed is False

    async def check(self, db):
        assert {record.id: record.value async for record in db.collection("things").iterate()} == self.values
        await db.verify()


async def main(kind, directory, limit):
    store, expected = make_store_spec(kind, directory), ExpectedState()
    async with store.open() as db:
        for _ in range(150):
            await expected.add(db)
    with limit(directory, 0):
        async with store.open() as db:
            await expected.check(db)
            await expected.add_until_rejected(db)
    async with store.open() as db:
        with limit(directory, 700_000):
            await expected.add_until_rejected(db)
            await expected.check(db)
        with limit(directory, 100_000):
            files = set(directory.rglob("*"))
            with pytest.raises(STORAGE_ERRORS):
                await db.compact()
            assert set(directory.rglob("*")) == files
            await expected.check(db)
        await expected.add(db)
        with limit(directory, 0):
            await expected.add_until_rejected(db)
            await db.close()
            async with store.open() as reopened:
                await expected.check(reopened)
    async with store.open() as db:
        await expected.add(db)
        await db.compact()
        await expected.check(db)
    print("done")


loop, kind, directory, limit = sys.argv[1:]
anyio.run(main, kind, Path(directory), {"disk": limit_disk_space, "file": limit_file_size}[limit], backend=loop)
