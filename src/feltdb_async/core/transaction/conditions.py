"""Evaluates the conditions of a request, and builds the errors that describe a failed one."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from feltdb_async.core.encoding.field_paths import MISSING, Path, find_values
from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value, decode, truncate_repr
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.request import Condition, Operation
from feltdb_async.errors import (
    ConditionalConflictError,
    ConditionFailure,
    LeaseLostError,
    Predicate,
    set_conflicting_row,
)


def check_condition(condition: Condition, row: Row | None, get_value: Callable[[], Value], now_us: int) -> None:
    """Raise if `row` does not satisfy `condition`. `get_value` returns the decoded value of `row`."""
    if condition.is_lease:
        return _require_lease(condition, None if row is None else get_value(), now_us)
    if condition.absent:
        return require_absent(condition, row)
    row = require_version(condition, row, condition.version)
    if condition.fields is not None:
        _require_fields(condition, row, get_value())
    return None


def _require_fields(condition: Condition, row: Row, value: Value) -> None:
    assert condition.fields is not None
    required: list[tuple[Path, Any]] = [((name,), operand) for name, operand in decode(condition.fields).items()]
    if condition.nested_fields is not None:
        required += [(tuple(path), operand) for path, operand in decode(condition.nested_fields)]
    if not all(QueryPredicate(path, "==", operand).matches(condition.id, value) for path, operand in required):
        expected = {".".join(path): operand for path, operand in required}
        actual = {".".join(path): _get_actual_value(value, path) for path, _ in required}
        raise _make_conflict_error(
            "fields", condition, row, expected, actual, f"has {truncate_repr(actual)}, not {truncate_repr(expected)}"
        )


def _get_actual_value(value: Value, path: Path) -> Any:
    """Return the value at `path`, or the list of them if there are several. A missing one is None."""
    found = [None if item is MISSING else item for item in find_values(value, path)]
    return found if len(found) > 1 else found[0]


def _require_lease(condition: Condition, value: Value | None, now_us: int) -> None:
    assert condition.fields is not None
    is_held = value is not None and decode(condition.fields).items() <= value.items()
    if is_held and value and condition.until is not None:
        end = value.get(condition.until)
        is_held = type(end) is datetime and end > to_datetime(now_us)
    if not is_held:
        raise LeaseLostError(
            f"The lease on {format_record_name(condition.collection, condition.id)} has expired or has another owner. "
            "Nothing was written; stop the work that it guarded.",
            ConditionFailure("lease", condition.collection, condition.id, None, None),
        )


def require_absent(subject: Condition | Operation, row: Row | None) -> None:
    if row is not None:
        raise _make_conflict_error("present", subject, row, None, row[0], "already exists")


def require_version(subject: Condition | Operation, row: Row | None, version: int | None) -> Row:
    """Return `row`, or raise unless it exists and has `version`. None accepts any version."""
    if row is None:
        raise _make_conflict_error("missing", subject, row, version, None, "does not exist")
    if version is not None and row[0] != version:
        raise _make_conflict_error("version", subject, row, version, row[0], f"is at version {row[0]}, not {version}")
    return row


def _make_conflict_error(
    predicate: Predicate,
    subject: Condition | Operation,
    row: Row | None,
    expected: Any,
    actual: Any,
    problem: str,
) -> ConditionalConflictError:
    error = ConditionalConflictError(
        f"The record {format_record_name(subject.collection, subject.id)} {problem}. "
        "Nothing was written; read the record again and retry.",
        ConditionFailure(predicate, subject.collection, subject.id, expected, actual),
    )
    set_conflicting_row(error, row)
    return error
