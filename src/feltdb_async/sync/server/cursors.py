"""Pull cursors.

A cursor is `[start:]high[@epoch[-era]]`. `high` is the last change examined, and `start` is where an unfinished pull
began. `epoch` changes when the client must reload. `era` identifies the history that `high` belongs to.
"""

import re
from typing import Final, NamedTuple

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError

_STORE_ID_LENGTH: Final = 12
_CURSOR: Final = re.compile(r"(?:([0-9]{1,18}):)?([0-9]{1,18})(?:@([0-9a-f.]{1,64})(?:-([0-9a-f]{1,32}))?)?")


class Cursor(NamedTuple):
    start: int
    high: int
    epoch: str | None
    era: str | None


def parse_cursor(text: object, field: str) -> Cursor:
    if not isinstance(text, str) or (match := _CURSOR.fullmatch(text)) is None:
        raise InvalidRequestError(f'{field} must be "0" or a cursor that a pull returned, not {truncate_repr(text)}.')
    return Cursor(int(match[1] or match[2]), int(match[2]), match[3], match[4])


def is_from_other_store(cursor: Cursor, store_id: str) -> bool:
    return cursor.epoch is not None and not cursor.epoch.startswith(store_id[:_STORE_ID_LENGTH])


def format_epoch(store_id: str, reload_count: int, generation: int) -> str:
    """Return the epoch of a cursor. A restored backup has another `store_id`, and `generation` is the user's."""
    epoch = f"{store_id[:_STORE_ID_LENGTH]}.{reload_count:x}"
    return f"{epoch}.{generation:x}" if generation else epoch
