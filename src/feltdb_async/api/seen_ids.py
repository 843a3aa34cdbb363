"""The ids that an import has read, stored in a temporary file so that memory use stays constant."""

import sqlite3

from feltdb_async.errors import StorageError


class SeenIds:
    def __init__(self) -> None:
        # With an empty name, SQLite spills to a private file that is deleted when the process exits.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, line INTEGER, times INTEGER) WITHOUT ROWID")

    def add_ids(self, ids: list[tuple[str, int]]) -> list[tuple[int, int]]:
        """Add `(id, line)` pairs, and return each id's first line and occurrence count so far. This call blocks."""
        return [self._add_id(id.encode(), line) for id, line in ids]

    def _add_id(self, id: bytes, line: int) -> tuple[int, int]:
        execute = self._db.execute
        try:
            if execute("INSERT OR IGNORE INTO seen VALUES (?, ?, 1)", (id, line)).rowcount:
                return line, 1
            execute("UPDATE seen SET times = times + 1 WHERE id = ?", (id,))
            first_line, occurrence_count = execute("SELECT line, times FROM seen WHERE id = ?", (id,)).fetchone()
        except sqlite3.Error as error:
            raise StorageError(f"The import could not store its ids in the temporary directory: {error}.") from error
        return first_line, occurrence_count

    def close(self) -> None:
        self._db.close()
