"""File descriptors that carry locks, and that a forked child therefore must not keep.

A lock that belongs to an open file description lasts until every copy of the descriptor is closed. A child closes
its copies without unlocking them, so that each lock stays the parent's and ends when the parent does.
"""

import os
import threading
from collections.abc import Callable

from feltdb_async.backends.fork import ForkLayer, register_fork_handlers

type FileIdentity = tuple[int, int]
"""A file's device and inode numbers. They are not reused while the file is open."""

registry_lock = threading.RLock()
"""Held across a fork, so that the child finds every inherited descriptor in the registry."""
_open_descriptors: set[Descriptor] = set()


class Descriptor:
    """An open file descriptor. `number` is -1 after `close`, and in a forked child."""

    def __init__(self, open_file: Callable[[], int]) -> None:
        with registry_lock:
            self.number = open_file()
            _open_descriptors.add(self)

    def get_identity(self) -> FileIdentity:
        return get_identity(os.fstat(self.number))

    def close(self) -> None:
        with registry_lock:
            if self in _open_descriptors:
                _open_descriptors.remove(self)
                number, self.number = self.number, -1
                os.close(number)


def get_identity(status: os.stat_result) -> FileIdentity:
    return status.st_dev, status.st_ino


def _close_inherited_descriptors() -> None:
    for descriptor in list(_open_descriptors):
        descriptor.close()
    registry_lock.release()


register_fork_handlers(
    ForkLayer.DESCRIPTORS,
    before=registry_lock.acquire,
    after_in_parent=registry_lock.release,
    after_in_child=_close_inherited_descriptors,
)
