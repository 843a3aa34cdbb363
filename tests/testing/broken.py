"""A minimal correct backend, and variants that each violate one rule."""

import asyncio
import hashlib
import os
import pickle
import socket
import threading
from contextlib import closing
from itertools import batched

import anyio.lowlevel

from feltdb_async import Memory
from feltdb_async.backends import BlockingBackend, View
from feltdb_async.backends.file_lock import FileLock, acquire_access_lock
from feltdb_async.errors import LocalStateLockedError
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend


class DictView(View):
    def __init__(self, pairs):
        self.pairs = pairs

    def get(self, keys):
        return [self.pairs.get(key) for key in keys]

    def scan(self, start, stop, limit, reverse):
        return sorted((pair for pair in self.pairs.items() if start <= pair[0] < stop), reverse=reverse)[:limit]


class ValidBackend(BlockingBackend):
    """A pickled dict, replaced by each batch."""

    name = location = "pickled"
    durable = True
    access_modes = ("shared", "exclusive")

    def __init__(self, directory):
        self.directory = directory

    def open(self, access):
        self.access_lock = acquire_access_lock(self.directory / "access", access, self.location)

    def close(self):
        self.access_lock.close()

    def load(self):
        path = self.directory / "data"
        return pickle.loads(path.read_bytes()) if path.exists() else {}

    def view(self):
        return DictView(self.load())

    def store(self, batch):
        pairs = {key: value for key, value in (self.load() | batch).items() if value is not None}
        self.write_file(self.directory / "temporary", pickle.dumps(pairs))
        (self.directory / "temporary").replace(self.directory / "data")
        self.flush_path(self.directory)

    def write_file(self, path, data):
        path.write_bytes(data)
        self.flush_path(path)

    def flush_path(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    def turn(self, decide):
        with closing(FileLock(self.directory / "turn")) as lock, lock:
            with closing(self.open_turn_view()) as view:
                batch = decide(view)
            if batch:
                self.store(batch)

    def open_turn_view(self):
        return DictView(self.load())


class SingleReaderThread(ValidBackend):
    """A correct backend that depends on the engine's one reader thread, as one with a single read connection does."""

    def open(self, access):
        super().open(access)
        self.reader_threads = set()

    def view(self):
        self.reader_threads.add(threading.current_thread())
        assert len(self.reader_threads) == 1
        return super().view()


class SignedOrder(ValidBackend):
    def view(self):
        view = super().view()
        scan = view.scan
        view.scan = lambda *args: sorted(scan(*args), key=lambda pair: list(memoryview(pair[0]).cast("b")))
        return view


class InclusiveStop(ValidBackend):
    def view(self):
        view = super().view()
        scan = view.scan
        view.scan = lambda start, stop, *rest: scan(start, stop + b"\x00", *rest)
        return view


class EmptyDeletes(ValidBackend):
    def store(self, batch):
        super().store({key: value or None for key, value in batch.items()})


class HalfBatches(ValidBackend):
    def store(self, batch):
        super().store(dict(list(batch.items())[::2]))
        super().store(batch)


class LiveGet(ValidBackend):
    def view(self):
        view = super().view()
        view.get = lambda keys: DictView(self.load()).get(keys)
        return view


class UnlockedDecide(ValidBackend):
    def turn(self, decide):
        batch = decide(self.view())
        super().turn(lambda view: batch)


class NoAccessLock(ValidBackend):
    def open(self, access):
        super().open("shared")


class StoresOnClose(ValidBackend):
    def open(self, access):
        super().open(access)
        self.pairs = self.load()

    def view(self):
        return DictView(self.pairs)

    def turn(self, decide):
        self.pairs = self.pairs | decide(self.view())

    def close(self):
        self.store(self.pairs)
        super().close()


class SwallowsErrors(ValidBackend):
    def turn(self, decide):
        try:
            super().turn(decide)
        except LookupError:
            return


class ReadsWait(ValidBackend):
    def open(self, access):
        super().open(access)
        self.lock = threading.RLock()

    def view(self):
        with self.lock:
            return super().view()

    def turn(self, decide):
        with self.lock:
            super().turn(decide)


class LeaksWhenCancelled(AsyncBackendAdapter):
    def __init__(self, directory):
        super().__init__(FaultInjectingBackend())
        self.busy = False

    async def view(self):
        if self.busy:
            raise ConnectionError("another query is under way")
        self.busy = True
        view = await super().view()
        self.busy = False
        return view


class HashedKeyView(DictView):
    """Reads a store with keys of at most 511 bytes, as the manual advises."""

    PREFIX_BYTES = 479

    def __init__(self, pairs):
        super().__init__(pairs)
        self.store = DictView({self.encode_key(key): (key, value) for key, value in pairs.items()})

    def encode_key(self, key):
        return key if len(key) <= self.PREFIX_BYTES else key[: self.PREFIX_BYTES] + hashlib.sha256(key).digest()

    def read_groups(self, start, stop, limit, reverse):
        bounds = start[: self.PREFIX_BYTES], stop[: self.PREFIX_BYTES] + b"\xff" * 33
        return [pair for _, pair in self.store.scan(*bounds, None, reverse)]

    def scan(self, start, stop, limit, reverse):
        return DictView(dict(self.read_groups(start, stop, limit, reverse))).scan(start, stop, limit, reverse)


class HashedKeys(ValidBackend):
    """This backend is correct."""

    def view(self):
        return HashedKeyView(self.load())


class ScanOverride(ValidBackend):
    """A base class whose views scan through `scan_pairs`."""

    def view(self):
        view = super().view()
        scan = view.scan
        view.scan = lambda *arguments: self.scan_pairs(scan, *arguments)
        return view


class TruncatedForwardBound(ScanOverride):
    def scan_pairs(self, scan, start, stop, limit, reverse):
        pairs = scan(start if reverse else start[:511], stop, limit, reverse)
        return [pair for pair in pairs if pair[0] >= start]


class TruncatedReverseBound(ScanOverride):
    def scan_pairs(self, scan, start, stop, limit, reverse):
        return scan(start, stop[:511] if reverse else stop, limit, reverse)


class LiveReverseScan(ScanOverride):
    def scan_pairs(self, scan, start, stop, limit, reverse):
        return (DictView(self.load()).scan if reverse else scan)(start, stop, limit, reverse)


class BufferScan(ScanOverride):
    def scan_pairs(self, scan, *arguments):
        return [(key, memoryview(value)) for key, value in scan(*arguments)]


class CountedTombstones(ScanOverride):
    def store(self, batch):
        super().store({key: b"tombstone" if value is None else value for key, value in batch.items()})

    def scan_pairs(self, scan, *arguments):
        return [pair for pair in scan(*arguments) if pair[1] != b"tombstone"]


class ThreadBoundView(ScanOverride):
    def view(self):
        self.thread = threading.current_thread()
        return super().view()

    def scan_pairs(self, scan, *arguments):
        if threading.current_thread() is not self.thread:
            raise RuntimeError("the connection belongs to another thread")
        return scan(*arguments)


class Volatile(Memory):
    """A base class whose writes make no system call, so that a racing reader almost never runs during one."""

    def __init__(self, directory):
        super().__init__()


class SplitBatches(Volatile):
    def turn(self, decide):
        for chunk in batched(decide(self.view()).items(), 10_000, strict=False):
            super().turn(lambda view, chunk=chunk: dict(chunk))


class CappedScan(Volatile):
    def view(self):
        inner, view = super().view(), DictView({})
        view.get = inner.get
        view.scan = lambda start, stop, limit, reverse: inner.scan(start, stop, min(limit, 10_000), reverse)
        return view


class SeparateDeletes(Volatile):
    def turn(self, decide):
        batch = decide(self.view())
        super().turn(lambda view: {key: value for key, value in batch.items() if value is None})
        super().turn(lambda view: {key: value for key, value in batch.items() if value is not None})


class LockedChunks(Volatile):
    """Holds a lock that reads need, but only for one key at a time."""

    lock = threading.Lock()

    def get(self, keys):
        with self.lock:
            return super().get(keys)

    def turn(self, decide):
        for key, value in decide(self.view()).items():
            with self.lock:
                super().turn(lambda view, key=key, value=value: {key: value})


class RetainedViews(Volatile):
    def __init__(self, directory):
        super().__init__(directory)
        self.views = []

    def view(self):
        self.views.append(super().view())
        return self.views[-1]


class AsyncVolatile(AsyncBackendAdapter):
    def __init__(self, directory):
        super().__init__(FaultInjectingBackend())

    async def turn(self, decide):
        batch = await decide(await self.view())
        self.inner.turn(lambda view: batch)


class AsyncSeparateDeletes(AsyncVolatile):
    async def turn(self, decide):
        batch = await decide(await self.view())
        self.inner.turn(lambda view: {key: value for key, value in batch.items() if value is None})
        await anyio.lowlevel.checkpoint()
        self.inner.turn(lambda view: batch)


class SharedResponseBuffer(AsyncVolatile):
    async def get(self, keys):
        self.response = self.inner.get(keys)
        await anyio.lowlevel.checkpoint()
        return self.response


class AsyncioOnly(AsyncVolatile):
    """This backend is correct."""

    event_loops = ("asyncio",)

    async def open(self, access):
        await asyncio.sleep(0)


class LimitedViews(ValidBackend):
    """Has 126 reader slots, as LMDB does, and does not declare that."""

    def open(self, access):
        super().open(access)
        self.slots = threading.Semaphore(126)

    def acquire_slot(self):
        if not self.slots.acquire(blocking=False):
            raise RuntimeError("every reader slot is in use")

    def view(self):
        self.acquire_slot()
        view = DictView(self.load())
        view.close = self.slots.release
        return view

    def open_turn_view(self):
        return LimitedViews.view(self)

    def flush_path(self, path):
        """The rules that use this class write often, and none of them needs a flush."""


class DeclaredViewLimit(LimitedViews):
    """This backend's limit is correct."""

    max_views = 124


class NoSlotForTurn(LimitedViews):
    max_views = 126


class BlockingViewLimit(LimitedViews):
    def acquire_slot(self):
        self.slots.acquire()

    def open_turn_view(self):
        return DictView(self.load())


class UnreleasedViews(DeclaredViewLimit):
    def view(self):
        view = super().view()
        del view.close
        return view


class UnreleasedAfterError(DeclaredViewLimit):
    def turn(self, decide):
        view = self.view()
        self.store(decide(view))
        view.close()


class ViewDescriptorLeak(ValidBackend):
    def open(self, access):
        super().open(access)
        self.descriptors = []

    def view(self):
        self.descriptors.append(os.open(self.directory, os.O_RDONLY))
        return super().view()

    def close(self):
        while self.descriptors:
            os.close(self.descriptors.pop())
        super().close()


class DescriptorLeak(ValidBackend):
    def open(self, access):
        super().open(access)
        os.open(self.directory, os.O_RDONLY)


class FailedOpenLeak(ValidBackend):
    def open(self, access):
        descriptor = os.open(self.directory, os.O_RDONLY)
        super().open(access)
        os.close(descriptor)


class ThreadLeak(ValidBackend):
    def open(self, access):
        super().open(access)
        threading.Thread(target=threading.Event().wait, daemon=True).start()


class AlwaysMissing(ValidBackend):
    def is_missing(self):
        return not (self.directory / "another name").exists()


class CreatingIsMissing(ValidBackend):
    def is_missing(self):
        existed = (self.directory / "data").exists()
        self.store({})
        return not existed


class EmptyReadOnly(ValidBackend):
    def as_read_only(self):
        return Memory()


class ProcessLocalAccessLock(ValidBackend):
    locked_directories = set()  # noqa: RUF012

    def open(self, access):
        if self.directory in self.locked_directories:
            raise LocalStateLockedError("The store is open.")
        self.locked_directories.add(self.directory)

    def close(self):
        self.locked_directories.remove(self.directory)


class UnlockedSharedAccess(ValidBackend):
    def open(self, access):
        super().open(access)
        if access == "shared":
            self.access_lock.close()


class ProcessLocalTurn(ValidBackend):
    lock = threading.Lock()

    def turn(self, decide):
        with self.lock:
            batch = decide(self.view())
            super().turn(lambda view: batch)


class NoFlush(ValidBackend):
    def flush_path(self, path):
        pass


class FlushBeforeWrite(ValidBackend):
    def write_file(self, path, data):
        with path.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())  # The data is still in Python's buffer.


class UnflushedRename(ValidBackend):
    def flush_path(self, path):
        if path != self.directory:
            super().flush_path(path)


class UnflushedDeletes(ValidBackend):
    def store(self, batch):
        (ValidBackend if any(batch.values()) else NoFlush)(self.directory).store(batch)


class SynchronousWrites(ValidBackend):
    """This backend flushes correctly, without fsync."""

    def store(self, batch):
        descriptor = os.open(self.directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_DSYNC)
        os.write(descriptor, pickle.dumps(batch))
        os.close(descriptor)


class LocalServerClient(ValidBackend):
    """Sends its batches to a socket, so that a flush cannot be observed."""

    def store(self, batch):
        client, server = socket.socketpair()
        with client, server:
            client.sendall(pickle.dumps(batch))
