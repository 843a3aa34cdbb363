"""A counter stored under many keys in one batch, and a program that increments it until it is killed."""

import sys
from typing import Final

from feltdb_async.backends import Batch, View
from feltdb_async.testing.handle import load_worker_handle

KEYS: Final = [b"count %02d" % number for number in range(40)]


def read_counter(view: View) -> int:
    return int(view.get(KEYS[:1])[0] or 0)


def increment(view: View) -> Batch:
    return dict.fromkeys(KEYS, b"%d" % (read_counter(view) + 1))


def _count_until_killed() -> None:
    """Increment the counter repeatedly, and print a line after each turn returns."""
    output, sys.stdout = sys.stdout, sys.stderr
    with load_worker_handle() as handle:
        while True:
            handle.turn(increment)
            print("stored", file=output, flush=True)


if __name__ == "__main__":
    _count_until_killed()
