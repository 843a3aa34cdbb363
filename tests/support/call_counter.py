"""Measures work as a number of function calls, which does not depend on the machine's load."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def count_calls():
    """Yield an object whose `call_count` is the number of Python and C calls that the current thread has made."""
    counter = SimpleNamespace(call_count=0)

    def count_event(frame, event, argument):
        counter.call_count += event in ("call", "c_call")

    previous_profiler = sys.getprofile()
    sys.setprofile(count_event)
    try:
        yield counter
    finally:
        sys.setprofile(previous_profiler)
