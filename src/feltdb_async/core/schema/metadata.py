"""The two entries that describe a store as a whole: its identity and its metadata."""

import struct
from dataclasses import dataclass
from typing import Final, NamedTuple

import cbor2

from feltdb_async.core.read_plan import ReadPlan, Scan
from feltdb_async.core.schema import keys
from feltdb_async.errors import JournalCorruptionError, UnsupportedDurableFormatError

_BASE_FIELDS: Final = struct.Struct("<QqQQ")
# Follows the fields above. Format 2 lacks it.
_LOG_FIELDS: Final = struct.Struct("<QQ")
_TIME_FIELDS_OFFSET: Final = _BASE_FIELDS.size + _LOG_FIELDS.size
# Follows the fields above, and is omitted while all of it is at its default.
_TIME_FIELDS: Final = struct.Struct("<qq?qq")


class ClockReading(NamedTuple):
    """The wall clock and the monotonic clock at one instant."""

    wall_us: int
    monotonic_us: int


@dataclass(slots=True)
class StoreMetadata:
    """The counters and times of a store, which every batch rewrites."""

    revision: int = 0
    time_us: int = 0
    batch_count: int = 0
    """Distinguishes states with the same revision, since a batch need not contain a commit."""
    catalog_version: int = 0
    log_bytes: int = 0
    """The total size of the log entries after `unmeasured_revision`."""
    unmeasured_revision: int = 0
    """Above 0 in an upgraded or restored store, until maintenance has added the older log entries to `log_bytes`."""
    reset_at_us: int = 0
    """The store time just after the last reset, or 0 if there has been none."""
    pending_shift_us: int = 0
    """While a reset is in progress, the interval by which stored deadlines are being moved back."""
    clock_reading: ClockReading | None = None
    """The clocks at `time_us`, if that was ahead of the wall clock."""

    def pack(self) -> bytes:
        packed = _BASE_FIELDS.pack(self.revision, self.time_us, self.batch_count, self.catalog_version)
        packed += _LOG_FIELDS.pack(self.log_bytes, self.unmeasured_revision)
        if not self.reset_at_us and self.clock_reading is None:
            return packed
        reading = self.clock_reading
        return packed + _TIME_FIELDS.pack(self.reset_at_us, self.pending_shift_us, bool(reading), *reading or (0, 0))


def unpack_metadata(stored: bytes | None) -> StoreMetadata:
    if stored is None:
        raise JournalCorruptionError("The store's metadata entry is missing. Restore it from a backup.")
    metadata = StoreMetadata()
    base_fields = _BASE_FIELDS.unpack_from(stored)
    metadata.revision, metadata.time_us, metadata.batch_count, metadata.catalog_version = base_fields
    if len(stored) == _BASE_FIELDS.size:
        metadata.unmeasured_revision = metadata.revision
    else:
        metadata.log_bytes, metadata.unmeasured_revision = _LOG_FIELDS.unpack_from(stored, _BASE_FIELDS.size)
    if len(stored) > _TIME_FIELDS_OFFSET:
        metadata.reset_at_us, metadata.pending_shift_us, has_reading, *reading = _TIME_FIELDS.unpack(
            stored[_TIME_FIELDS_OFFSET:]
        )
        metadata.clock_reading = ClockReading(*reading) if has_reading else None
    return metadata


class StoreIdentity(NamedTuple):
    store_id: str
    format_version: int


def pack_identity(store_id: str, unfinished: bool = False) -> bytes:
    """Encode the identity. A store is `unfinished` while a copy is being written into it."""
    # It is CBOR in every format version, so that every release can read the version.
    mark = {"unfinished": True} if unfinished else {}
    return cbor2.dumps({"format": keys.FORMAT_VERSION, "store_id": store_id, **mark})


def is_unfinished(identity: bytes) -> bool:
    return "unfinished" in cbor2.loads(identity)


def build_initial_batch(store_id: str) -> dict[bytes, bytes | None]:
    return {keys.METADATA: StoreMetadata().pack(), keys.IDENTITY: pack_identity(store_id)}


def read_identity(for_bulk_load: bool) -> ReadPlan[StoreIdentity | None]:
    """Return the identity of a store in a supported format, or None if the backend is empty."""
    (stored,) = yield [keys.IDENTITY]
    if stored is None and not (yield Scan(keys.METADATA, keys.END, 1)):
        return None
    return parse_identity(stored or b"", for_bulk_load)


def parse_identity(stored: bytes, for_bulk_load: bool) -> StoreIdentity:
    try:
        identity = cbor2.loads(stored)
        version, store_id = int(identity["format"]), str(identity["store_id"])
    except cbor2.CBORDecodeError, LookupError, TypeError, ValueError:
        raise UnsupportedDurableFormatError("The backend holds data that is not a feltdb_async store.") from None
    check_format_version(version)
    if is_unfinished(stored) and not for_bulk_load:
        raise JournalCorruptionError(
            "This store is a backup, copy or restore that was not finished. Run that again, or delete the store."
        )
    return StoreIdentity(store_id, version)


def check_format_version(version: int) -> None:
    if version > keys.FORMAT_VERSION:
        raise UnsupportedDurableFormatError(
            f"The store has format version {version}, and this release reads up to {keys.FORMAT_VERSION}. "
            "Upgrade feltdb-async to open it."
        )
    if version < keys.OLDEST_FORMAT_VERSION:
        raise UnsupportedDurableFormatError(
            f"The store has format version {version}, which no release has had. "
            "Dump it with the code that wrote it, and restore the dump with this one."
        )
