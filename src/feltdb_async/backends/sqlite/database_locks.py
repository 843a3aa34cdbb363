"""Descriptors of the database and its -shm file, and the locks that this library holds through them.

SQLite uses POSIX locks, which a process loses whenever it closes any descriptor of the file, as copying the file does.
Another process would then consider itself alone, rebuild the -shm file and delete the WAL. So each handle repeats
SQLite's two long-lived locks as open file description locks, which only the handle itself can release.

For the same reason, a descriptor that was opened here is not closed while the process has another handle of that
database. It is unlocked and kept for reuse.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from feltdb_async.backends.descriptors import Descriptor, FileIdentity, get_identity, registry_lock
from feltdb_async.backends.fork import ForkLayer, register_fork_handlers
from feltdb_async.backends.range_locks import ByteRange, unlock_range

# The offsets are part of SQLite's file format. The last connection proves that it is the last by locking all 510
# shared bytes exclusively, and the first does the same with one byte of the -shm file.
_FIRST_SHARED_BYTE = 0x40000002
CONNECTED_RANGE = ByteRange(_FIRST_SHARED_BYTE, 509)
"""Locked in the database by every connection that uses the -shm file."""
OFFLINE_VIEW_RANGE = ByteRange(_FIRST_SHARED_BYTE + 509, 2)
"""Locked by a read-only handle that reads without the -shm file. It overlaps the shared bytes by one."""
OFFLINE_VIEW_PROBE_RANGE = ByteRange(_FIRST_SHARED_BYTE + 510, 1)
"""The part of `OFFLINE_VIEW_RANGE` that SQLite never locks."""
SHM_IN_USE_RANGE = ByteRange(128, 1)


@dataclass
class _Pool:
    user_count: int = 0
    idle_descriptors: list[Descriptor] = field(default_factory=list)


_pools: dict[FileIdentity, _Pool] = {}


class DatabaseDescriptors:
    """One handle's descriptors. Create this before the handle's first connection, and close it after the last."""

    def __init__(self, database_path: Path) -> None:
        self._descriptors: list[Descriptor] = []
        with registry_lock:
            self.identity = get_identity(os.stat(database_path))
            self._pool = _pools.setdefault(self.identity, _Pool())
            self._pool.user_count += 1
        try:
            self.database = self.open(database_path)
        except BaseException:
            self.close()
            raise

    def open(self, path: Path) -> Descriptor:
        """Open the file for reading."""
        identity = get_identity(os.stat(path))
        with registry_lock:
            idle_descriptors = self._pool.idle_descriptors
            descriptor = next((idle for idle in idle_descriptors if idle.get_identity() == identity), None)
            if descriptor:
                idle_descriptors.remove(descriptor)
            else:
                descriptor = Descriptor(lambda: os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)))
        self._descriptors.append(descriptor)
        return descriptor

    def unlock_all(self) -> None:
        for descriptor in self._descriptors:
            unlock_range(descriptor)

    def close(self) -> None:
        self.unlock_all()
        with registry_lock:
            pool = self._pool
            if _pools.get(self.identity) is not pool:
                return  # This is a forked child, whose descriptors are closed already.
            pool.idle_descriptors += self._descriptors
            pool.user_count -= 1
            if not pool.user_count:
                del _pools[self.identity]
            for descriptor in pool.idle_descriptors.copy():
                # Locks on a deleted file protect nothing.
                if not pool.user_count or not os.fstat(descriptor.number).st_nlink:
                    pool.idle_descriptors.remove(descriptor)
                    with suppress(OSError):
                        descriptor.close()


register_fork_handlers(ForkLayer.BACKEND, after_in_child=_pools.clear)
