"""The changes of `update` and `upsert`: encoded in the caller's task, merged inside the commit.

Encoded changes are `[operands, verbs]`, two maps by literal top-level field name. If there are nested changes, a third
item lists them as `[path, verb, operand, is_dotted]`, in the order in which they apply. That order does not depend on
the order of the caller's dict, because the request digest covers it.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, DecimalException, Inexact
from functools import partial
from itertools import pairwise
from typing import Any, Final, NamedTuple

from feltdb_async.core.encoding.field_paths import (
    ID_PATH,
    MISSING,
    Field,
    Path,
    parse_list_index,
    parse_path,
    serialize_path,
)
from feltdb_async.core.encoding.msgpack_codec import DICT_TYPES, convert_to_base_type, join_packed, pack, pack_native
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.times import NO_TIME, Duration, to_datetime, to_duration_us
from feltdb_async.core.encoding.values import (
    Transform,
    Value,
    decode,
    encode,
    encode_value,
    get_type_name,
    has_too_many_digits,
    truncate_repr,
)
from feltdb_async.core.transaction.path_updates import PathEditor
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_DECIMAL_DIGITS, MAX_INTEGER_DIGITS, MAX_VALUE_BYTES, MAX_VALUE_DEPTH

type Changes = dict[Any, Any]
"""New values or transforms, by field. A key is a path, as in `where`."""

type Merge = Callable[[Value, bytes, int], tuple[Value, bytes]]
"""Takes the stored value, the encoded changes and the store time. Returns the merged value and its encoding."""

READING_VERBS: Final = ("increment", "array_union", "array_remove")

type _ChangeFields = tuple[Path, str | None, Any, bool]
"""A `Change`, or a plain tuple of its fields, which is several times faster to create."""

_NUMBER_TYPES: Final = (int, float, Decimal)
_MONGODB_OPERATORS: Final = {
    "$set": "{field: value}",
    "$inc": "{field: Increment(amount)}",
    "$unset": "{field: Unset()}",
    "$push": "{field: ArrayUnion(item)}",
    "$addToSet": "{field: ArrayUnion(item)}",
    "$pull": "{field: ArrayRemove(item)}",
    "$pullAll": "{field: ArrayRemove(*items)}",
    "$currentDate": "{field: CommitTime()}",
    **dict.fromkeys(("$setOnInsert", "$mul", "$min", "$max", "$rename", "$pop"), "db.transact"),
}
_EXACT_CONTEXT: Final = Context(prec=MAX_DECIMAL_DIGITS, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[Inexact])
# Converting an integer to a Decimal takes time that is quadratic in its length.
_MAX_INTEGER_WITH_DECIMAL: Final = 10 ** (2 * MAX_DECIMAL_DIGITS)


@dataclass(frozen=True, slots=True)
class Increment(Transform):
    """Adds to a numeric field. A missing field counts as 0.

    The commit raises `InvalidRequestError` if the field is not a number, or if a `float` is combined with a `Decimal`.

    Args:
        amount: The number to add, which may be negative.
    """

    amount: int | float | Decimal = 1


@dataclass(frozen=True, slots=True, init=False)
class ArrayUnion(Transform):
    """Appends each item that a list field does not already contain. A missing field counts as an empty list.

    The commit raises `InvalidRequestError` if the field is not a list.

    Args:
        *items: The items to append, in order.
    """

    items: tuple[Any, ...]

    def __init__(self, *items: Any) -> None:
        object.__setattr__(self, "items", items)


@dataclass(frozen=True, slots=True, init=False)
class ArrayRemove(Transform):
    """Removes every occurrence of each item from a list field. A missing field counts as an empty list.

    The commit raises `InvalidRequestError` if the field is not a list.

    Args:
        *items: The items to remove.
    """

    items: tuple[Any, ...]

    def __init__(self, *items: Any) -> None:
        object.__setattr__(self, "items", items)


@dataclass(frozen=True, slots=True)
class Unset(Transform):
    """Removes a field, if it exists."""


@dataclass(frozen=True, slots=True)
class CommitTime(Transform):
    """Sets a field to the store time of the commit. Unlike `datetime.now()`, it has the same digest on a retry.

    Args:
        plus: An interval to add, in seconds or as a `timedelta`.
    """

    plus: Duration = 0


class Change(NamedTuple):
    """One entry of the changes."""

    path: Path
    verb: str | None
    """The name of the transform, or None to set the field to `operand`."""
    operand: Any
    is_dotted: bool = False
    """Whether the key was dotted text, which a top-level field of the same name makes ambiguous."""

    @property
    def is_relative(self) -> bool:
        """Whether the new value of the top-level field depends on its current value."""
        return self.verb in READING_VERBS or len(self.path) > 1


def encode_changes(changes: object) -> bytes:
    """Validate and encode a caller's dict of changes."""
    if not isinstance(changes, DICT_TYPES):
        raise InvalidRequestError(f"The changes must be a dict, not {get_type_name(changes)}.")
    parsed = []
    for key, change in changes.items():
        path = parse_path(key)
        if path == ID_PATH:
            raise InvalidRequestError("changes has the key '$id', but an id cannot change. ('$id',) is a field name.")
        if key in _MONGODB_OPERATORS:
            raise InvalidRequestError(
                f"changes has the MongoDB operator {truncate_repr(key)}. Use {_MONGODB_OPERATORS[key]}, "
                f"or the key {path!r} for a field of that name."
            )
        verb, operand = _serialize_transform(key, change) if isinstance(change, Transform) else (None, change)
        parsed.append((path, verb, operand, len(path) > 1 and isinstance(key, str)))
    return pack_changes(parsed)


