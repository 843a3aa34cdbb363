"""Hides large containers of bytes from the cyclic garbage collector. No other module calls CPython's C API.

A full collection pauses the program while it visits every member of every tracked container. For a million records that
takes 20 ms for the key lists and 70 ms for the value dicts. Bytes cannot be part of a cycle, so the visits are useless.

Invariant: an untracked container never holds an object that can refer back to it. Such a cycle would leak.
"""

from collections.abc import Callable

_untrack: Callable[[object], object]
try:
    import ctypes

    # It is in CPython's stable ABI. The container is still freed by its reference count.
    _untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))
except ImportError, AttributeError:  # Some builds lack it, and then only the pauses are longer.
    _untrack = id


def untrack_container[C](container: C) -> C:
    """Untrack a list, set or dict, and return it."""
    _untrack(container)
    return container
