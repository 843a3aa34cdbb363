"""diskcache, with eviction off. Its default, synchronous=NORMAL, does not flush a commit."""

from collections.abc import Callable
from pathlib import Path

from diskcache import Cache

from benchmarks.engines.threaded import ThreadedStore

SYNCHRONOUS_FULL = 2


class DiskcacheStore(ThreadedStore):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.cache = Cache(
            str(directory),
            eviction_policy="none",
            cull_limit=0,
            sqlite_synchronous=SYNCHRONOUS_FULL,
            sqlite_fullfsync=1,
        )
        self.cache.close()  # Connections are per thread. The worker opens its own.

    def write(self, key: bytes, data: bytes) -> None:
        self.cache.set(key, data, retry=True)

    def write_many(self, items: list[tuple[bytes, bytes]]) -> None:
        with self.cache.transact():
            for key, data in items:
                self.cache.set(key, data)

    def read(self, key: bytes) -> bytes | None:
        return self.cache.get(key)

    def modify(self, key: bytes, change: Callable[[bytes], bytes]) -> None:
        with self.cache.transact(retry=True):
            self.cache.set(key, change(self.cache.get(key)))

    def close(self) -> None:
        self.cache.close()


open_store = DiskcacheStore