def to_literal_changes(fields: object) -> Any:
    """Return changes in which each key of `fields` is a literal top-level name. Invalid input is returned as it is."""
    return {(name,): change for name, change in fields.items()} if isinstance(fields, DICT_TYPES) else fields


def pack_changes(changes: Sequence[_ChangeFields]) -> bytes:
    """Validate and encode parsed changes."""
    operands, verbs, nested = {}, {}, []
    for change in changes:
        path, verb, operand, _ = change
        if len(path) > 1:
            nested.append(change)
        else:
            operands[path[0]] = operand
            if verb is not None:
                verbs[path[0]] = verb
    if len(operands) < len(changes):
        _check_disjoint(change[0] for change in changes)
    parts = [encode_value(operands, "changes"), pack_native(verbs)]
    if nested:
        parts.append(_pack_nested(nested, sum(map(len, parts))))
    return join_packed(*parts)


def _check_disjoint(paths: Iterable[Path]) -> None:
    for first, second in pairwise(sorted(paths)):
        if second[: len(first)] == first:
            raise InvalidRequestError(
                f"changes has both {truncate_repr(serialize_path(first))} and {truncate_repr(serialize_path(second))}, "
                "which overlap."
            )


def _pack_nested(changes: list[_ChangeFields], size: int) -> bytes:
    # A change to one list element applies after, and so overrides, a change to every element.
    changes.sort(key=lambda change: (sum(parse_list_index(name) is not None for name in change[0]), change[0]))
    items = []
    for path, verb, operand, is_dotted in changes:
        name = f"changes[{truncate_repr(serialize_path(path))}]"
        if len(path) > MAX_VALUE_DEPTH:
            raise InvalidRequestError(f"{name} has {len(path):,} segments; the maximum is {MAX_VALUE_DEPTH}.")
        items.append(join_packed(pack(path), pack(verb), encode(operand, name, len(path) + 1), pack(is_dotted)))
        size += len(items[-1])
        if size > MAX_VALUE_BYTES:
            raise InvalidRequestError(f"changes is over the limit of {MAX_VALUE_BYTES:,} bytes.")
    return pack([*map(decode, items)])


def unpack_changes(encoded: bytes) -> list[Change]:
    """Return encoded changes in the order in which they apply."""
    operands, verbs, *nested = decode(encoded)
    changes = [Change((name,), verbs.get(name), operand) for name, operand in operands.items()]
    return changes + _to_changes(*nested) if nested else changes


def _to_changes(nested: list[list[Any]]) -> list[Change]:
    return [Change(tuple(path), verb, operand, is_dotted) for path, verb, operand, is_dotted in nested]


