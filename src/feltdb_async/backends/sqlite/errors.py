"""Translates SQLite's result codes into this library's errors."""

import errno
import sqlite3

from feltdb_async.errors import (
    FeltDBError,
    JournalCorruptionError,
    ServiceUnavailableError,
    StorageFullError,
    StorageSyncFailedError,
    StorageWriteFailedError,
)

# The statements are fixed and cannot violate a constraint, so the last two also mean that the file has changed.
_CORRUPTION_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT}
_BUSY_CODES = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL}
# SQLite's message for a corrupt schema quotes the schema, which may not be valid UTF-8.
SQLITE_ERRORS = (sqlite3.Error, UnicodeDecodeError)


def get_result_code(error: Exception) -> int:
    """Return SQLite's extended result code, or 0."""
    if isinstance(error, UnicodeDecodeError):
        return sqlite3.SQLITE_CORRUPT
    return getattr(error, "sqlite_errorcode", 0)


def is_busy(error: Exception) -> bool:
    return get_result_code(error) & 0xFF in _BUSY_CODES


def is_corruption(error: Exception) -> bool:
    return get_result_code(error) & 0xFF in _CORRUPTION_CODES


def is_before_commit(error: Exception) -> bool:
    """Return whether `error` stops a write before its commit reaches the WAL."""
    return is_busy(error) or get_result_code(error) & 0xFF == sqlite3.SQLITE_READONLY


def is_rejected_write(error: Exception) -> bool:
    return get_result_code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


def is_failed_flush(error: Exception) -> bool:
    return get_result_code(error) in (sqlite3.SQLITE_IOERR_FSYNC, sqlite3.SQLITE_IOERR_DIR_FSYNC)


def make_corruption_error(location: str, detail: str) -> JournalCorruptionError:
    return JournalCorruptionError(f"The store at {location} is corrupt: {detail}. Restore it from a backup.")


def make_view_lost_error(location: str) -> ServiceUnavailableError:
    return ServiceUnavailableError(f"An earlier error has ended this view of {location}. Open a new snapshot.")


def make_read_error(location: str, error: Exception) -> FeltDBError:
    if is_corruption(error):
        return make_corruption_error(location, str(error))
    return ServiceUnavailableError(f"The store at {location} could not be read: {_describe_error(error)}")


def make_write_error(location: str, error: Exception) -> FeltDBError:
    """Return the error for a write that is certainly not stored."""
    if is_corruption(error):
        return make_corruption_error(location, str(error))
    if _is_disk_full(error):
        return StorageFullError(f"There is no space to write to {location}. Free some, then try again.")
    error_class = StorageSyncFailedError if is_failed_flush(error) else StorageWriteFailedError
    return error_class(f"Nothing was written to {location}: {_describe_error(error)}")


def make_open_error(location: str, error: Exception) -> FeltDBError:
    if is_corruption(error) or _is_disk_full(error):
        return make_write_error(location, error)
    return ServiceUnavailableError(f"The store at {location} could not be opened: {_describe_error(error)}")


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return get_result_code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)


def _describe_error(error: Exception) -> str:
    if is_busy(error):
        return "another program keeps a transaction open on it. End that program, then try again."
    return f"{error}. Check the disk, the permissions and the limit on open files, then try again."
