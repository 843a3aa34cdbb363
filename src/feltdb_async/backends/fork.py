"""The library's one fork hook. A module that owns locks, descriptors or connections registers handlers with it.

Invariants:

- `before` handlers run from the highest layer to the lowest, which is the order in which threads acquire the layers'
  locks. The other handlers run from the lowest layer to the highest. Import order matters only within a layer.
- A handler that raises does not prevent the others from running.
"""

import os
from bisect import insort
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

type ForkHandler = Callable[[], object]


class ForkLayer(IntEnum):
    DESCRIPTORS = 0
    BACKEND = 1
    ENGINE = 2


class _Registration(NamedTuple):
    layer: ForkLayer
    before: ForkHandler | None
    after_in_parent: ForkHandler | None
    after_in_child: ForkHandler


_registrations: list[_Registration] = []


def register_fork_handlers(
    layer: ForkLayer,
    *,
    before: ForkHandler | None = None,
    after_in_parent: ForkHandler | None = None,
    after_in_child: ForkHandler,
) -> None:
    """Register handlers as `os.register_at_fork` does. On a platform without `fork` they are never called."""
    insort(_registrations, _Registration(layer, before, after_in_parent, after_in_child), key=attrgetter("layer"))


def _run_in_reverse(handlers: Iterable[ForkHandler | None]) -> None:
    with ExitStack() as stack:
        for handler in filter(None, handlers):
            stack.callback(handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _run_in_reverse(entry.before for entry in _registrations[:]),
        after_in_parent=lambda: _run_in_reverse(entry.after_in_parent for entry in _registrations[::-1]),
        after_in_child=lambda: _run_in_reverse(entry.after_in_child for entry in _registrations[::-1]),
    )
