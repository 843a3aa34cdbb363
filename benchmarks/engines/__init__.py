"""The stores under test. Each module's `open_store(directory)` is an async context manager for a `Store`."""

from contextlib import AbstractAsyncContextManager
from importlib import import_module
from pathlib import Path

from benchmarks.engines.base import Store

PEERS = ("aiosqlite", "apsw", "lmdb", "rocksdict", "diskcache")
ALWAYS_SHARED = ("lmdb", "diskcache")


def open_engine(engine: str, directory: Path, *, shared: bool = False) -> AbstractAsyncContextManager[Store]:
    """With `shared`, other processes can have the store open too."""
    # Imported on demand, so that a measuring process holds one library only.
    options = {"shared": True} if shared and engine not in ALWAYS_SHARED else {}
    if engine in PEERS:
        return import_module(f"benchmarks.engines.{engine}").open_store(directory, **options)
    return import_module("benchmarks.engines.feltdb").open_store(engine, directory, **options)
