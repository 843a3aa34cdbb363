"""The layout of a backend's key space. A change to it requires a new `FORMAT_VERSION`."""

from typing import Final

from feltdb_async.core.encoding.identifiers import parse_generation_time

FORMAT_VERSION: Final = 3
OLDEST_FORMAT_VERSION: Final = 2

# The metadata and the newest log entry are adjacent, so that a commit modifies one B-tree page for both.
METADATA: Final = b"\x00"
LOG: Final = b"\x01"
IDENTITY: Final = b"\x02"
CATALOG: Final = b"\x03"
BUILDS: Final = b"\x04"
VERSION_HIGH_WATER_MARKS: Final = b"\x05"
RESERVATIONS: Final = b"\x06"
TIME_RESET_CURSOR: Final = b"\x0f"
RECORDS: Final = b"\x10"
INDEXES: Final = b"\x11"
EXPIRIES: Final = b"\x12"
HISTORY: Final = b"\x13"
# Adjacent to the idempotency records, so that one range covers both.
BACK_REFERENCES: Final = b"\x14"
IDEMPOTENCY_RECORDS: Final = b"\x15"
GENERATED_IDEMPOTENCY_RECORDS: Final = b"\x16"
END: Final = b"\xff"

_MAX_REVISION: Final = 2**64 - 1


def compute_prefix_end(prefix: bytes) -> bytes:
    """Return the lowest key that is above all keys with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return b"%b%c" % (stem[:-1], stem[-1] + 1)


def _encode_with_length(name: str) -> bytes:
    encoded = name.encode()
    return b"%c%b" % (len(encoded), encoded)


def make_records_prefix(collection: str) -> bytes:
    """Return the key prefix of `collection`. A record's key is this prefix followed by its id."""
    return RECORDS + _encode_with_length(collection)


def split_record_key(key: bytes) -> tuple[str, str]:
    """Return the collection and the id."""
    id_start = 2 + key[1]
    return key[2:id_start].decode(), key[id_start:].decode()


def make_high_water_mark_key(collection: str) -> bytes:
    return VERSION_HIGH_WATER_MARKS + collection.encode()


def make_log_key(last_revision: int) -> bytes:
    """Return the key of the log entry that ends at `last_revision`. Newer entries have lower keys."""
    return LOG + (_MAX_REVISION - last_revision).to_bytes(8)


def parse_log_key(key: bytes) -> int:
    """Return the last revision of the log entry under `key`."""
    return _MAX_REVISION - int.from_bytes(key[1:])


def make_generated_idempotency_bound(at_us: int) -> bytes:
    """Return the lowest key for ids generated at `at_us`. The keys sort by time, so the expired ones are one range."""
    return GENERATED_IDEMPOTENCY_RECORDS + max(0, at_us).to_bytes(8)


def make_idempotency_key(transaction_id: str, principal: str | None = None) -> bytes:
    if (at_us := parse_generation_time(transaction_id)) is not None:
        return make_generated_idempotency_bound(at_us) + transaction_id[-18:].encode() + (principal or "").encode()
    return IDEMPOTENCY_RECORDS + _encode_with_length(principal or "") + transaction_id.encode()


def make_index_prefix(number: int) -> bytes:
    return INDEXES + number.to_bytes(4)


def make_build_progress_key(number: int) -> bytes:
    return BUILDS + number.to_bytes(4)


def make_expiry_key(expires_us: int, record_key: bytes) -> bytes:
    return EXPIRIES + expires_us.to_bytes(8) + record_key


def get_expiry_time(key: bytes) -> int:
    """Return the time, in microseconds, within an expiry key."""
    return int.from_bytes(key[1:9])


def get_expiring_record_key(key: bytes) -> bytes:
    """Return the record key within an expiry key."""
    return key[9:]


def make_history_prefix(record_key: bytes) -> bytes:
    return HISTORY + len(record_key).to_bytes(2) + record_key


def make_back_reference_prefix(record_key: bytes) -> bytes:
    return BACK_REFERENCES + len(record_key).to_bytes(2) + record_key


def split_history_key(key: bytes) -> tuple[bytes, int]:
    """Return the record key and the revision."""
    return key[3:-9], int.from_bytes(key[-9:-1])


def split_idempotency_key(key: bytes) -> tuple[str, str | None]:
    """Return the transaction id and the principal."""
    principal, transaction_id = split_record_key(key)
    return transaction_id, principal or None
