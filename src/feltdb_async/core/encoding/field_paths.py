"""Field paths and sort terms, as used by queries, indexes, changes and contracts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from feltdb_async.core.encoding.sort_keys import KEY_BY_TYPE, MISSING_KEY, invert_key
from feltdb_async.core.encoding.values import Value, encode, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_SORT_FIELDS

type Field = str | tuple[str, ...]
"""`"a.b"` is a nested field, a tuple is a path taken literally, and `"$id"` is the record's id."""

type Path = tuple[str, ...]
ID_PATH: Final[Path] = ()

type SortTerm = tuple[Path, bool]
"""The path of a sort field, and whether its order is descending."""

MISSING: Final = object()

_LIST_INDEX: Final = re.compile(r"-?[0-9]{1,100}")
# JSONPath, jq and MongoDB syntax: `a[0]`, `a[*]`, `a[].b`, `a.*.b` and `a.$.b`.
_FOREIGN_PATH_SYNTAX: Final = re.compile(r"\[(-?[0-9]+|\*)\](\.|\Z)|\[\]\.|(\A|\.)[*$]\.")


@dataclass(frozen=True, slots=True)
class Descending:
    """Sort by a field in descending order.

    `"-age"` is short for `Descending("age")`. A literal (tuple) path has no short form.

    Attributes:
        field: A dotted path, a tuple of literal names, or `"$id"`.
    """

    field: Field


type SortField = Field | Descending


def parse_path(field: object) -> Path:
    """Parse a `Field`. Raise `InvalidRequestError` if `field` is not a valid one."""
    if type(field) is str and field.isascii() and field.isidentifier():
        return (field,)
    if isinstance(field, str):
        if field == "$id":
            return ID_PATH
        path = tuple(field.split("."))
        if "" in path:
            raise InvalidRequestError(
                f"The field {truncate_repr(field)} has an empty part. Pass a tuple for a literal path."
            )
        if _FOREIGN_PATH_SYNTAX.search(field):
            raise InvalidRequestError(
                f"The field {truncate_repr(field)} has a subscript or a wildcard, which a path does not support. Write "
                f"'lines.0.sku' for one element, 'lines.sku' for every element, or {truncate_repr(path)} for a "
                "literal path."
            )
    elif isinstance(field, tuple | list) and field and all(isinstance(name, str) for name in field):
        path = tuple(field)
    else:
        raise InvalidRequestError(f"A field is named by text or a non-empty tuple of text, not {truncate_repr(field)}.")
    if not all(map(str.isascii, path)):
        encode(path, "The field")
    return path


def serialize_path(path: Path) -> Field:
    """Return the shortest `Field` that parses to `path`."""
    if path == ID_PATH:
        return "$id"
    dotted = ".".join(path)
    is_unambiguous = dotted != "$id" and not dotted.startswith("-") and all(name and "." not in name for name in path)
    return dotted if is_unambiguous and not _FOREIGN_PATH_SYNTAX.search(dotted) else path


def parse_terms(fields: Sequence[object]) -> tuple[SortTerm, ...]:
    if len(fields) > MAX_SORT_FIELDS:
        raise InvalidRequestError(
            f"order_by or an index has {len(fields)} fields, but may have at most {MAX_SORT_FIELDS}."
        )
    terms: dict[Path, bool] = {}
    for field in fields:
        if isinstance(field, Descending):
            path, descending = parse_path(field.field), True
        elif isinstance(field, str) and field.startswith("-"):
            path, descending = parse_path(field[1:]), True
        else:
            path, descending = parse_path(field), False
        if path in terms:
            raise InvalidRequestError(f"The field {truncate_repr(serialize_path(path))} is named twice.")
        terms[path] = descending
    return tuple(terms.items())


def serialize_term(term: SortTerm) -> SortField:
    path, descending = term
    field = serialize_path(path)
    if not descending:
        return field
    return f"-{field}" if isinstance(field, str) else Descending(field)


def is_last_descending(terms: Sequence[SortTerm]) -> bool:
    if not terms:
        return False
    _, descending = terms[-1]
    return descending


def normalize_direction(terms: Sequence[SortTerm]) -> tuple[SortTerm, ...]:
    """Invert every term if the last one is descending. The result is the same order or its exact reverse."""
    is_reversed = is_last_descending(terms)
    return tuple([(path, descending != is_reversed) for path, descending in terms])


def parse_list_index(segment: str) -> int | None:
    """Return the index that `segment` selects in a list, or None if it names a field of each element."""
    return int(segment) if _LIST_INDEX.fullmatch(segment) else None


def find_values(value: Any, path: Path) -> list[Any]:
    """Return the values that `path` reaches, in document order. There is always at least one.

    Where the path meets a list, an integer segment selects one element, and any other segment applies to every
    element. A branch that lacks the field, or that ends in an empty list, contributes `MISSING`.
    """
    for depth, segment in enumerate(path):
        if type(value) is dict:
            value = value.get(segment, MISSING)
        elif type(value) is not list or not value:
            return [MISSING]
        elif (index := parse_list_index(segment)) is not None:
            value = value[index] if -len(value) <= index < len(value) else MISSING
        else:
            rest = path[depth:]
            return [found for element in value for found in find_values(element, rest)]
    return [value]


def find_keys(value: Value, path: Path) -> list[bytes]:
    """Return the sort key of each value that `path` reaches."""
    return [MISSING_KEY if item is MISSING else KEY_BY_TYPE[type(item)](item) for item in find_values(value, path)]


def compute_field_key(value: Value, path: Path, descending: bool = False) -> bytes:
    """Return the key by which `value` sorts: the lowest that `path` reaches, or the highest if `descending`."""
    if len(path) == 1:
        found = value.get(path[0], MISSING)
        return MISSING_KEY if found is MISSING else KEY_BY_TYPE[type(found)](found)
    present = [KEY_BY_TYPE[type(item)](item) for item in find_values(value, path) if item is not MISSING]
    if len(present) == 1:
        return present[0]
    return (max if descending else min)(present, default=MISSING_KEY)


def compute_term_keys(value: Value, terms: Iterable[SortTerm], reverse: bool = False) -> list[bytes]:
    """Return the keys by which `value` sorts. `reverse` means that the joined keys are read in descending order."""
    return [
        invert_key(compute_field_key(value, path, not reverse))
        if descending
        else compute_field_key(value, path, reverse)
        for path, descending in terms
    ]
