"""Translates changes to nested fields into patches, which the server applies to its own value of the column."""

from collections.abc import Sequence
from contextlib import suppress

from feltdb_async.core.encoding.field_paths import serialize_path
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.transaction.merge import Change
from feltdb_async.errors import InvalidRequestError
from feltdb_async.sync.client.state import is_same
from feltdb_async.sync.errors import LocalUnsupportedError
from feltdb_async.sync.protocol import Message, apply_mutation, serialize_transform
from feltdb_async.sync.tables import Table


def build_patches(table: Table, changes: Sequence[Change], now_us: int) -> dict[str, Message]:
    """Return a patch transform for each column in which `changes` change a nested field."""
    by_column: dict[str, list[Message]] = {}
    for path, verb, operand, _ in changes:
        if len(path) == 1:
            continue
        if verb == "commit_time":
            verb, operand = None, to_datetime(now_us + operand)
        if verb is None and table.conflict == "hlc":
            raise LocalUnsupportedError(
                f"The nested field {truncate_repr(serialize_path(path))} cannot be set in "
                f'{truncate_repr(table.name)}: conflict="hlc" orders whole columns. '
                "Set the whole column, or make the field a column of its own."
            )
        by_column.setdefault(path[0], []).append({"path": list(path[1:]), **serialize_transform(verb, operand)})
    return {column: serialize_transform("patch", nested) for column, nested in by_column.items()}


def is_exact_patch(column: str, patch: Message, before: Value, after: Value) -> bool:
    """Return whether `patch` turns `column` of `before` into that of `after`. A model may have changed more."""
    with suppress(InvalidRequestError):
        patched = apply_mutation(before, {"op": "update", "columns": {}, "transforms": {column: patch}}) or {}
        return is_same(patched.get(column), after.get(column))
    return False
