"""Unique constraints: each combination of values has a unique key, whose entry names the record that owns it.

A commit checks a constraint with one batch of point reads. Invariants, once a constraint is ready:

- Every live record owns the unique key of each of its combinations.
- The exception is a duplicate that format 2 accepted (see `core/maintenance/recheck.py`). It is stored under the unique
  key followed by the record's id. A write may keep such a duplicate, but never adds one.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from itertools import product
from operator import attrgetter
from typing import Any, Final, NamedTuple

from blake3 import blake3

from feltdb_async.core.encoding.field_paths import MISSING, Path, find_values, parse_list_index, serialize_path
from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.read_plan import RangeCursor, ReadPlan
from feltdb_async.core.schema.catalog import IndexDefinition
from feltdb_async.core.schema.indexes import MAX_KEY_BYTES
from feltdb_async.core.schema.keys import compute_prefix_end
from feltdb_async.core.transaction.batch_state import BatchState, Writes
from feltdb_async.errors import (
    ConditionFailure,
    ContractViolationError,
    FeltDBError,
    InvalidRequestError,
    UniqueViolationError,
)

type UniqueKeys = Mapping[bytes, Sequence[Any]]
"""Unique keys, each with its combination of values."""

NO_UNIQUE_KEYS: Final[UniqueKeys] = {}


class _ParallelListsError(Exception):
    """Two fields have several values each, in different lists."""


def find_unique_keys(unique: IndexDefinition, value: Value) -> UniqueKeys | None:
    """Return the unique keys that `value` must own. A combination with a missing or None field has none.

    Fields within one list are combined element by element. The result is None if the fields have several values in each
    of two different lists, since the number of their combinations would be unbounded.
    """
    if not unique.nested_positions:
        values = [value.get(path[0]) for path, _ in unique.terms]
        return NO_UNIQUE_KEYS if None in values else {_make_unique_key(unique, values): values}
    try:
        rows = _combine_values(value, {position: path for position, (path, _) in enumerate(unique.terms)})
    except _ParallelListsError:
        return None
    combinations = [[row[position] for position in sorted(row)] for row in rows]
    return {_make_unique_key(unique, values): values for values in combinations}


def _make_unique_key(unique: IndexDefinition, values: Sequence[Any]) -> bytes:
    joined = b"".join(map(encode_sort_key, values))
    return unique.prefix + (joined if len(joined) < MAX_KEY_BYTES else b"\xff" + blake3(joined).digest())


def _combine_values(node: Any, paths: dict[int, Path]) -> list[dict[int, Any]]:
    """Return the combinations of the values that `paths` reach from `node`, each by field position."""
    if node is None or node is MISSING:
        return []
    factors: list[list[dict[int, Any]]] = []
    groups: dict[str | None, dict[int, Path]] = {}
    for position, path in paths.items():
        if not path:
            factors.append([{position: node}])
        elif type(node) is list and parse_list_index(path[0]) is None:
            groups.setdefault(None, {})[position] = path
        else:
            groups.setdefault(path[0], {})[position] = path[1:]
    for segment, remaining in groups.items():
        children = node if segment is None else find_values(node, (segment,))
        factors.append([row for child in children for row in _combine_values(child, remaining)])
    if len(factors) == 1:
        return factors[0]
    if all(factors) and sum(len(rows) > 1 for rows in factors) > 1:
        raise _ParallelListsError
    return [{position: item for row in rows for position, item in row.items()} for rows in product(*factors)]


def pack_owner(id: bytes, expires_us: int) -> bytes:
    return expires_us.to_bytes(8) + id


def get_owner_id(owner: bytes | None) -> bytes | None:
    return owner and owner[8:]


def find_conflicting_id(owner: bytes | None, id: bytes, now_us: int) -> str | None:
    """Return the id in the stored entry `owner`, unless it is `id` or its record has expired."""
    if owner is None or owner[8:] == id or 0 < int.from_bytes(owner[:8]) <= now_us:
        return None
    return owner[8:].decode()


def find_other_owner(
    unique_key: bytes, id: bytes, now_us: int, pending: Mapping[bytes, bytes | None]
) -> ReadPlan[str | None]:
    """Return the id of another live record that owns `unique_key` or is stored as its duplicate.

    `pending` overrides the stored entries.
    """
    cursor = RangeCursor(unique_key, compute_prefix_end(unique_key))
    while pairs := (yield from cursor.read_next()):
        for key, owner in pairs:
            if conflicting_id := find_conflicting_id(pending.get(key, owner), id, now_us):
                return conflicting_id
    return None


class UniqueKeyChange(NamedTuple):
    """The effect of one write on one unique constraint."""

    unique: IndexDefinition
    id: bytes
    expires_us: int
    old_keys: UniqueKeys
    new_keys: UniqueKeys
    was_live: bool
    has_duplicates: bool
    """Whether the constraint may have duplicates from format 2."""


class _Insertion(NamedTuple):
    change: UniqueKeyChange
    unique_key: bytes
    is_new: bool


def update_unique_keys(state: BatchState, changes: Sequence[UniqueKeyChange]) -> ReadPlan[Writes]:
    """Return the writes that apply `changes`, or raise if they violate a constraint.

    The old unique keys are deleted before the new ones are inserted, so that one commit can swap two values.
    """
    released_keys = [(unique_key, change.id) for change in changes for unique_key in change.old_keys]
    released_keys += [
        (unique_key + change.id, change.id)
        for change in changes
        if change.has_duplicates
        for unique_key in change.old_keys
    ]
    insertions = [
        _Insertion(change, unique_key, unique_key not in change.old_keys or not change.was_live)
        for change in changes
        for unique_key in change.new_keys
    ]
    yield from state.load([key for key, _ in released_keys] + [insertion.unique_key for insertion in insertions])
    cache, now_us = state.cache, state.now_us
    writes: Writes = {key: None for key, id in released_keys if get_owner_id(cache[key]) == id}
    # The records that keep a value come first, so that a violation is attributed to the record that adds it.
    for (unique, id, expires_us, _, new_keys, _, has_duplicates), unique_key, is_new in sorted(insertions, key=_is_new):
        if has_duplicates and not is_new:
            entry_key = unique_key if get_owner_id(cache[unique_key]) == id else unique_key + id
            writes[entry_key] = pack_owner(id, expires_us)
            continue
        conflicting_id = find_conflicting_id(writes.get(unique_key, cache[unique_key]), id, now_us)
        if conflicting_id is None and has_duplicates:
            conflicting_id = yield from find_other_owner(unique_key, id, now_us, ChainMap(writes, cache))
        if conflicting_id is None:
            writes[unique_key] = pack_owner(id, expires_us)
        # The build reports a duplicate that existed before it began.
        elif unique.ready or is_new:
            raise make_duplicate_error(unique, id.decode(), conflicting_id, new_keys[unique_key])
    return {key: owner for key, owner in writes.items() if owner != cache[key]}


_is_new: Final = attrgetter("is_new")


def describe_duplicate(unique: IndexDefinition, id: str, conflicting_id: str, values: Sequence[Any]) -> str:
    fields = zip(unique.declared_terms, values, strict=True)
    shared_values = ", ".join(
        f"{truncate_repr(serialize_path(path))} = {truncate_repr(value)}" for (path, _), value in fields
    )
    return (
        f"The records {truncate_repr(conflicting_id)} and {format_record_name(unique.collection, id)} cannot both have "
        f"{shared_values}, which the {'contract' if unique.by_contract else 'index'} makes unique."
    )


def make_duplicate_error(unique: IndexDefinition, id: str, conflicting_id: str, values: Sequence[Any]) -> FeltDBError:
    message = f"{describe_duplicate(unique, id, conflicting_id, values)} Nothing was changed."
    failure = ConditionFailure("unique", unique.collection, id, None, conflicting_id)
    error = ContractViolationError(message) if unique.by_contract else UniqueViolationError(message, failure)
    error.record = unique.collection, id
    return error


def describe_parallel_lists(unique: IndexDefinition, id: str) -> str:
    fields = ", ".join(truncate_repr(serialize_path(path)) for path, _ in unique.declared_terms)
    return (
        f"The record {format_record_name(unique.collection, id)} has several values in each of two different lists for "
        f"the unique index on {fields}, which allows that for one list only."
    )


def make_parallel_lists_error(unique: IndexDefinition, id: str) -> FeltDBError:
    return InvalidRequestError(f"{describe_parallel_lists(unique, id)} Nothing was changed.")
