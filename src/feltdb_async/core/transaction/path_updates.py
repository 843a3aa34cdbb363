"""Replaces the values that a nested path reaches in a record.

Invariants:

- The path reaches the same values as `find_values` does for a query.
- Only containers that this editor created are modified. The stored value and the operands, which several list elements
  may share, are copied on their first write.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

from feltdb_async.core.encoding.field_paths import MISSING, Path, parse_list_index, serialize_path
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_NESTED_CHANGE_STEPS

type Replace = Callable[[Any], Any]
"""Returns the new value for the current one. `MISSING` stands for an absent field in both."""


class PathEditor:
    """Applies nested changes to `value`, a dict whose top level it may modify."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self._copies: dict[int, Any] = {id(value): value}
        self._step_count = 0

    def update_path(self, path: Path, replace: Replace, is_removal: bool) -> None:
        self._update(self._value, path, 0, replace, is_removal)

    def _update(self, node: Any, path: Path, depth: int, replace: Replace, is_removal: bool) -> Any:
        """Return the new value of `node`, which `path[:depth]` reaches."""
        self._step_count += 1
        if self._step_count > MAX_NESTED_CHANGE_STEPS:
            raise _make_path_error(
                path, f"the changes visit over {MAX_NESTED_CHANGE_STEPS:,} nested values, which is the limit"
            )
        if depth == len(path):
            return replace(node)
        if type(node) is list:
            return self._update_list(node, path, depth, replace, is_removal)
        if type(node) is not dict:
            if is_removal:
                return node
            if node is not MISSING and node is not None:
                raise _make_path_error(path, f"{_format_parent(path, depth)} holds {truncate_repr(node)}, not a dict")
            node = {}
        node, name = self._copy_once(node), path[depth]
        child = self._update(node.get(name, MISSING), path, depth + 1, replace, is_removal)
        if child is MISSING:
            node.pop(name, None)
        else:
            node[name] = child
        return node

    def _update_list(self, items: list[Any], path: Path, depth: int, replace: Replace, is_removal: bool) -> list[Any]:
        segment, items = path[depth], self._copy_once(items)
        index = parse_list_index(segment)
        if index is None:
            if segment in ("*", "$") or segment.startswith("$["):
                raise _make_path_error(
                    path, f"there is no wildcard {truncate_repr(segment)}. Omit it to change every element"
                )
            if not is_removal and None in items:
                raise _make_path_error(path, f"an element of {_format_parent(path, depth)} is None, not a dict")
            items[:] = [self._update(item, path, depth, replace, is_removal) for item in items]
        elif is_removal and depth + 1 == len(path):
            raise _make_path_error(path, "Unset does not remove a list element. Use ArrayRemove on the list")
        elif -len(items) <= index < len(items):
            items[index] = self._update(items[index], path, depth + 1, replace, is_removal)
        elif not is_removal:
            parent = _format_parent(path, depth)
            raise _make_path_error(path, f"the index {index} is out of range for {parent}, of length {len(items):,}")
        return items

    def _copy_once[T](self, container: T) -> T:
        if id(container) not in self._copies:
            container = copy(container)
            self._copies[id(container)] = container
        return container


def _format_parent(path: Path, depth: int) -> str:
    return truncate_repr(serialize_path(path[:depth]))


def _make_path_error(path: Path, problem: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"Cannot change the field {truncate_repr(serialize_path(path))}: {problem}. Nothing was written."
    )
