"""Inspects the WAL as recovery would read it. SQLite holds no lock on this file, so opening it is safe."""

from pathlib import Path

from feltdb_async.backends.sqlite.files import PAGE_BYTES

_HEADER_BYTES = 32
_FRAME_BYTES = 24 + PAGE_BYTES
_HEADER_SALT = slice(16, 24)
_FRAME_SALT = slice(8, 16)
_PAGES_AFTER_COMMIT = slice(4, 8)


def is_used_past(wal: Path, offset: int) -> bool:
    """Return whether the frames written since the WAL last restarted extend past `offset`."""
    with open(wal, "rb", buffering=0) as file:
        salt = file.read(_HEADER_BYTES)[_HEADER_SALT]
        file.seek(_HEADER_BYTES + offset // _FRAME_BYTES * _FRAME_BYTES)
        return file.read(_FRAME_SALT.stop)[_FRAME_SALT] == salt


def may_replay(wal: Path, counter: bytes) -> bool:
    """Return whether recovery might replay the commit that stores `counter`. Checksums are assumed to be valid."""
    try:
        with wal.open("rb") as file:
            salt = file.read(_HEADER_BYTES)[_HEADER_SALT]
            has_found_counter = False
            while len(frame := file.read(_FRAME_BYTES)) == _FRAME_BYTES and frame[_FRAME_SALT] == salt:
                has_found_counter = has_found_counter or counter in frame
                if has_found_counter and any(frame[_PAGES_AFTER_COMMIT]):
                    return True
    except OSError:
        return True
    return False
