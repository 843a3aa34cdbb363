"""The `Disk` of one simulated process, on a machine that can fail any call and kill the process."""

import errno
import os
from collections import Counter
from contextlib import suppress

from feltdb_async.backends.file import Disk
from feltdb_async.errors import LocalStateLockedError
from tests.simulation.storage import Directory, Inode


class ProcessKilled(BaseException):
    """Raised by every call of a killed process, so that none of its clean-up reaches the disk."""


class Machine:
    def __init__(self, rng, root=None, *, skips_flush=lambda: False):
        self.rng = rng
        self.root = root or Directory()
        self.skips_flush = skips_flush
        self.locks = []
        self.before_change = lambda: None
        self.fault_rate = self.kill_rate = 0
        self.scheduled_faults = []
        """The names of the next calls that must fail, in order."""
        self.faults = Counter()
        self._is_in_fault_burst = False

    def should_fail(self, call, weight):
        """Faults come in bursts, as on a failing disk, so that the erasure of a failed write can fail too."""
        if self.scheduled_faults[:1] == [call]:
            del self.scheduled_faults[0]
        elif not self.fault_rate:
            return False
        else:
            self._is_in_fault_burst = self.rng.random() < (0.4 if self._is_in_fault_burst else self.fault_rate * weight)
            if not self._is_in_fault_burst:
                return False
        self.faults[call] += 1
        return True


class Lock:
    def __init__(self, disk, path):
        self.disk, self.path, self.shared = disk, path, False

    def try_acquire(self, *, shared=False):
        locks = self.disk.machine.locks
        if any(lock.path == self.path and not lock.disk.is_killed and not (shared and lock.shared) for lock in locks):
            return False
        self.shared = shared
        locks.append(self)
        return True

    def __enter__(self):
        assert self.try_acquire(), f"deadlock on {self.path}"

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        with suppress(ValueError):
            self.disk.machine.locks.remove(self)


class SimulatedDisk(Disk):
    def __init__(self, machine):
        self.machine = machine
        self.is_killed = False
        self._rng, self._find = machine.rng, machine.root.find
        self._inodes = []

    def _begin_read(self, call):
        if self.is_killed:
            raise ProcessKilled
        if self.machine.should_fail(call, 0.05):
            raise self._make_error(errno.EIO)

    def _begin_change(self, call, weight=1):
        """Record a crash point, and return whether `call` must fail. A read changes no state, so it is not one."""
        machine = self.machine
        if not self.is_killed:
            machine.before_change()
            self.is_killed = self._rng.random() < machine.kill_rate
        if self.is_killed:
            raise ProcessKilled
        return machine.should_fail(call, weight)

    def _make_error(self, code=None):
        code = code or self._rng.choice([errno.EIO, errno.ENOSPC])
        return OSError(code, os.strerror(code))

    def _add_entry(self, call, path, node):
        if self._begin_change(call):
            raise self._make_error()
        if self.exists(path):
            raise FileExistsError(path)
        self._find(path.parent).change({path.name: node})

    def _allocate_handle(self, inode):
        self._inodes.append(inode)
        return len(self._inodes) - 1

    def names(self, directory):
        self._begin_read("names")
        return list(self._find(directory).cached)

    def exists(self, path):
        try:
            self._find(path)
        except FileNotFoundError:
            return False
        return True

    def create_directory(self, directory, *, private):
        self._add_entry("create_directory", directory, Directory())

    def flush_directory(self, directory):
        if self._begin_change("flush_directory", 2):
            raise self._make_error()
        if not self.machine.skips_flush():
            self._find(directory).flush()

    def create(self, path, like=None):
        self._add_entry("create", path, inode := Inode())
        return self._allocate_handle(inode)

    def open(self, path):
        self._begin_read("open")
        return self._allocate_handle(self._find(path))

    def close(self, handle):
        self._inodes[handle] = None

    def read(self, handle, offset, size):
        self._begin_read("read")
        return bytes(self._inodes[handle].cached[offset : offset + size])

    def write(self, handle, offset, data):
        is_failing = self._begin_change("write")
        size = self._rng.choice([0, len(data), self._rng.randrange(len(data))]) if is_failing else len(data)
        self._inodes[handle].write(offset, data[:size])
        if is_failing and (size == len(data) or self._rng.random() < 0.6):
            raise self._make_error()
        return size

    def flush(self, handle):
        if self._begin_change("flush", 2):
            self._inodes[handle].fail_flush(self._rng)
            raise self._make_error()
        if not self.machine.skips_flush():
            self._inodes[handle].flush()

    def truncate(self, handle, size):
        if self._begin_change("truncate"):
            raise self._make_error()
        self._inodes[handle].truncate(size)

    def size(self, handle):
        self._begin_read("size")
        return len(self._inodes[handle].cached)

    def rename(self, source, target):
        is_failing = self._begin_change("rename", 2)
        if not is_failing or self._rng.random() < 0.5:
            self._find(source.parent).change({source.name: None, target.name: self._find(source)})
        if is_failing:
            raise self._make_error()

    def remove(self, path):
        self._find(path)
        if self._begin_change("remove"):
            raise self._make_error()
        self._find(path.parent).change({path.name: None})

    def free_bytes(self, directory):
        self._begin_read("free_bytes")

    def random_bytes(self, size):
        return self._rng.randbytes(size)

    def lock(self, path):
        self._begin_read("lock")
        if not self.exists(path):
            self._add_entry("create", path, Inode())
        return Lock(self, path)

    def claim(self, path, access, location):
        lock = self.lock(path)
        if not lock.try_acquire(shared=access == "shared"):
            raise LocalStateLockedError(location)
        return lock
