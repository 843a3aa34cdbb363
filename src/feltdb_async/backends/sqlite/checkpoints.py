"""Checkpoints that bound the size of the WAL.

The WAL can restart only while no reader uses it. With overlapping reads, SQLite's automatic checkpoints never find such
a time. So the writer pauses until the current readers finish, and once the WAL is copied, later readers use only the
database file.

A view can stay open indefinitely, so each pause is bounded. It is skipped while the same view blocks the checkpoint,
and is long only once for each doubling of the WAL. It stays under 0.1 s while the WAL is under 64 MiB. Past that size,
the readers must be slower than such a pause, and waiting for them is the only way to bound the WAL.
"""

import time
from collections.abc import Callable
from pathlib import Path

from feltdb_async.backends.sqlite.connection import Connection
from feltdb_async.backends.sqlite.files import PAGE_BYTES, get_file_size
from feltdb_async.backends.sqlite.wal import is_used_past

# The file is truncated to this size and reused, since overwriting flushes faster than appending.
MAX_WAL_BYTES = 8 * 1024 * 1024
_PAGES_BETWEEN_CHECKS = 128
# From this size on, the WAL restarts if no reader blocks it, so that the file need not grow again.
_EARLY_RESTART_BYTES = MAX_WAL_BYTES - 3 * _PAGES_BETWEEN_CHECKS * PAGE_BYTES
_SHORT_PAUSE_SECONDS = 0.02
_LONG_PAUSE_SECONDS = 0.08
_OVERSIZED_WAL_BYTES = 64 * 1024 * 1024
_OVERSIZED_PAUSE_SECONDS = 1.0
_POLL_SECONDS = 0.001


class Checkpointer:
    """The caller of every method holds the write lock."""

    def __init__(self, connection: Connection, wal: Path, has_offline_views: Callable[[], bool]) -> None:
        self._has_offline_views = has_offline_views
        self._connection = connection
        self._wal = wal
        self._pages_until_check = 0
        self._reset_retry_state()
        connection.run_pragma("wal_autocheckpoint = 0")
        connection.run_pragma(f"journal_size_limit = {MAX_WAL_BYTES}")

    def after_commit(self, estimated_pages: int) -> None:
        self._pages_until_check -= estimated_pages
        if self._pages_until_check > 0:
            return
        self._pages_until_check = _PAGES_BETWEEN_CHECKS
        size = get_file_size(self._wal)
        if size <= MAX_WAL_BYTES or size < self._failed_at_size:
            self._reset_retry_state()
        if size > self._retry_at_size:
            self._restart(size)
        elif _EARLY_RESTART_BYTES < size <= MAX_WAL_BYTES and is_used_past(self._wal, _EARLY_RESTART_BYTES):
            self._run_checkpoint("RESTART", 0)

    def truncate(self) -> None:
        """Empty the WAL, unless a view needs it."""
        self._run_checkpoint("TRUNCATE", _SHORT_PAUSE_SECONDS)

    def _reset_retry_state(self) -> None:
        self._failed_at_size = 0
        self._retry_at_size = MAX_WAL_BYTES
        self._long_pause_at_size = 0
        self._stuck_at_frame: int | None = None

    def _restart(self, size: int) -> None:
        is_done, frame = self._run_checkpoint("RESTART", 0)
        if not is_done and frame != self._stuck_at_frame:
            pause = _SHORT_PAUSE_SECONDS
            if size >= self._long_pause_at_size:
                self._long_pause_at_size = 2 * size
                max_pause = _OVERSIZED_PAUSE_SECONDS if size > _OVERSIZED_WAL_BYTES else _LONG_PAUSE_SECONDS
                pause = min(pause * size / MAX_WAL_BYTES, max_pause)
            is_done, frame = self._run_checkpoint("RESTART", pause)
        if is_done:
            self._reset_retry_state()
        else:
            # An attempt that can copy nothing is free, so the end of a long view is detected early.
            self._retry_at_size = size if frame == self._stuck_at_frame else size + MAX_WAL_BYTES
            self._failed_at_size, self._stuck_at_frame = size, frame

    def _run_checkpoint(self, mode: str, pause_seconds: float) -> tuple[bool, int]:
        """Retry a checkpoint for `pause_seconds`. Return whether it completed, and the number of frames copied."""
        if self._has_offline_views():
            return False, 0
        while True:
            is_busy, _, copied_frame_count = self._connection.run(f"PRAGMA wal_checkpoint({mode})")[0]
            if not is_busy or pause_seconds <= 0:
                return not is_busy, copied_frame_count
            # Time spent copying is not charged to the pause.
            started = time.monotonic()
            time.sleep(_POLL_SECONDS)
            pause_seconds -= time.monotonic() - started
