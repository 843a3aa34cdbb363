"""The part of a large merged value that an idempotency record keeps: the fields that the request changed.

Its size follows the size of the request, not of the record. A field whose new value is much larger than the request,
such as a long list after an `ArrayUnion`, is therefore left out.

It is a list of `[path, value]` for a field that was set and `[path]` for one that was removed. A path passes only
through dicts.
"""

from itertools import accumulate
from typing import Any, Final

from feltdb_async.core.encoding.field_paths import MISSING, Path
from feltdb_async.core.encoding.msgpack_codec import pack, unpack
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.transaction.merge import unpack_changes

_BASE_BYTES: Final = 4096
_BYTES_PER_REQUEST_BYTE: Final = 4


def pack_changed_fields(before: Value, after: Value, changes: bytes) -> bytes:
    """Encode the fields of `after` that the encoded `changes` name, and those that a model changed with them."""
    found = dict(_find_field(after, change.path) for change in unpack_changes(changes))
    named = {path[0] for path in found}
    for name in before | after:
        if name not in named and _differs(before, after, name):
            found[name,] = after.get(name, MISSING)
    fields = [[path] if value is MISSING else [path, value] for path, value in found.items()]
    budget = _BASE_BYTES + _BYTES_PER_REQUEST_BYTE * len(changes)
    if len(packed := pack(fields)) <= budget:
        return packed
    sized = sorted(((len(pack(field)), index) for index, field in enumerate(fields)))
    totals = accumulate(size for size, _ in sized)
    return pack([fields[index] for (_, index), total in zip(sized, totals, strict=True) if total <= budget])


def apply_changed_fields(value: Value, packed: bytes) -> None:
    """Set and remove, in `value`, the fields that `pack_changed_fields` encoded."""
    for path, *new_value in unpack(packed):
        parent = value
        for name in path[:-1]:
            child = parent[name] if type(parent.get(name)) is dict else {}
            if new_value:
                parent[name] = child
            parent = child
        if new_value:
            parent[path[-1]] = new_value[0]
        else:
            parent.pop(path[-1], None)


def _find_field(value: Value, path: Path) -> tuple[Path, Any]:
    """Return `path` and its value or `MISSING`. It is cut at the first list, since indexes can change later."""
    node: Any = value
    for length, name in enumerate(path):
        if type(node) is list:
            return path[:length], node
        node = node.get(name, MISSING) if type(node) is dict else MISSING
    return path, node


def _differs(before: Value, after: Value, name: str) -> bool:
    old, new = before.get(name, MISSING), after.get(name, MISSING)
    return old is not new and old != new
