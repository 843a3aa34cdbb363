"""The conditions of a `where`, as sets and intervals of sort keys.

A scan tests a record's keys against them, and an index reads exactly those keys, so the two cannot disagree. A
condition holds if it holds for any value that its path reaches, except that `!=` is the complement of `==`.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from datetime import date, datetime
from operator import attrgetter
from typing import Any, Final, NamedTuple, cast

from feltdb_async.core.encoding.field_paths import (
    ID_PATH,
    MISSING,
    Field,
    Path,
    find_values,
    parse_path,
    serialize_path,
)
from feltdb_async.core.encoding.msgpack_codec import DICT_TYPES
from feltdb_async.core.encoding.sort_keys import (
    HIGHEST_KIND,
    KEY_BY_TYPE,
    MISSING_KEY,
    NONE_KEY,
    encode_prefix_key,
    encode_sort_key,
    get_midnight_key,
    get_utc_date_key,
    invert_key,
)
from feltdb_async.core.encoding.values import Value, decode, encode, truncate_repr
from feltdb_async.core.schema.keys import compute_prefix_end
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_IN_VALUES, MAX_WHERE_BYTES, MAX_WHERE_CONDITIONS

type Where = Mapping[Any, Any] | Sequence[tuple[Field, str, Any]]
"""Conditions `(field, operator, value)` that must all hold, or a dict of fields and the values they must equal."""

OPERATORS: Final = ("==", "!=", "<", "<=", ">", ">=", "in", "contains", "starts_with", "exists")
_RANGE_OPERATORS: Final = ("<", "<=", ">", ">=")
_NAN_KEY: Final = encode_sort_key(math.nan)

# An ASCII operand shorter than this needs no validation and no copy.
_MAX_UNCHECKED_TEXT_LENGTH: Final = 1000

_MONGODB_OPERATORS: Final = {
    **{
        f"${name}": f'Use where=[(field, "{operator}", value)].'
        for name, operator in [("eq", "=="), ("ne", "!="), ("lt", "<"), ("lte", "<="), ("gt", ">"), ("gte", ">=")]
    },
    "$in": 'Use where=[(field, "in", values)].',
    "$nin": 'Use one condition (field, "!=", value) for each value.',
    "$all": 'Use one condition (field, "contains", value) for each value.',
    "$exists": 'Use where=[(field, "exists", True)].',
    "$regex": 'Use where=[(field, "contains", text)] or "starts_with".',
    "$elemMatch": 'Use a path through the list, as in where=[("lines.sku", "==", value)].',
    "$and": "Use a list of (field, operator, value), which must all hold.",
    "$or": 'Or is not supported across fields: use where=[(field, "in", values)], or one query for each alternative.',
    **dict.fromkeys(
        ("$not", "$nor", "$size", "$mod", "$expr", "$where"),
        f"Use where=[(field, operator, value)] with one of: {', '.join(OPERATORS)}.",
    ),
}

type StoredForm = Callable[[Path, str, Any], Any]
"""Takes a path, an operator and an operand, and returns the operand as a model stores it."""


class KeyInterval(NamedTuple):
    """The keys between two prefixes. An inclusive bound includes every key that starts with it."""

    low: bytes
    includes_low: bool
    high: bytes
    includes_high: bool

    def invert(self) -> KeyInterval:
        return KeyInterval(invert_key(self.high), self.includes_high, invert_key(self.low), self.includes_low)


class QueryPredicate:
    """One condition. A value satisfies it if its sort key is among `points` or within `intervals`.

    For `contains`, both describe the members of a list, and text or bytes can also satisfy it by a substring.
    """

    __slots__ = ("byte_count", "edges", "interval", "intervals", "operand", "operator", "path", "points")

    def __init__(self, path: Path, operator: str, operand: Any, byte_count: int = 0) -> None:
        self.byte_count = byte_count
        """The encoded size of the path and operand, if they came from a caller."""
        self.path = path
        self.operator = operator
        self.operand = operand
        self.points: AbstractSet[bytes] = frozenset()
        self.interval: KeyInterval | None = None
        """The range that the operator describes within the operand's own kind, or None if it tests for equality."""
        self.intervals: Sequence[KeyInterval] = ()
        """Disjoint. Those of an equality hold the datetimes within the days of its date operands."""
        if operator == "exists" and not operand:
            self.points = {MISSING_KEY}
        elif operator == "in":
            self._set_equal_values(operand)
        elif operator in ("==", "!=", "contains"):
            self._set_equal_values((operand,))
        else:
            self.interval = _get_interval(operator, operand)
            self.intervals = _get_matching_intervals(operator, operand, self.interval)
        self.edges = _get_edges(self.intervals) if self.intervals else None

    def _set_equal_values(self, operands: Sequence[Any]) -> None:
        self.points = points = set(map(encode_sort_key, operands))
        if NONE_KEY in points and self.operator != "contains":
            points.add(MISSING_KEY)
        if date in map(type, operands):
            days = sorted({operand.toordinal() for operand in operands if type(operand) is date})
            self.intervals = [
                KeyInterval(get_midnight_key(day), True, get_midnight_key(day + 1), False) for day in days
            ]

    @property
    def substring_interval(self) -> KeyInterval | None:
        """The keys of the values that `contains` may match by a substring, which only the value itself can confirm."""
        if self.operator == "contains" and type(self.operand) in (str, bytes):
            return _get_interval("starts_with", self.operand[:0])
        return None

    def matches(self, id: str, value: Value) -> bool:
        path = self.path
        test = self._test_container if self.operator == "contains" else self._test_value
        if len(path) > 1:
            found = find_values(value, path)
            is_found = test(found[0]) if len(found) == 1 else any(map(test, found))
        else:
            is_found = test(value.get(path[0], MISSING) if path else id)
        return is_found != (self.operator == "!=")

    def _test_value(self, found: Any) -> bool:
        key = MISSING_KEY if found is MISSING else KEY_BY_TYPE[type(found)](found)
        return key in self.points or (self.edges is not None and bisect_right(self.edges, key) % 2 == 1)

    def _test_container(self, found: Any) -> bool:
        if type(found) is not list:
            return type(found) is type(self.operand) and type(found) in (str, bytes) and self.operand in found
        return (
            any(map(self._test_value, found))
            if self.intervals
            else not self.points.isdisjoint(map(encode_sort_key, found))
        )

    def serialize(self) -> list[Any]:
        return [self.path, self.operator, self.operand]


