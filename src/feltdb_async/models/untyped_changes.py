"""Restating a typed update as changes for a replica that merges them without the model.

The result assigns the fields that the caller changed and those that the model derived from them. Another replica may
have written the others. So a field that the model only filled in is a default, which never replaces a value, and one
that it only converted is left out.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from feltdb_async.core.encoding.field_paths import MISSING
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.transaction.merge import Change, merge_changes, pack_changes, unpack_changes
from feltdb_async.errors import InvalidRequestError
from feltdb_async.models.codec import ModelCodec
from feltdb_async.models.merge import MergeResult, try_normalize


class UntypedWrite(NamedTuple):
    body: bytes
    """The encoded changes of an update, or the value of a put."""
    defaults: Value
    """The fields that the record lacked, as the model read them. A replica first adds those that it lacks too."""


def derive_untyped_changes(
    codec: ModelCodec, stored: Value, changes: bytes, result: MergeResult, now_us: int
) -> UntypedWrite:
    """Return the untyped equivalent of the typed `changes`, which turned `stored` into `result`."""
    value, parsed_changes = result.value, unpack_changes(changes)
    children = codec.root.select_children(value)
    assert children is not None
    optional = {name: node for name, node in children.fields.items() if node.schema["type"] == "default"}
    generated = {name for name, node in optional.items() if not node.default}
    start = {name: node.default.stored if node.default else value.get(name) for name, node in optional.items()}
    start |= result.previous
    derived = [name for name in _find_differences(start, value) if children.get_field(name)]
    written = {*derived, *(change.path[0] for change in parsed_changes)}
    defaults = {
        name: start[name] if name in written else field
        for name, field in value.items()
        if name not in stored and start.get(name, MISSING) is not MISSING
    }
    base = stored | defaults

    # Transforms and nested changes are kept where possible, so that they combine with the changes of other replicas.
    by_field: defaultdict[str, list[Change]] = defaultdict(list)
    for change in parsed_changes:
        if change.is_relative:
            by_field[change.path[0]].append(change)
    transforms = [
        change for group in by_field.values() if _is_replayable(codec, group, base, result, now_us) for change in group
    ]

    def restate(names: set[str]) -> UntypedWrite:
        assigned = sorted(names - {change.path[0] for change in transforms})
        assignments = [Change((name,), None if name in value else "unset", value.get(name)) for name in assigned]
        return UntypedWrite(pack_changes(assignments + transforms), defaults)

    restated = restate(written)
    if result.previous == base:
        return restated
    _, merged_body = merge_changes(base, restated.body, now_us)
    replica = try_normalize(codec, merged_body)
    if replica and all(
        not children.get_field(name) or name in generated for name in _find_differences(decode(replica), value)
    ):
        return restated
    # The fields depend on how the model migrated the record, such as by removing an old key, so that is included.
    return restate({*written, *_find_differences(base, value)})


def derive_untyped_value(codec: ModelCodec, stored: Value, body: bytes) -> UntypedWrite:
    """Return the value of a typed `put` of `body`, in which the fields that it does not change are as in `stored`."""
    if (previous_body := try_normalize(codec, pack(stored))) is None:
        return UntypedWrite(body, {})
    previous = decode(previous_body)
    value = untyped = decode(body)
    changed = _find_differences(previous, value)
    for name in _find_differences(stored, value):
        if name in value and name in stored and name not in changed:
            candidate = {**untyped, name: stored[name]}
            # A field that the model migrated from another key, which the put removes, must be written.
            if (read := try_normalize(codec, pack(candidate))) and not _find_differences(decode(read), value):
                untyped = candidate
    return UntypedWrite(
        pack(untyped), {name: value[name] for name in value if name not in stored and name not in changed}
    )


def _is_replayable(codec: ModelCodec, changes: list[Change], stored: Value, result: MergeResult, now_us: int) -> bool:
    """Return whether `changes`, which all belong to one top-level field, have the same effect without the model."""
    name, encoded = changes[0].path[0], pack_changes(changes)
    try:
        merged, _ = merge_changes(stored, encoded, now_us)
    except InvalidRequestError:
        return False
    replayed = merged.get(name)
    if encode_sort_key(replayed) == encode_sort_key(result.value.get(name)):
        return True
    # The replayed field may lack nested defaults, but it must read the same, and the model must have derived nothing.
    expected, actual = [
        try_normalize(codec, pack(candidate)) for candidate in (result.value, result.value | {name: replayed})
    ]
    if expected is None or actual is None or _find_differences(decode(expected), decode(actual)):
        return False
    unvalidated, _ = merge_changes(result.previous, encoded, now_us)
    return _get_unordered_key(unvalidated.get(name)) == _get_unordered_key(decode(expected).get(name))


def _get_unordered_key(field: Any) -> bytes:
    """Return a key that is equal for values which differ only in the order of list elements, as stored sets may."""
    if type(field) is dict:
        return encode_sort_key({name: _get_unordered_key(item) for name, item in field.items()})
    return encode_sort_key(sorted(map(_get_unordered_key, field)) if type(field) is list else field)


def _find_differences(first: Value, second: Value) -> list[str]:
    def get_key(value: Value, name: str) -> bytes | None:
        field = value.get(name, MISSING)
        return None if field is MISSING else encode_sort_key(field)

    return [name for name in first | second if get_key(first, name) != get_key(second, name)]
