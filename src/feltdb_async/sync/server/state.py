"""The server's settings, and the names of its stored records."""

from dataclasses import dataclass
from typing import Final

from blake3 import blake3

from feltdb_async.core.encoding.identifiers import SystemName, UnloggedName
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.transaction.change_index import get_stream, make_tracked_id
from feltdb_async.core.transaction.procedure import RecordName
from feltdb_async.sync.server.policy import Policy
from feltdb_async.sync.tables import Table

GRANTS: Final = UnloggedName("_felt.sync.grants")
"""By stream and user: the user has had a row of that stream, and so may receive `DELETE_WINS` for its rows."""
PULLED: Final = UnloggedName("_felt.sync.pulled")
"""The rows that a user has pulled, as bitmaps indexed by `since` number, so that a page needs few writes."""
PUSHED: Final = UnloggedName("_felt.sync.pushed")
"""The rows of other users that `user` has written, or received in a verdict.

A user receives a tombstone only for a row that is in `PULLED` or `PUSHED`, or that the user added to its stream.
"""
COLUMN_TIMESTAMPS: Final = UnloggedName("_felt.sync.stamps")
"""By row: the hybrid timestamp of each column's last write."""
USERS: Final = UnloggedName("_felt.sync.users")
"""By user: `seen_at`, the time of a recent request, and `generation`, which the user's cursors carry."""
LOW_WATER_MARK: Final[RecordName] = (SystemName("_felt.sync.server"), "horizon")
"""The values that a cursor is validated against.

`reaped` is the number of the last removed tombstone, and `expired_eras` the last change of any expired era.
`epoch` is incremented to make all clients reload, and `generation` when the grants of inactive users expire.
"""

BLOCK_CHARACTERS: Final = 16
_ROWS_PER_BITMAP: Final = 1024


@dataclass(frozen=True, slots=True)
class Settings:
    tables: dict[str, Table]
    policy: Policy
    max_batch_size: int
    max_pull_scan: int
    tombstone_ttl_us: int
    mutation_log_ttl_us: int

    @property
    def history_ttl_us(self) -> int:
        """How long eras, and the grants of an inactive user, are kept."""
        return max(self.tombstone_ttl_us, self.mutation_log_ttl_us)


def get_row_stream(table: Table, row: Value) -> str:
    return get_stream(table.name, table.bucket, row)


def make_grant_name(user: str, stream: str) -> RecordName:
    return GRANTS, stream + user


def locate_pulled_bit(user: str, since: int) -> tuple[RecordName, int]:
    block, bit_index = divmod(since, _ROWS_PER_BITMAP)
    return (PULLED, f"{block:0{BLOCK_CHARACTERS}x}{user}"), 1 << bit_index


def make_pushed_name(user: str, stream: str, pk: str) -> RecordName:
    return PUSHED, stream + blake3(pack([user, pk])).hexdigest(16)


def make_row_metadata_name(collection: str, table: str, pk: str) -> RecordName:
    return collection, make_tracked_id(table, pk)
