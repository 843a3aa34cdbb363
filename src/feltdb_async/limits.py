"""The limits on a caller's input. They are the same on every backend."""

from dataclasses import dataclass
from typing import Final

_MIB: Final = 1024 * 1024

MAX_ID_BYTES: Final = 1024
MAX_COLLECTION_NAME_BYTES: Final = 255
MAX_VALUE_BYTES: Final = 16 * _MIB
MAX_VALUE_DEPTH: Final = 100
MAX_DECIMAL_DIGITS: Final = 1000
# Python's own limit for converting an integer to text. Computing a sort key needs that conversion.
MAX_INTEGER_DIGITS: Final = 4300
MAX_TRANSACTION_OPERATIONS: Final = 100_000
MAX_TRANSACTION_BYTES: Final = 64 * _MIB
# A commit holds the stored records that it writes or requires in memory, however small the request is.
MAX_TRANSACTION_STORED_BYTES: Final = 1024 * _MIB
TRANSACTION_LIST_ENTRY_BYTES: Final = 1024 * _MIB
MAX_PAGE_RECORDS: Final = 10_000
MAX_WHERE_CONDITIONS: Final = 100
MAX_WHERE_BYTES: Final = 32 * _MIB
MAX_IN_VALUES: Final = 10_000
MAX_SORT_FIELDS: Final = 16
# For each argument that takes an iterable and has no limit of its own.
MAX_ARGUMENT_ITEMS: Final = 100_000
MAX_NESTED_CHANGE_STEPS: Final = 1_000_000

# Writers wait while this much is queued for the commit actor.
MAX_QUEUE_BYTES: Final = 64 * _MIB
# No backend receives a longer key.
MAX_BACKEND_KEY_BYTES: Final = 2000
# A large read is split into chunks of about this size, and other tasks run between them.
TARGET_READ_BYTES: Final = _MIB


@dataclass(frozen=True, slots=True)
class Limits:
    """The limits, as `capabilities()` reports them."""

    id_bytes: int = MAX_ID_BYTES
    collection_name_bytes: int = MAX_COLLECTION_NAME_BYTES
    value_bytes: int = MAX_VALUE_BYTES
    value_depth: int = MAX_VALUE_DEPTH
    decimal_digits: int = MAX_DECIMAL_DIGITS
    transaction_operations: int = MAX_TRANSACTION_OPERATIONS
    transaction_bytes: int = MAX_TRANSACTION_BYTES
    page_records: int = MAX_PAGE_RECORDS
    where_conditions: int = MAX_WHERE_CONDITIONS
    in_values: int = MAX_IN_VALUES
    sort_fields: int = MAX_SORT_FIELDS
