"""A store's directory, held open so that it stays the same directory when it is renamed, deleted or replaced."""

import errno
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from feltdb_async.backends.descriptors import Descriptor, FileIdentity, get_identity

# Two changes can share a modification time if they are this close. File systems that store whole seconds need more.
_TIMESTAMP_TICK_SECONDS = 0.02
_COARSE_TIMESTAMP_TICK_SECONDS = 2.0


class PinnedPath(Path):
    """The path of an open `Directory` or of an entry in it. `split_path` resolves it through the descriptor."""

    directory: Directory

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        path = type(self)(*segments)
        path.directory = self.directory
        return path


def split_path(path: Path) -> tuple[str | Path, int | None]:
    """Return the name and the `dir_fd` with which a function of `os` reaches `path`."""
    if isinstance(path, PinnedPath) and path.directory.descriptor:
        return "." if path == path.directory.path else path.name, path.directory.descriptor.number
    return path, None


class Directory:
    """`descriptor` is None where the directory cannot be opened, as on Windows. Paths are then used as they are."""

    def __init__(self, path: Path) -> None:
        self.descriptor: Descriptor | None = None
        if sys.platform != "win32":
            with suppress(FileNotFoundError, PermissionError):
                self.descriptor = Descriptor(lambda: os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        self.path = PinnedPath(path)
        self.path.directory = self
        self._modified_ns: int | None = None
        self._trusted_after = 0.0
        self._is_verified = False

    def close(self) -> None:
        if self.descriptor:
            self.descriptor.close()

    def get_entry_identity(self, name: str) -> FileIdentity | None:
        """Return the identity of the file that has this name now, or None if there is none."""
        path, dir_fd = split_path(self.path / name)
        try:
            return get_identity(os.stat(path, dir_fd=dir_fd))
        except FileNotFoundError:
            return None

    def verify_entries(self, verify: Callable[[], None]) -> None:
        """Call `verify`, unless it has passed since an entry was last created, renamed or deleted.

        Commits call this. Reading the status of a file that they write would slow them: Linux then gives the next
        write a fine-grained timestamp, which costs a metadata update.
        """
        if self.descriptor is None:
            return verify()
        modified_ns = os.fstat(self.descriptor.number).st_mtime_ns
        if modified_ns != self._modified_ns:
            tick = _TIMESTAMP_TICK_SECONDS if modified_ns % 1_000_000_000 else _COARSE_TIMESTAMP_TICK_SECONDS
            self._modified_ns, self._trusted_after, self._is_verified = modified_ns, time.monotonic() + tick, False
        if not self._is_verified:
            is_timestamp_final = time.monotonic() > self._trusted_after
            verify()
            self._is_verified = is_timestamp_final
        return None

    def find_current_path(self) -> Path:
        """Return the directory's path after any renames, or its original path if the system cannot tell."""
        if self.descriptor:
            with suppress(OSError):
                if sys.platform == "darwin":
                    response = fcntl.fcntl(self.descriptor.number, fcntl.F_GETPATH, bytes(1024))
                    return Path(os.fsdecode(response.rstrip(b"\0")))
                return Path(os.readlink(f"/proc/self/fd/{self.descriptor.number}"))
        return Path(self.path)


if sys.platform == "darwin":
    import fcntl

    def flush_file(descriptor: int) -> None:
        """Make a file's contents and metadata durable."""
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            # Only a file system that lacks the call falls back. A flush that failed is not tried again.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
            os.fsync(descriptor)

else:

    def flush_file(descriptor: int) -> None:
        """Make a file's contents and metadata durable."""
        os.fsync(descriptor)


def flush_directory(path: Path) -> None:
    """Make the directory's entries durable, unless the system or the file system has no way to."""
    if sys.platform == "win32":
        return
    name, dir_fd = split_path(path)
    descriptor = os.open(name, os.O_RDONLY, dir_fd=dir_fd)
    try:
        flush_file(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
