"""Queries in plain Python, sharing no code with the library."""

import operator
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

MISSING = object()
KINDS = [
    {object},
    {type(None)},
    {bool},
    {int, float, Decimal},
    {str},
    {bytes},
    {date},
    {datetime},
    {UUID},
    {list},
    {dict},
]
RANKS = {kind: rank for rank, kinds in enumerate(KINDS) for kind in kinds}
RANGES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def make_sort_key(value):
    rank = RANKS[type(value)]
    if value is MISSING or value is None or value != value:
        return (rank,)
    if isinstance(value, list):
        return rank, [make_sort_key(item) for item in value]
    if isinstance(value, dict):
        return rank, [(name, make_sort_key(value[name])) for name in sorted(value)]
    return rank, value


def find_values(node, path):
    if not path:
        return [node]
    if isinstance(node, dict):
        return find_values(node.get(path[0], MISSING), path[1:])
    if not isinstance(node, list) or not node:
        return [MISSING]
    if not path[0].removeprefix("-").isdigit():
        return [found for element in node for found in find_values(element, path)]
    try:
        return find_values(node[int(path[0])], path[1:])
    except IndexError:
        return [MISSING]


def get_field_values(id, value, field):
    return [id] if field == "$id" else find_values(value, field.split(".") if isinstance(field, str) else field)


def to_utc_date(value):
    return value.astimezone(UTC).date() if type(value) is datetime else value


def is_equal(found, operand):
    return make_sort_key(to_utc_date(found) if type(operand) is date else found) == make_sort_key(operand)


def satisfies_condition(found, op, operand):
    match op:
        case "==":
            return is_equal(found, operand) or (found is MISSING and operand is None)
        case "in":
            return any(satisfies_condition(found, "==", option) for option in operand)
        case "contains" if isinstance(found, str | bytes):
            return type(found) is type(operand) and operand in found
        case "contains":
            return isinstance(found, list) and any(is_equal(member, operand) for member in found)
        case "starts_with":
            return type(found) is type(operand) and found.startswith(operand)
        case "exists":
            return (found is not MISSING) == operand
    if {type(found), type(operand)} == {date, datetime}:
        found, operand = to_utc_date(found), to_utc_date(operand)
    return (
        found == found
        and make_sort_key(found)[0] == make_sort_key(operand)[0]
        and RANGES[op](make_sort_key(found), make_sort_key(operand))
    )


def is_match(id, value, field, op, operand):
    if op == "!=":
        return not is_match(id, value, field, "==", operand)
    return any(satisfies_condition(found, op, operand) for found in get_field_values(id, value, field))


def split_term(term):
    """Return the field of a sort term, and whether it is descending."""
    if isinstance(term, str):
        return term.removeprefix("-"), term.startswith("-")
    return (term, False) if isinstance(term, tuple) else (term.field, True)


def select_ids(records, where, order_by):
    """Return the sorted ids of the matches among `records`, which maps ids to values."""
    ids = [id for id in records if all(is_match(id, records[id], *condition) for condition in where)]
    ids.sort(reverse=bool(order_by) and split_term(order_by[-1])[1])
    for field, descending in map(split_term, reversed(order_by)):
        sort_keys = {}
        for id in ids:
            present = [
                make_sort_key(found) for found in get_field_values(id, records[id], field) if found is not MISSING
            ]
            sort_keys[id] = (max if descending else min)(present, default=make_sort_key(MISSING))
        ids.sort(key=sort_keys.get, reverse=descending)
    return ids
