"""Validation of an argument that may be any iterable, including an infinite one."""

from collections.abc import Iterable
from itertools import islice

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError


def collect_items[T](items: Iterable[T], name: str, max_count: int) -> list[T]:
    """Return the items of the argument `name` as a list. No more than `max_count + 1` of them are consumed."""
    # Iterating over text gives its characters, which is never what the caller intended.
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidRequestError(f"{name} must be a list, not {truncate_repr(items)}.")
    collected = list(islice(items, max_count + 1))
    if len(collected) > max_count:
        raise InvalidRequestError(f"{name} has more than the limit of {max_count:,} items.")
    return collected
