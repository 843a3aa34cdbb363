"""Locks between processes, held by the operating system so that a dead holder needs no clean-up.

A holder can also be suspended, so every wait has a timeout. `flock` has none, which leaves two ways to wait:

- A write blocks in `flock` on a helper thread. The kernel wakes it as soon as the lock is free, so a process that
  commits continuously cannot starve it. After a timeout the thread stays blocked, and the next write reuses it.
- Opening and closing poll, so that they leave no thread behind when they are cancelled or time out.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from feltdb_async.backends.base import Access
from feltdb_async.backends.descriptors import Descriptor
from feltdb_async.backends.directories import split_path
from feltdb_async.errors import LocalStateLockedError, StorageWriteFailedError

if sys.platform == "win32":
    import portalocker
    from portalocker import LOCK_EX, LOCK_NB, LOCK_SH, AlreadyLocked

    def _lock(descriptor: int, flags: int) -> None:
        with open(descriptor, "r+b", buffering=0, closefd=False) as file:
            portalocker.lock(file, flags)

    def _unlock(descriptor: int) -> None:
        with open(descriptor, "r+b", buffering=0, closefd=False) as file:
            portalocker.unlock(file)

else:
    # Every shared commit locks and unlocks, and a wrapper would cost ten times the system call.
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN
    from fcntl import flock as _lock

    AlreadyLocked = BlockingIOError

    def _unlock(descriptor: int) -> None:
        _lock(descriptor, LOCK_UN)


DEFAULT_LOCK_TIMEOUT_SECONDS = 30.0
CLOSE_LOCK_TIMEOUT_SECONDS = 1.0
"""Closing needs the write lock only to finalize the files, which it can leave to the handle that holds the lock."""

# Once a holder has exceeded the timeout, each queued write waits only this long, so that their timeouts do not add up.
_REPEATED_TIMEOUT_SECONDS = 1.0
_POLL_SECONDS = 0.001

open_cancelled: ContextVar[threading.Event | None] = ContextVar("open_cancelled", default=None)
"""While the engine calls a backend's `open`, the event that it sets if the caller is cancelled."""


class FileLock:
    """A lock on a side file, which is never deleted. Two of them exclude each other within one process too.

    `with lock` waits up to `timeout` seconds, and then raises `StorageWriteFailedError`. One thread locks at a time.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """Open the file, and create it if it is missing, unless `read_only` is set."""
        name, dir_fd = split_path(path)
        flags = os.O_RDONLY if read_only else os.O_RDWR | os.O_CREAT
        self.descriptor = Descriptor(lambda: os.open(name, flags, 0o666, dir_fd=dir_fd))
        self.path = path
        self.timeout = DEFAULT_LOCK_TIMEOUT_SECONDS
        self._state_changed = threading.Condition()
        self._helper_started_at: float | None = None
        """Set while the helper thread is blocked. The lock is then taken only through that thread."""
        self._helper_error: OSError | None = None
        self._is_requested = False
        self._is_cancelled = False

    def __enter__(self) -> None:
        if self.try_acquire():
            return
        if not (_poll_lock(self, self.timeout) if sys.platform == "win32" else self._wait_for_helper()):
            raise StorageWriteFailedError(f"Nothing was written. {_describe_timeout(self.path, self.timeout)}")

    def __exit__(self, *exc_info: object) -> None:
        _unlock(self.descriptor.number)

    def try_acquire(self, *, shared: bool = False) -> bool:
        """Take the lock, unless that would mean waiting."""
        if self._helper_started_at is not None:
            return False
        try:
            _lock(self.descriptor.number, (LOCK_SH if shared else LOCK_EX) | LOCK_NB)
        except AlreadyLocked:
            return False
        return True

    def cancel_waiting(self) -> None:
        """From any thread, make the current and every later `with lock` fail instead of waiting."""
        with self._state_changed:
            self._is_cancelled = True
            self._state_changed.notify()

    def close(self) -> None:
        """Release the lock and its file."""
        if self.descriptor.number >= 0:
            with closing(self.descriptor):
                # Closing alone would not do while a new child still has a copy of the descriptor.
                _unlock(self.descriptor.number)

    def _wait_for_helper(self) -> bool:
        with self._state_changed:
            started_at = self._helper_started_at or self._start_helper()
            timeout = max(started_at + self.timeout - time.monotonic(), min(self.timeout, _REPEATED_TIMEOUT_SECONDS))
            self._is_requested = True
            try:
                self._state_changed.wait_for(lambda: self._helper_started_at is None or self._is_cancelled, timeout)
            finally:
                self._is_requested = False
            if self._helper_started_at is None and self._helper_error:
                raise self._helper_error
            return self._helper_started_at is None

    def _start_helper(self) -> float:
        # A duplicate shares the lock, and stays valid if this object is closed while the thread is blocked.
        duplicate = Descriptor(lambda: os.dup(self.descriptor.number))
        try:
            threading.Thread(target=self._run_helper, args=[duplicate], name="feltdb-lock", daemon=True).start()
        except BaseException:
            duplicate.close()
            raise
        self._helper_started_at = time.monotonic()
        return self._helper_started_at

    def _run_helper(self, descriptor: Descriptor) -> None:
        lock_error = None
        with closing(descriptor):
            try:
                _lock(descriptor.number, LOCK_EX)
            except OSError as error:
                lock_error = error
            with self._state_changed:
                if not self._is_requested:
                    with suppress(OSError):
                        _unlock(descriptor.number)
                self._helper_started_at, self._helper_error = None, lock_error
                self._state_changed.notify()


def _poll_lock(lock: FileLock, timeout: float) -> bool:
    deadline, cancelled = time.monotonic() + timeout, open_cancelled.get()
    while not lock.try_acquire():
        if time.monotonic() > deadline or (cancelled and cancelled.is_set()):
            return False
        time.sleep(_POLL_SECONDS)
    return True


@contextmanager
def hold_lock(lock: FileLock, timeout: float) -> Iterator[None]:
    """Hold the write lock to open or close a store. Raise `LocalStateLockedError` on timeout or cancellation."""
    if not _poll_lock(lock, timeout):
        raise LocalStateLockedError(_describe_timeout(lock.path, timeout))
    try:
        yield
    finally:
        lock.__exit__()


def _describe_timeout(path: Path, timeout: float) -> str:
    return (
        f"Another process or handle has held the lock {path} for more than lock_timeout={timeout:g} s. "
        "Resume or end that process if it is suspended, or increase lock_timeout."
    )


def acquire_access_lock(path: Path, access: Access, location: str) -> FileLock:
    """Lock `path` in the mode `access`. Raise `LocalStateLockedError` if another handle has a conflicting mode."""
    lock = FileLock(path)
    try:
        if not lock.try_acquire(shared=access == "shared"):
            state = "open exclusively" if access == "shared" else "open"
            raise LocalStateLockedError(
                f"The store at {location} is {state} in another process or handle. Close that one, "
                'or pass access="shared" to every opener.'
            )
    except BaseException:
        lock.close()
        raise
    return lock
