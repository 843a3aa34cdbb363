"""RocksDB through rocksdict, in raw mode. By default it does not flush its log, so `sync` is set."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from rocksdict import Options, Rdict, WriteBatch, WriteOptions

from benchmarks.engines.threaded import ThreadedStore


class RocksStore(ThreadedStore):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.write_options = WriteOptions()
        self.write_options.sync = True
        self.db = Rdict(str(directory), Options(raw_mode=True))
        self.db.set_write_options(self.write_options)

    def write(self, key: bytes, data: bytes) -> None:
        self.db[key] = data

    def write_many(self, items: list[tuple[bytes, bytes]]) -> None:
        batch = WriteBatch(raw_mode=True)
        for key, data in items:
            batch.put(key, data)
        self.db.write(batch, self.write_options)

    def read(self, key: bytes) -> bytes | None:
        return self.db.get(key)

    def read_range(self, first: bytes, limit: int) -> list[bytes]:
        return list(islice(self.db.values(from_key=first), limit))

    def modify(self, key: bytes, change: Callable[[bytes], bytes]) -> None:
        # rocksdict has no transactions. This is atomic because one thread makes every call.
        self.db[key] = change(self.db[key])

    def close(self) -> None:
        self.db.close()


open_store = RocksStore
