"""Tests of blob storage."""

import random

import anyio
import pytest
from blake3 import blake3

from feltdb_async import Database, NotFoundError
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen
from feltdb_async.work import Blob, Content

MIB = 1024 * 1024


class ContentContract(ContractBase):
    async def test_blob_persists_across_reopen_and_supports_range_reads(self, db: Database, reopen: Reopen) -> None:
        data = random.Random(1).randbytes(MIB + 10)
        blob = await Content(db).put(data)
        assert blob == Blob(blake3(data).hexdigest(), len(data), 1)
        content = Content(await reopen())
        assert [listed async for listed in content.list()] == [blob]
        assert await content.read(blob.hash) == data
        assert await content.read(blob.hash, MIB - 3, MIB + 3) == data[MIB - 3 : MIB + 3]

    async def test_racing_puts_each_take_a_reference_to_one_blob(self, db: Database) -> None:
        content, hash = Content(db), blake3(b"same").hexdigest()
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(content.put, b"same")
        assert [await content.release(hash) for _ in range(3)] == [2, 1, 0]
        with pytest.raises(NotFoundError):
            await content.read(hash)
