"""The File backend's errors, each with its cause and the next step."""

import errno
import logging
from pathlib import Path

from feltdb_async.errors import (
    JournalCorruptionError,
    RecoveryRequiredError,
    ServiceUnavailableError,
    StorageError,
    StorageFullError,
    StorageSyncFailedError,
    StorageWriteFailedError,
)

logger = logging.getLogger("feltdb_async.file")

_NO_SPACE_ERRNOS = {errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}


def make_write_error(directory: Path, cause: OSError, *, flushing: bool = False) -> StorageError:
    if cause.errno in _NO_SPACE_ERRNOS:
        return StorageFullError(
            f"There is no space for the store at {directory} to grow ({cause}). Nothing was changed. "
            "Free some space and try again."
        )
    error_class, verb = (StorageSyncFailedError, "flush") if flushing else (StorageWriteFailedError, "write to")
    return error_class(
        f"Could not {verb} the store at {directory} ({cause}). Nothing was changed. Check the disk and try again."
    )


def make_unavailable_error(directory: Path, verb: str, cause: OSError) -> ServiceUnavailableError:
    return ServiceUnavailableError(
        f"Could not {verb} the store at {directory} ({cause}). "
        "Check the path, its permissions and the disk, and try again."
    )


def make_replaced_error(journal: Path) -> RecoveryRequiredError:
    return RecoveryRequiredError(
        f"{journal} was deleted, moved or replaced while the store was open. Nothing was written. "
        "Close this handle, and open the store again."
    )


def make_corruption_error(journal: Path, offset: int, detail: str, advice: str = "") -> JournalCorruptionError:
    return JournalCorruptionError(
        f"{journal} is corrupt at offset {offset}: {detail}. The files were not modified. "
        f"Keep a copy of the directory, and restore the store from a backup.{advice}"
    )
