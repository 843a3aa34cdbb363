"""Shared byte-range locks that belong to an open file description (`F_OFD_SETLK`).

Unlike ordinary POSIX locks, they survive when the process closes another descriptor of the same file, and two
handles in one process can see each other's. Where the system or the file system lacks them, locking succeeds
without effect and no range is ever reported as locked.
"""

import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

from feltdb_async.backends.descriptors import Descriptor, FileIdentity
from feltdb_async.errors import LocalStateLockedError

_REGION_BYTES = 2**33


class ByteRange(NamedTuple):
    start: int
    length: int


if sys.platform == "win32":
    SUPPORTS_RANGE_LOCKS = False
else:
    import fcntl

    SUPPORTS_RANGE_LOCKS = hasattr(fcntl, "F_OFD_SETLK")


def _call_fcntl(descriptor: Descriptor, command: str, lock_type: str, byte_range: ByteRange) -> bool:
    """Return whether another open file description holds a lock that conflicts with the request."""
    if sys.platform == "win32":
        return False
    if not SUPPORTS_RANGE_LOCKS or descriptor.number < 0:
        return False
    type_code = getattr(fcntl, lock_type)
    # The two systems order the fields of `struct flock` differently.
    if sys.platform == "darwin":
        request, type_offset = struct.pack("qqihh", *byte_range, 0, type_code, 0), 20
    else:
        request, type_offset = struct.pack("hhqqi4x", type_code, 0, *byte_range, 0), 0
    try:
        response = fcntl.fcntl(descriptor.number, getattr(fcntl, command), request)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return command == "F_OFD_GETLK" and struct.unpack_from("h", response, type_offset) != (fcntl.F_UNLCK,)


def try_lock_range(descriptor: Descriptor, byte_range: ByteRange) -> bool:
    """Take a shared lock. Return False if another owner holds an exclusive one."""
    return not _call_fcntl(descriptor, "F_OFD_SETLK", "F_RDLCK", byte_range)


def unlock_range(descriptor: Descriptor, byte_range: ByteRange = ByteRange(0, 0)) -> None:  # noqa: B008
    """Release the descriptor's locks in `byte_range`, which is the whole file by default."""
    _call_fcntl(descriptor, "F_OFD_SETLK", "F_UNLCK", byte_range)


def is_range_locked(descriptor: Descriptor, byte_range: ByteRange) -> bool:
    """Return whether any owner other than `descriptor` holds a lock in `byte_range`."""
    return _call_fcntl(descriptor, "F_OFD_GETLK", "F_WRLCK", byte_range)


class SideFileSet:
    """The side files that one handle uses, which every open handle of the store must agree on.

    Handles coordinate through side files, and stop doing so if one is deleted and then created again. `anchor` is a
    file that cannot be deleted without deleting the store. Each handle locks the byte of it whose offset is a hash of
    the side files' `identities`, so a lock on any other byte of the `group`'s region reveals a handle with other
    side files. Only opening pays for this.
    """

    def __init__(
        self, anchor: Descriptor, identities: Iterable[FileIdentity | None], location: str, group: int = 0
    ) -> None:
        self._anchor = anchor
        self._location = location
        start = (group + 1) * _REGION_BYTES
        offset = start + 1 + crc32(repr([identity and identity[1] for identity in identities]).encode())
        self._own_range = ByteRange(offset, 1)
        self._other_ranges = ByteRange(start, offset - start), ByteRange(offset + 1, start + _REGION_BYTES - offset - 1)

    def verify(self) -> None:
        """Raise `LocalStateLockedError` if another handle has registered different files."""
        if any(is_range_locked(self._anchor, byte_range) for byte_range in self._other_ranges):
            raise LocalStateLockedError(
                f"The store at {self._location} is open in another process or handle, and one of its side files has "
                "been deleted or replaced since. Close every handle of the store, and then open it again."
            )

    def register(self) -> None:
        """Declare these files until `anchor` is unlocked, and then `verify`."""
        # In this order, at least one of two concurrent callers sees the other.
        try_lock_range(self._anchor, self._own_range)
        self.verify()
