"""A feltdb_async backend over RocksDB: `open_db("rocksdb:///data")`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote

from rocksdict import DBRecoveryMode, Options, Rdict, WriteBatch, WriteOptions

from feltdb_async.backends import Access, Batch, BlockingBackend, View
from feltdb_async.errors import (
    InvalidRequestError,
    JournalCorruptionError,
    LocalStateLockedError,
    UnsupportedDurableFormatError,
)


class RocksView(View):
    """A RocksDB iterator, which reads a snapshot taken at its creation."""

    def __init__(self, db: Rdict) -> None:
        self._cursor = db.iter()

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values = []
        for key in keys:
            self._cursor.seek(key)
            values.append(self._cursor.value() if self._get_key() == key else None)
        return values

    def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        cursor = self._cursor
        if reverse:
            cursor.seek_for_prev(stop)
            if self._get_key() == stop:
                cursor.prev()
        else:
            cursor.seek(start)
        step = cursor.prev if reverse else cursor.next
        pairs: list[tuple[bytes, bytes]] = []
        while len(pairs) < limit and (key := self._get_key()) is not None and start <= key < stop:
            pairs.append((key, cursor.value()))
            step()
        return pairs

    def close(self) -> None:
        # The database stays open until every iterator is dropped.
        del self._cursor

    def _get_key(self) -> bytes | None:
        if self._cursor.valid():
            return bytes(self._cursor.key())
        # A read error also invalidates the iterator, and must not be reported as a missing key.
        with _translate_errors():
            self._cursor.status()
        return None


class RocksDB(BlockingBackend):
    name = "rocksdb"
    durable = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self.location = str(self._path)

    def open(self, access: Access) -> None:
        _prepare_directory(self._path)
        options = Options(raw_mode=True)
        # The default mode silently drops every commit after a corrupt one.
        options.set_wal_recovery_mode(DBRecoveryMode.tolerate_corrupted_tail_records())
        with _translate_errors():
            self._db = Rdict(self.location, options)

    def close(self) -> None:
        self._db.close()

    def view(self) -> View:
        return RocksView(self._db)

    def turn(self, decide: Callable[[View], Batch]) -> None:
        # RocksDB allows one opener and the engine serializes turns, so no lock is needed.
        with closing(self.view()) as view:
            batch = decide(view)
        if not batch:
            return
        writes = WriteBatch(raw_mode=True)
        for key, value in batch.items():
            if value is None:
                writes.delete(key)
            else:
                writes.put(key, value)
        write_options = WriteOptions()
        write_options.sync = True
        # A failed write may still be in the log. Its error propagates, and the engine reports an unknown outcome.
        self._db.write(writes, write_options)

    def compact(self) -> None:
        self._db.compact_range(None, None)


def from_url(url: str) -> RocksDB:
    path = url.partition("://")[2]
    if not path.startswith("/") or path == "/" or "?" in path or "#" in path:
        raise InvalidRequestError(f"url must be rocksdb:///relative/path or rocksdb:////absolute/path, not {url!r}.")
    return RocksDB(unquote(path[1:]))


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise the matching library error. rocksdict raises a plain `Exception`, so the message identifies the cause."""
    try:
        yield
    except Exception as error:
        if str(error).startswith("Corruption"):
            raise JournalCorruptionError(f"The store is corrupt. Restore it from a backup. {error}") from error
        if any(
            fragment in str(error) for fragment in ("While lock file", "lock hold by", "Failed to create lock file")
        ):
            raise LocalStateLockedError(f"The store is open elsewhere. Close that handle. {error}") from error
        raise


def _prepare_directory(path: Path) -> None:
    if not path.exists():
        if not path.parent.exists():
            _prepare_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        if os.name == "posix":
            # RocksDB flushes the files in its directory, but not that directory's entry in its parent.
            parent = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(parent)
            finally:
                os.close(parent)
    elif (names := set(os.listdir(path))) and not names & {"CURRENT", "LOG", "rocksdict-config.json"}:
        raise UnsupportedDurableFormatError(f"{path} contains other files. Use a new or empty directory.")