def matches_all(predicates: Sequence[QueryPredicate], id: str, value: Value) -> bool:
    for condition in predicates:  # noqa: SIM110 (a generator costs more than a scan can spare)
        if not condition.matches(id, value):
            return False
    return True


def _get_interval(operator: str, operand: Any) -> KeyInterval:
    if operator == "exists":
        return KeyInterval(NONE_KEY, True, HIGHEST_KIND, True)
    if operator == "starts_with":
        return KeyInterval(encode_prefix_key(operand), True, encode_prefix_key(operand), True)
    return _get_range_interval(operator, encode_sort_key(operand))


def _get_range_interval(operator: str, key: bytes) -> KeyInterval:
    if operator in ("<", "<="):
        return KeyInterval(key[:1], True, key, operator == "<=")
    return KeyInterval(key, operator == ">=", key[:1], True)


def _get_matching_intervals(operator: str, operand: Any, interval: KeyInterval) -> list[KeyInterval]:
    """Return `interval` without NaN, and the interval in which dates and datetimes compare by their UTC date."""
    if interval.low == _NAN_KEY[:1]:
        return [interval._replace(low=_NAN_KEY, includes_low=False)]
    if type(operand) is datetime:
        return [interval, _get_range_interval(operator, get_utc_date_key(operand))]
    if type(operand) is date:
        midnight = get_midnight_key(operand.toordinal() + (operator in ("<=", ">")))
        return [interval, _get_range_interval("<" if operator in ("<", "<=") else ">=", midnight)]
    return [interval]


def _get_edges(intervals: Sequence[KeyInterval]) -> list[bytes]:
    """Return the sorted start and stop keys of `intervals`. A key is within one if an odd number are at or below it."""
    edges: list[bytes] = []
    for low, includes_low, high, includes_high in intervals:
        edges += low if includes_low else compute_prefix_end(low), compute_prefix_end(high) if includes_high else high
    return sorted(edges)


def parse_where(where: object, convert_operand: StoredForm | None = None) -> list[QueryPredicate]:
    if where is None:
        return []
    if not isinstance(where, (dict, list, tuple, Mapping)):
        raise InvalidRequestError(
            f"where must be a dict or a list of (field, operator, value), not {truncate_repr(where)}."
        )
    if len(where) > MAX_WHERE_CONDITIONS:
        raise InvalidRequestError(f"where has {len(where):,} conditions, but may have at most {MAX_WHERE_CONDITIONS}.")
    if isinstance(where, (list, tuple)):
        return _parse_conditions(where, convert_operand)
    for field, operand in where.items():
        _reject_mongodb_syntax(field, operand)
    predicates = _parse_conditions([(field, "==", operand) for field, operand in where.items()], convert_operand)
    # A dict's order must not change a cursor or a digest.
    return sorted(predicates, key=attrgetter("path")) if len(predicates) > 1 else predicates