def _serialize_transform(field: Field, transform: Transform) -> tuple[str, Any]:
    if isinstance(transform, Increment):
        if (
            type(transform.amount) not in _NUMBER_TYPES
            and type(convert_to_base_type(transform.amount)) not in _NUMBER_TYPES
        ):
            raise InvalidRequestError(
                f"changes[{truncate_repr(field)}]: Increment takes a number, not {truncate_repr(transform.amount)}."
            )
        return "increment", transform.amount
    if isinstance(transform, CommitTime):
        return "commit_time", 0 if transform.plus in NO_TIME else to_duration_us(transform.plus, "CommitTime's plus")
    if isinstance(transform, ArrayUnion):
        return "array_union", transform.items
    if isinstance(transform, ArrayRemove):
        return "array_remove", transform.items
    return "unset", None


def merge_changes(stored: Value, changes: bytes, now_us: int) -> tuple[Value, bytes]:
    """Return a copy of `stored` with the encoded `changes` applied, and its bytes."""
    value = stored.copy()
    operands, verbs, *nested = decode(changes)
    for field, operand in operands.items():
        verb = verbs.get(field)
        if verb is None:
            value[field] = operand
        elif verb == "unset":
            value.pop(field, None)
        else:
            value[field] = _compute_value(field, verb, operand, now_us, value.get(field, MISSING))
    if nested:
        _apply_nested(value, _to_changes(*nested), now_us)
        # A path through a list repeats its operand, so the size and depth must be validated before encoding.
        return value, encode(value, "the merged value", is_stored=True)
    # The stored value and the changes are both valid, so only the combined size can exceed a limit.
    body = pack(value)
    return value, body if len(body) <= MAX_VALUE_BYTES else encode(value, "the merged value", is_stored=True)


def _apply_nested(value: Value, changes: list[Change], now_us: int) -> None:
    editor = PathEditor(value)
    for path, verb, operand, is_dotted in changes:
        if is_dotted and (name := ".".join(path)) in value:
            raise InvalidRequestError(
                f"The key {truncate_repr(name)} of changes is ambiguous, because the record has a top-level field of "
                f"that name. Use {truncate_repr((name,))} for that field, or {truncate_repr(path)} for the nested one. "
                "Nothing was written."
            )
        editor.update_path(path, partial(_compute_value, serialize_path(path), verb, operand, now_us), verb == "unset")


def _compute_value(field: Field, verb: str | None, operand: Any, now_us: int, current: Any) -> Any:
    """Return the new value of `field`. `MISSING` stands for an absent field, in `current` and in the result."""
    if verb == "increment":
        return _add_numbers(field, 0 if current is MISSING else current, operand)
    if verb is None:
        return operand
    if verb == "unset":
        return MISSING
    if verb == "commit_time":
        return to_datetime(now_us + operand)
    return _edit_list(field, [] if current is MISSING else current, operand, verb == "array_union")


def _add_numbers(field: Field, number: Any, amount: Any) -> Any:
    if type(number) is type(amount) is int:
        total = number + amount
        if has_too_many_digits(total) and not has_too_many_digits(number):
            raise InvalidRequestError(
                f"Cannot increment the field {truncate_repr(field)}: the sum has over {MAX_INTEGER_DIGITS:,} digits."
            )
        return total
    types = {type(number), type(amount)}
    if type(number) not in _NUMBER_TYPES or types == {float, Decimal}:
        raise InvalidRequestError(
            f"Cannot increment the field {truncate_repr(field)} by {truncate_repr(amount)}: it holds "
            f"{truncate_repr(number)}."
        )
    with suppress(OverflowError, DecimalException):
        if Decimal not in types:
            return number + amount
        if not any(type(term) is int and abs(term) > _MAX_INTEGER_WITH_DECIMAL for term in (number, amount)):
            return _EXACT_CONTEXT.add(number, amount)
    raise InvalidRequestError(f"Cannot increment the field {truncate_repr(field)}: the sum has too many digits.")


def _edit_list(field: Field, members: Any, items: list[Any], is_union: bool) -> list[Any]:
    if type(members) is not list:
        raise InvalidRequestError(f"The field {truncate_repr(field)} holds {truncate_repr(members)}, not a list.")
    if not is_union:
        removed_keys = set(map(encode_sort_key, items))
        return [member for member in members if encode_sort_key(member) not in removed_keys]
    result, member_keys = list(members), set(map(encode_sort_key, members))
    for item in items:
        if (key := encode_sort_key(item)) not in member_keys:
            member_keys.add(key)
            result.append(item)
    return result
