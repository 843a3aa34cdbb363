"""The commit log: one entry for each batch, which names the records that its commits wrote."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Final

from feltdb_async.core.encoding.msgpack_codec import pack_native, unpack
from feltdb_async.core.read_plan import RangeCursor, ReadPlan, Scan
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.request import WrittenRecord

type LoggedCommit = tuple[str | None, str | None, Sequence[WrittenRecord]]
"""The transaction id, the principal and the written records."""
type NumberedCommit = tuple[int, int, LoggedCommit]
"""A commit with its revision and time."""

_WRITES_PER_READ: Final = 2000


def pack_entry(last_revision: int, at_us: int, commits: Sequence[LoggedCommit]) -> bytes:
    return pack_native((last_revision, at_us, commits))


def number_commits(last_revision: int, at_us: int, commits: Sequence[LoggedCommit]) -> list[NumberedCommit]:
    return [(revision, at_us, commit) for revision, commit in enumerate(commits, last_revision - len(commits) + 1)]


def iterate_writes(commits: Iterable[NumberedCommit]) -> Iterator[WrittenRecord]:
    return chain.from_iterable(written for _, _, (_, _, written) in commits)


def read_commit_time(revision: int) -> ReadPlan[int | None]:
    """Return the store time of the commit, or None if the log does not hold it."""
    for _, entry in (yield Scan(keys.LOG, keys.make_log_key(revision) + b"\x00", 1, reverse=True)):
        first_revision, at_us, _ = number_commits(*unpack(entry))[0]
        if first_revision <= revision:
            return at_us
    return None


class LogReader:
    """Reads the stored commits after the revision `since`, oldest first, in batches of bounded size."""

    def __init__(self, since: int, newest_revision: int, retained_count: int) -> None:
        self._position = since
        self._newest_revision = newest_revision
        # This is computed from the retention, so that the result does not depend on when the log was last trimmed.
        self._is_retained = newest_revision - retained_count <= since <= newest_revision
        # The first read is large, because most entries are short and a reader may serve only one page.
        self._cursor = RangeCursor(keys.LOG, keys.make_log_key(min(since, newest_revision)), reverse=True, first=32)

    @property
    def is_finished(self) -> bool:
        return self._position == self._newest_revision

    def read_next(self) -> ReadPlan[list[NumberedCommit] | None]:
        """Return the next commits, or None if the log does not hold them."""
        if not self._is_retained:
            return None
        if self.is_finished:
            return []
        commits: list[NumberedCommit] = []
        write_count = 0
        for key, entry in (yield from self._cursor.read_next()):
            batch = [logged for logged in number_commits(*unpack(entry)) if logged[0] > self._position]
            if not batch or batch[0][0] != self._position + 1:
                return None
            commits += batch
            self._position = batch[-1][0]
            write_count += sum([len(commit[2]) for _, _, commit in batch])
            if write_count >= _WRITES_PER_READ:
                self._cursor.start, self._cursor.stop = keys.LOG, key
                break
        return commits or None
