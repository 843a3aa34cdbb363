"""How `open_db(read_only=True)` rejects writes.

Every write to a backend is a group that the commit actor enqueues, apart from creating, upgrading and compacting the
store. `Engine` omits those three, and this actor rejects the rest, whichever feature requests the write.
"""

from typing import NoReturn, override

from feltdb_async.engine.commit_actor import CommitActor
from feltdb_async.errors import ReadOnlyError


def reject_write() -> NoReturn:
    raise ReadOnlyError(
        "This handle was opened with read_only=True, so nothing was written. Open the store without it to write."
    )


class ReadOnlyCommitActor(CommitActor):
    @override
    def _enqueue(self, group: object) -> NoReturn:
        reject_write()
