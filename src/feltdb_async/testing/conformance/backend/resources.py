"""Limits on views, and leaks of views, memory, file descriptors and threads."""

import gc
import os
import random
import threading
import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Final

import pytest

from feltdb_async.backends import Access, Batch, View
from feltdb_async.testing.conformance.backend.base import BackendTestBase, MakeBackend
from feltdb_async.testing.handle import BackendHandle, read_contents

OPEN_VIEWS = "Broken rule: a backend serves any number of open views, or as many as its max_views declares."
RELEASED_VIEWS = "Broken rule: a view is released by its close, or by the end of the get or turn that opened it."
RELEASED_BACKEND = "Broken rule: close and a failed open release every file descriptor and thread."

# This exceeds LMDB's default of 126 readers, and the 100 connections of many servers and pools.
_VIEW_COUNT: Final = 130
_OPEN_COUNT: Final = 4
_VERSION_COUNT: Final = 8
_VERSION_BYTES: Final = 64 * 1024


class ResourceTests(BackendTestBase):
    def test_many_views_can_be_open_at_once(self, handle: BackendHandle) -> None:
        values = [b"%d" % index for index in range(min(handle.backend.max_views or _VIEW_COUNT, _VIEW_COUNT))]
        with ExitStack() as open_views:
            views: list[View] = []
            for value in values:
                rule = f"{OPEN_VIEWS} {len(views)} views were open."
                self._call_with_timeout(partial(handle.store, {b"a": value}), rule)
                views.append(self._call_with_timeout(handle.open_view, rule))
                open_views.callback(views[-1].close)
            # The views of a turn and of `get` do not count towards `max_views`.
            self._call_with_timeout(partial(handle.store, {b"a": b"last"}), OPEN_VIEWS)
            assert self._call_with_timeout(partial(handle.get, [b"a"]), OPEN_VIEWS) == [b"last"], OPEN_VIEWS
            for view, value in zip(views, values, strict=True):
                assert self._call_with_timeout(partial(view.get, [b"a"]), OPEN_VIEWS) == [value], OPEN_VIEWS

    def test_views_are_released(self, handle: BackendHandle, access: Access) -> None:
        # A closed view that is still referenced must not keep the store open. Only the last few are referenced, as
        # under the engine, since py-lmdb frees a reader slot only when the aborted transaction is dropped.
        used_views = deque[View](maxlen=3)

        def read_in_turn(view: View) -> Batch:
            used_views.append(view)
            view.get([b"a"])
            return {}

        def fail_in_turn(view: View) -> Batch:
            read_in_turn(view)
            raise LookupError("from decide")

        def use_each_kind_of_view() -> None:
            with handle.view() as view:
                used_views.append(view)
                view.get([b"a"])
            handle.get([b"a"])
            handle.turn(read_in_turn)
            with suppress(LookupError):
                handle.turn(fail_in_turn)

        handle.store({b"a": b"1"})
        descriptors = _list_descriptors()
        for index in range(_VIEW_COUNT):
            self._call_with_timeout(use_each_kind_of_view, f"{RELEASED_VIEWS} This was repetition {index + 1}.")
        leak_count = len(_list_descriptors() - descriptors)
        assert leak_count < _VIEW_COUNT // 2, f"{RELEASED_VIEWS} {leak_count} file descriptors leaked."
        handle.close()
        self._call_with_timeout(partial(handle.open, access), f"{RELEASED_VIEWS} The store was then reopened.")

    def test_closed_views_retain_no_old_values(self, handle: BackendHandle) -> None:
        generator = random.Random(0)

        def overwrite_value(use_views: bool) -> None:
            for _ in range(_VERSION_COUNT):
                handle.store({b"a": generator.randbytes(_VERSION_BYTES)})
                if use_views:
                    handle.read_contents()

        # A backend may retain history for its own reasons, so only the growth that views add counts.
        growth_without_views = _measure_memory_growth(partial(overwrite_value, False))
        max_growth = growth_without_views + _VERSION_COUNT * _VERSION_BYTES * 3 // 4
        growth = _measure_memory_growth(partial(overwrite_value, True), max_growth)
        assert growth <= max_growth, f"{RELEASED_VIEWS} Closed views retained {growth - growth_without_views:,} bytes."

    def test_close_releases_descriptors_and_threads(
        self, target: Any, make_backend: MakeBackend, access: Access, loop_name: str
    ) -> None:
        # These references keep the garbage collector from releasing what the backend did not.
        handles: list[BackendHandle] = []

        def use_store() -> None:
            with ExitStack() as stack:
                handles.append(handle := BackendHandle(make_backend(), loop_name))
                stack.callback(handle.release)
                handle.open(access)
                handle.store({b"a": b"1"})
                with handle.view() as view:
                    read_contents(view)
                if "exclusive" in target.access_modes and (backend := make_backend()) is not handle.backend:
                    handles.append(rejected_handle := BackendHandle(backend, loop_name))
                    stack.callback(rejected_handle.release)
                    # Another rule checks the type of this error.
                    with suppress(Exception):
                        rejected_handle.open("exclusive")

        # A library may create a pool for the whole process at its first use. A leak recurs with each use.
        use_store()
        descriptors, threads = _list_descriptors(), set(threading.enumerate())
        for _ in range(_OPEN_COUNT):
            use_store()
        deadline = time.monotonic() + self.read_timeout_seconds
        while True:
            descriptor_count = len(_list_descriptors() - descriptors)
            thread_names = [thread.name for thread in threading.enumerate() if thread not in threads]
            if max(descriptor_count, len(thread_names)) < _OPEN_COUNT:
                return
            if time.monotonic() > deadline:
                details = f"{_OPEN_COUNT} opens left {descriptor_count} descriptors and the threads {thread_names}."
                pytest.fail(f"{RELEASED_BACKEND} {details}")
            time.sleep(0.01)


def _list_descriptors() -> set[tuple[int, int, int]]:
    """Return the number, device and inode of each open file descriptor, or nothing where they cannot be listed."""
    descriptors = set()
    with suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            # The listing includes its own descriptor, which is closed by now.
            with suppress(OSError):
                status = os.fstat(descriptor)
                descriptors.add((descriptor, status.st_dev, status.st_ino))
    return descriptors


def _measure_memory_growth(function: Callable[[], None], collect_above: float = float("inf")) -> int:
    """Return the bytes of Python memory that `function` leaves allocated.

    A garbage collection is slow, so it runs only if the growth exceeds `collect_above`.
    """
    with ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        initial_bytes = tracemalloc.get_traced_memory()[0]
        function()
        if tracemalloc.get_traced_memory()[0] - initial_bytes > collect_above:
            gc.collect()
        return max(tracemalloc.get_traced_memory()[0] - initial_bytes, 0)
