"""A lock-free backend over an object store that has a conditional PUT."""

import os
import random
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import cbor2

from feltdb_async.backends import Access, AsyncBackend, AsyncView, Batch, MemTable
from feltdb_async.errors import CommitOutcomeUnknownError, JournalCorruptionError, StorageWriteFailedError

CONFLICT_TIMEOUT_SECONDS = 30


class ObjectStoreBackend(AsyncBackend):
    """Batch N is the object named N, so the writer that creates that object has committed."""

    name = "object-store"
    durable = True
    access_modes = ("shared",)
    poll_interval = 0.1

    def __init__(self, bucket: DirectoryBucket) -> None:
        self._bucket = bucket
        self.location, self.networked = bucket.location, bucket.networked

    async def is_missing(self) -> bool:
        return await self._bucket.get_object("0") is None

    async def open(self, access: Access) -> None:
        self._table = MemTable()

    async def close(self) -> None:
        del self._table

    async def view(self) -> AsyncView:
        await self._load_new_batches()
        return self._table.open_async_view()

    async def turn(self, decide: Callable[[AsyncView], Awaitable[Batch]]) -> None:
        deadline = anyio.current_time() + CONFLICT_TIMEOUT_SECONDS
        max_delay = 0.001
        while anyio.current_time() < deadline:
            await self._load_new_batches()
            # With no await between these two reads, the view holds exactly the batches below `index`.
            index, view = self._table.version, self._table.open_async_view()
            batch = await decide(view)
            if not batch or await self._try_commit(index, batch):
                return
            # Another writer created the object. This batch is stale, so decide again on a new view.
            await anyio.sleep(random.uniform(0, max_delay))
            max_delay = min(2 * max_delay, 0.02)
        raise StorageWriteFailedError(f"Every attempt in {CONFLICT_TIMEOUT_SECONDS} s conflicted with another writer.")

    async def _try_commit(self, index: int, batch: Batch) -> bool:
        data = cbor2.dumps([uuid.uuid4().bytes, batch])
        try:
            # A client that resends a PUT conflicts with its own object. The random id identifies that case.
            is_created = await self._bucket.put_object_if_absent(str(index), data)
            if not is_created and await self._bucket.get_object(str(index)) != data:
                return False
        except OSError as error:
            raise CommitOutcomeUnknownError(f"The PUT of object {index} had no result: {error!r}.") from error
        self._apply_batch(index, batch)
        return True

    async def _load_new_batches(self) -> None:
        while (data := await self._bucket.get_object(str(index := self._table.version))) is not None:
            try:
                _, batch = cbor2.loads(data)
            except (cbor2.CBORDecodeError, TypeError, ValueError) as error:
                raise JournalCorruptionError(f"Object {index} in {self.location} is not a batch.") from error
            self._apply_batch(index, batch)

    def _apply_batch(self, index: int, batch: Batch) -> None:
        # Another task may have applied it while this one waited for the bucket.
        if index == self._table.version:
            self._table.apply_batch(batch)


class DirectoryBucket:
    """A bucket in an existing POSIX directory. For S3, use GET, and PUT with `If-None-Match: *`."""

    networked = False

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory).absolute()
        self.location = str(self._directory)

    async def get_object(self, name: str) -> bytes | None:
        return await anyio.to_thread.run_sync(self._read_file, name)

    async def put_object_if_absent(self, name: str, data: bytes) -> bool:
        return await anyio.to_thread.run_sync(self._create_file, name, data)

    def _read_file(self, name: str) -> bytes | None:
        try:
            data = (self._directory / name).read_bytes()
        except FileNotFoundError:
            return None
        # Its writer may not have flushed the name yet, and a view must hold only durable batches.
        self._flush_directory()
        return data

    def _create_file(self, name: str, data: bytes) -> bool:
        with tempfile.NamedTemporaryFile(dir=self._directory) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            try:
                os.link(file.name, self._directory / name)
            except FileExistsError:
                return False
        self._flush_directory()
        return True

    def _flush_directory(self) -> None:
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
