"""Every file operation of the File backend. A subclass can inject faults, or simulate a whole disk."""

import errno
import os
import shutil
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path

from feltdb_async.backends.base import Access
from feltdb_async.backends.directories import flush_directory, flush_file, split_path
from feltdb_async.backends.file_lock import FileLock, acquire_access_lock
from feltdb_async.backends.fork import ForkLayer, register_fork_handlers

_open_handles: set[int] = set()

if sys.platform == "win32":
    _BINARY = os.O_BINARY
    _seek_lock = threading.Lock()

    def _pread(handle: int, size: int, offset: int) -> bytes:
        with _seek_lock:
            os.lseek(handle, offset, os.SEEK_SET)
            return os.read(handle, size)

    def _pwrite(handle: int, data: bytes, offset: int) -> int:
        with _seek_lock:
            os.lseek(handle, offset, os.SEEK_SET)
            return os.write(handle, data)

else:
    _BINARY = 0
    _pread, _pwrite = os.pread, os.pwrite

    def _close_inherited_handles() -> None:
        # A child's copies would retain the space of journals that the parent has deleted.
        while _open_handles:
            with suppress(OSError):
                os.close(_open_handles.pop())

    register_fork_handlers(ForkLayer.DESCRIPTORS, after_in_child=_close_inherited_handles)

_flush_data = flush_file if sys.platform == "darwin" else getattr(os, "fdatasync", flush_file)


def _open_handle(path: Path, flags: int) -> int:
    name, dir_fd = split_path(path)
    handle = os.open(name, flags | _BINARY, 0o600, dir_fd=dir_fd)
    _open_handles.add(handle)
    return handle


class Disk:
    """The real file system. Every method may raise `OSError`, and several threads call them.

    The paths of an open store are resolved through its open directory, which may have been renamed since.
    """

    def names(self, directory: Path) -> list[str]:
        """Return the names in `directory`. Raise `FileNotFoundError` or `NotADirectoryError` if it is no directory."""
        name, dir_fd = split_path(directory)
        if dir_fd is None:
            return os.listdir(name)
        # Threads that listed one descriptor would share its position.
        handle = os.open(name, os.O_RDONLY, dir_fd=dir_fd)
        try:
            return os.listdir(handle)
        finally:
            os.close(handle)

    def exists(self, path: Path) -> bool:
        name, dir_fd = split_path(path)
        try:
            os.stat(name, dir_fd=dir_fd)
        except OSError:
            return False
        return True

    def create_directory(self, directory: Path, *, private: bool) -> None:
        """Create `directory`, with mode 0700 if `private`. Raise `FileExistsError` if it exists."""
        os.mkdir(directory, 0o700 if private else 0o777)

    def flush_directory(self, directory: Path) -> None:
        """Make the entries of `directory` durable, where the system supports that."""
        flush_directory(directory)

    def create(self, path: Path, like: int | None = None) -> int:
        """Create and open a file: with mode 0600, or with the owner and mode of the open file `like`."""
        handle = _open_handle(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        if sys.platform != "win32" and like is not None:
            # Otherwise a compaction run by root would lock the store's owner out.
            with suppress(OSError):
                template_status = os.fstat(like)
                os.fchown(handle, template_status.st_uid if os.geteuid() == 0 else -1, template_status.st_gid)
                os.fchmod(handle, stat.S_IMODE(template_status.st_mode))
        return handle

    def open(self, path: Path) -> int:
        """Open an existing file for reading and writing."""
        return _open_handle(path, os.O_RDWR)

    def open_read_only(self, path: Path) -> int:
        """Open an existing file for reading."""
        return _open_handle(path, os.O_RDONLY)

    def close(self, handle: int) -> None:
        """Close `handle`. Errors are ignored, since all committed data has been flushed."""
        _open_handles.discard(handle)
        with suppress(OSError):
            os.close(handle)

    def read(self, handle: int, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer only at the end of the file."""
        data = _pread(handle, size, offset)
        while 0 < len(data) < size and (remainder := _pread(handle, size - len(data), offset + len(data))):
            data += remainder
        return data

    def write(self, handle: int, offset: int, data: bytes) -> int:
        """Write a prefix of `data`, normally all of it, at `offset`. Return the number of bytes written."""
        return _pwrite(handle, data, offset)

    def flush(self, handle: int) -> None:
        """Make the file's contents and length durable."""
        _flush_data(handle)

    def truncate(self, handle: int, size: int) -> None:
        os.ftruncate(handle, size)

    def size(self, handle: int) -> int:
        return os.fstat(handle).st_size

    def rename(self, source: Path, target: Path) -> None:
        (source_name, source_dir_fd), (target_name, target_dir_fd) = split_path(source), split_path(target)
        os.rename(source_name, target_name, src_dir_fd=source_dir_fd, dst_dir_fd=target_dir_fd)

    def remove(self, path: Path) -> None:
        name, dir_fd = split_path(path)
        os.unlink(name, dir_fd=dir_fd)

    def free_bytes(self, directory: Path) -> int | None:
        """Return the free space in bytes, or None if the file system does not report it."""
        name, dir_fd = split_path(directory)
        usage = shutil.disk_usage(name if dir_fd is None else dir_fd)
        return usage.total - usage.used if usage.total else None

    def random_bytes(self, size: int) -> bytes:
        """Return `size` random bytes for a journal's salt. A simulated disk overrides this to be deterministic."""
        return os.urandom(size)

    def lock(self, path: Path) -> FileLock:
        """Open the lock file `path`, without acquiring the lock."""
        return FileLock(path)

    def claim(self, path: Path, access: Access, location: str) -> FileLock:
        """See `acquire_access_lock`."""
        return acquire_access_lock(path, access, location)


def write_all(disk: Disk, handle: int, offset: int, data: bytes) -> None:
    """Write all of `data`. Continue after a short write, so that the failing write reports the cause."""
    while (written := disk.write(handle, offset, data)) < len(data):
        if not written:
            raise OSError(errno.EIO, "The disk accepted no bytes")
        offset += written
        data = data[written:]
