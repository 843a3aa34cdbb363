"""LMDB. `sync` and `metasync` stay on: without either, a crash can undo the last commit."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

import lmdb

from benchmarks.engines.threaded import ThreadedStore


class LmdbStore(ThreadedStore):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.env = lmdb.open(str(directory), map_size=2**30, sync=True, metasync=True, meminit=False, max_spare_txns=1)

    def write(self, key: bytes, data: bytes) -> None:
        with self.env.begin(write=True) as transaction:
            transaction.put(key, data)

    def write_many(self, items: list[tuple[bytes, bytes]]) -> None:
        with self.env.begin(write=True) as transaction:
            transaction.cursor().putmulti(items)

    def read(self, key: bytes) -> bytes | None:
        with self.env.begin() as transaction:
            return transaction.get(key)

    def read_range(self, first: bytes, limit: int) -> list[bytes]:
        with self.env.begin() as transaction:
            cursor = transaction.cursor()
            return list(islice(cursor.iternext(keys=False), limit)) if cursor.set_range(first) else []

    def modify(self, key: bytes, change: Callable[[bytes], bytes]) -> None:
        with self.env.begin(write=True) as transaction:
            transaction.put(key, change(transaction.get(key)))

    def close(self) -> None:
        self.env.close()


open_store = LmdbStore