def parse_equalities(fields: Mapping[Any, Any], convert_operand: StoredForm | None) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the operand of each item. Unlike `parse_where`, this leaves the operands to be validated."""
    for field, operand in fields.items():
        _reject_mongodb_syntax(field, operand)
        path = parse_path(field)
        yield path, convert_operand(path, "==", operand) if convert_operand and path else operand


def _reject_mongodb_syntax(field: object, operand: object) -> None:
    if field in _MONGODB_OPERATORS:
        raise _make_mongodb_error(str(field), f"For a field of that name, use the key {(field,)!r}.")
    if isinstance(operand, DICT_TYPES) and (names := _MONGODB_OPERATORS.keys() & operand.keys()):
        raise _make_mongodb_error(min(names), 'To match a stored dict with that key, use (field, "==", value).')


def _make_mongodb_error(name: str, literal_advice: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name!r} is a MongoDB operator, but a dict tests only for equality. "
        f"{_MONGODB_OPERATORS[name]} {literal_advice}"
    )


def check_where_bytes(byte_count: int, name: str) -> None:
    if byte_count > MAX_WHERE_BYTES:
        raise InvalidRequestError(
            f"The fields and operands of {name} exceed the limit of {MAX_WHERE_BYTES:,} bytes in total."
        )


def _parse_conditions(conditions: Sequence[object], convert_operand: StoredForm | None) -> list[QueryPredicate]:
    """Each predicate holds copies of its operand, so the total size is checked before the next one is parsed."""
    predicates, byte_count = [], 0
    for condition in conditions:
        predicates.append(parsed := _parse_condition(condition, convert_operand))
        check_where_bytes(byte_count := byte_count + parsed.byte_count, "where")
    return predicates


def _parse_condition(condition: object, convert_operand: StoredForm | None) -> QueryPredicate:
    if not isinstance(condition, (tuple, list)) or len(condition) != 3:
        raise InvalidRequestError(
            f'A condition is (field, operator, value), not {truncate_repr(condition)}: where=[("age", ">=", 18)].'
        )
    field, operator, operand = condition
    path = parse_path(field)
    if not isinstance(operator, str) or operator not in OPERATORS:
        raise InvalidRequestError(
            f"There is no operator {truncate_repr(operator)}. The operators are: {', '.join(OPERATORS)}."
        )
    is_unordered = operator == "in" and isinstance(operand, AbstractSet)
    if operator == "in":
        if not isinstance(operand, list | tuple | AbstractSet) or len(operand) > MAX_IN_VALUES:
            raise _make_operand_error(path, operator, operand, f"a list or set of at most {MAX_IN_VALUES:,} values")
        operand = list(operand)
    if convert_operand is not None and path != ID_PATH:
        operand = convert_operand(path, operator, operand)
    if type(operand) is str and operand.isascii() and len(operand) < _MAX_UNCHECKED_TEXT_LENGTH:
        byte_count = len(operand)
    else:
        encoded = encode(operand, f"The operand for {serialize_path(path)!r}")
        operand, byte_count = decode(encoded), len(encoded)
    if is_unordered:
        operand.sort(key=encode_sort_key)
    _check_operand(path, operator, operand)
    return QueryPredicate(path, operator, operand, byte_count + len(".".join(path)))


def _check_operand(path: Path, operator: str, operand: Any) -> None:
    if operator == "exists" and type(operand) is not bool:
        raise _make_operand_error(path, operator, operand, "True or False")
    if operator == "starts_with" and type(operand) not in (str, bytes):
        raise _make_operand_error(path, operator, operand, "text or bytes")
    if operator in _RANGE_OPERATORS and (operand is None or (type(operand) is float and math.isnan(operand))):
        raise _make_operand_error(
            path, operator, operand, 'a bound that has an order (use "==" or "!=" for None and NaN)'
        )
    if path == ID_PATH:
        if operator in ("contains", "exists"):
            raise InvalidRequestError(f'"$id" is always text, so {operator} does not apply to it.')
        if any(type(id) is not str for id in (cast("list[Any]", operand) if operator == "in" else [operand])):
            raise _make_operand_error(path, operator, operand, "text")


def _make_operand_error(path: Path, operator: str, operand: object, expected: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{truncate_repr(serialize_path(path))} {operator} takes {expected}, not {truncate_repr(operand)}."
    )
