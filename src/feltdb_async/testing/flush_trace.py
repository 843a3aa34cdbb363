"""Finds missing flushes in the system calls of a process that writes under `strace`.

A turn passes if a flush succeeded between the return of `decide` and its own return. Where the batch's bytes are seen
in a write, the flush must follow that write and cover that file, and a later rename of the file needs a flush too.
"""

import os
import random
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Final

from feltdb_async.backends import Batch, View
from feltdb_async.testing.handle import TIMEOUT_SECONDS, BackendHandle, load_worker_handle

_SYSTEM_CALLS: Final = (
    "/^(open(at2?)?|p?write(64|v2?)?|f(data)?sync|msync|sync(fs)?|(rename|link)(at2?)?"
    "|send(to|m?msg)|io_uring_enter|io_submit)$"
)
STRACE_COMMAND: Final = (
    *("strace", "--follow-forks", "--seccomp-bpf", "--successful-only", "--decode-fds=path"),
    *("--string-limit=8192", "--quiet=all", "--signal=none", f"--trace={_SYSTEM_CALLS}"),
)

_DECIDED_MARKER: Final = "feltdb-kit-decided"
_RETURNED_MARKER: Final = "feltdb-kit-returned"
# Random text survives most compression unchanged.
_VALUES: Final = [random.Random(seed).randbytes(12).hex() for seed in range(4)]
_BATCHES: Final[dict[str, tuple[Batch, str | None]]] = {
    "the first put": ({b"a": _VALUES[0].encode()}, _VALUES[0]),
    "a second put": ({b"b": _VALUES[1].encode()}, _VALUES[1]),
    "a batch with only a delete": ({b"a": None}, None),
    "an overwrite": ({b"b": _VALUES[2].encode()}, _VALUES[2]),
    "a batch of 500 keys": ({b"%d" % index: _VALUES[3].encode() for index in range(500)}, _VALUES[3]),
}
_CALL: Final = re.compile(r"(?:\d+ +)?(?P<name>\w+)\((?:(?P<descriptor>\d+)<(?P<path>.*?)>)?")
_OPENED_DESCRIPTOR: Final = re.compile(r"= (\d+)<")
_SYNCHRONOUS_FLAG: Final = re.compile(r"\b(?:O|RWF)_D?SYNC\b")


class UnobservableFlushError(Exception):
    """The system calls of this process cannot show whether the backend flushes."""


@dataclass(slots=True)
class _TurnTrace:
    """The effect of one turn's system calls so far."""

    value: str | None
    has_flush: bool = False
    delegates_writes: bool = False
    written_paths: set[str] = field(default_factory=set)
    """The files that received `value`."""
    paths_by_descriptor: dict[str, str] = field(default_factory=dict)
    """The descriptors that wrote `value` and were not reused. They identify a file after it is renamed."""
    flushed_paths: set[str] = field(default_factory=set)
    """Those of `written_paths` that were flushed afterwards."""
    renamed_paths: set[str] = field(default_factory=set)
    """Those of `written_paths` that were renamed or linked since the last flush."""

    def add_call(self, line: str, name: str, descriptor: str, path: str, is_synchronous: bool) -> None:
        if name.startswith(("send", "io_")) or path.startswith("socket:"):
            # One byte is an event loop's wakeup.
            self.delegates_writes |= name.startswith("io_") or not line.endswith("= 1")
        elif "write" in name:
            if self.value and self.value in line:
                if path.startswith("/"):
                    self.written_paths.add(path)
                    self.paths_by_descriptor[descriptor] = path
                else:
                    self.delegates_writes = True
            if is_synchronous:
                self._add_flush({path, self.paths_by_descriptor.get(descriptor, path)})
        elif name.startswith(("rename", "link")):
            source_name = os.path.basename(line.split('"')[1])
            self.renamed_paths |= {path for path in self.written_paths if os.path.basename(path) == source_name}
        elif name in ("fsync", "fdatasync"):
            self._add_flush({path, self.paths_by_descriptor.get(descriptor, path)})
        elif name in ("sync", "syncfs") or (name == "msync" and "MS_SYNC" in line):
            # These calls do not name a file, so they may cover any.
            self._add_flush(self.written_paths)

    def _add_flush(self, paths: set[str]) -> None:
        self.has_flush = True
        self.renamed_paths.clear()
        self.flushed_paths |= paths & self.written_paths

    def get_violation(self) -> str | None:
        if not self.has_flush:
            return "returned without fsync, fdatasync, msync or a synchronous write"
        if self.written_paths and not self.flushed_paths:
            return f"did not flush {min(self.written_paths)} after writing the batch to it"
        if self.flushed_paths and self.flushed_paths <= self.renamed_paths:
            return f"gave {min(self.flushed_paths)} a new name, and did not flush the directory afterwards"
        return None


@cache
def get_strace_error() -> str | None:
    """Return the reason why `strace` cannot be used here, or None if it can."""
    try:
        result = subprocess.run([*STRACE_COMMAND, "true"], capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except FileNotFoundError:
        return "strace is not installed"
    return f"strace failed: {result.stderr.strip()}" if result.returncode else None


def find_violations(trace: str) -> list[str]:
    """Describe each turn that lacks a flush, given the output of `strace` for this module's program."""
    violations = []
    for description, turn in zip(_BATCHES, _parse_turns(trace), strict=True):
        if violation := turn.get_violation():
            if turn.delegates_writes:
                raise UnobservableFlushError("the backend writes through another process or asynchronous kernel I/O")
            violations.append(f"The turn for {description} {violation}.")
    return violations


def _parse_turns(trace: str) -> Iterator[_TurnTrace]:
    values = [value for _, value in _BATCHES.values()]
    is_synchronous_by_descriptor: dict[str, bool] = {}
    turn = None
    for line in trace.splitlines():
        if not (call := _CALL.match(line)):
            continue
        name, descriptor, path = call.groups("")
        has_synchronous_flag = bool(_SYNCHRONOUS_FLAG.search(line))
        if name.startswith("open"):
            if opened := _OPENED_DESCRIPTOR.search(line):
                is_synchronous_by_descriptor[opened[1]] = has_synchronous_flag
                if turn is not None:
                    turn.paths_by_descriptor.pop(opened[1], None)
        elif _DECIDED_MARKER in line:
            turn = _TurnTrace(values[0])
        elif turn is not None and _RETURNED_MARKER in line:
            yield turn
            turn, values = None, values[1:]
        elif turn is not None:
            is_opened_synchronous = path.startswith("/") and is_synchronous_by_descriptor.get(descriptor, False)
            turn.add_call(line, name, descriptor, path, has_synchronous_flag or is_opened_synchronous)


def _store_batches(handle: BackendHandle) -> None:
    with open(os.devnull, "wb", buffering=0) as markers:

        def decide(batch: Batch, view: View) -> Batch:
            markers.write(_DECIDED_MARKER.encode())
            return dict(batch)

        for batch, _ in _BATCHES.values():
            handle.turn(partial(decide, batch))
            markers.write(_RETURNED_MARKER.encode())


if __name__ == "__main__":
    with load_worker_handle() as worker_handle:
        _store_batches(worker_handle)
