"""Updating a record through a model: read it, apply the changes, validate the result and encode it.

Invariants:

- Each field of the model is stored as a read through the model gives it, so indexes and queries agree with reads.
- A transform starts from the value that a read gives, including a renamed field or a default.
- A field that the model ignores is kept, at any depth, unless a change replaces its parent. A key that would alter
  the next read, such as the old name of a renamed field, is not ignored by the model and is removed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final, NamedTuple

from feltdb_async.core.encoding.field_paths import MISSING, Path, find_values, parse_list_index
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.values import Value, decode, encode, truncate_repr
from feltdb_async.core.transaction.merge import READING_VERBS, Change, merge_changes, pack_changes, unpack_changes
from feltdb_async.errors import InvalidRequestError
from feltdb_async.models.codec import ModelCodec, ModelConversionError, describe_validation_error
from feltdb_async.models.fields import SchemaNode
from feltdb_async.models.inputs import migrate_fields
from feltdb_async.models.unknown_fields import UnknownField, find_unknown_fields

_VALUE_NAME: Final = "the merged value"


class MergeResult(NamedTuple):
    previous: Value
    """The record before the changes, as the model reads it."""
    value: Value
    body: bytes
    is_normalized: bool
    """Whether the model added or converted anything."""


def merge_through_model(codec: ModelCodec, stored: Value, changes: bytes, now_us: int) -> MergeResult:
    """Apply the encoded `changes` to `stored`, which is empty if there is no record.

    Raise `ModelConversionError` if the result is invalid for the model.
    """
    parsed_changes, stored_body = unpack_changes(changes), pack(stored)
    # A new record is not read first, because its defaults may depend on the changes.
    previous_body = try_normalize(codec, stored_body) if stored else None
    previous = decode(previous_body or stored_body)
    if previous_body is None:
        if stored:
            migrate_fields(codec.root, previous)
        _add_start_values(codec, previous, parsed_changes, now_us)
    for change in parsed_changes:
        if _reads_field(change):
            _add_defaults(codec.root, previous, change.path, change.verb in READING_VERBS)

    changed, changed_body = merge_changes(previous, changes, now_us)
    body = _validate_changed(codec, changed_body, parsed_changes, previous_body)
    value = decode(body)
    is_normalized = body != changed_body or previous != stored
    if body != changed_body:
        _reject_ignored_changes(codec, changed, value, parsed_changes)

    # Array transforms compare elements without their unknown fields, so those are carried in a second merge.
    if previous_body != stored_body and (source := _copy_unknown_fields(codec, stored_body, previous)):
        changed, changed_body = merge_changes(source, changes, now_us)
    if body != changed_body and (unknown := list(find_unknown_fields(codec.root, changed, value))):
        body = _restore_unknown_fields(codec, value, body, unknown)
    return MergeResult(previous, value, body, is_normalized)


def try_normalize(codec: ModelCodec, body: bytes) -> bytes | None:
    """Return the bytes of the instance that `body` reads as, or None if it is invalid for the model."""
    with suppress(ModelConversionError, InvalidRequestError):
        return codec.normalize(body, _VALUE_NAME, decode(body))
    return None


def _reads_field(change: Change) -> bool:
    """Return whether `change` needs a value to start from."""
    return change.is_relative and change.verb != "unset"


def _add_start_values(codec: ModelCodec, previous: Value, changes: list[Change], now_us: int) -> None:
    """Add the absent fields that `changes` read, as the model gives them once the other changes are applied."""
    if absent := {change.path[0] for change in changes if _reads_field(change) and change.path[0] not in previous}:
        _, body = merge_changes(
            previous, pack_changes([change for change in changes if change.path[0] not in absent]), now_us
        )
        if normalized := try_normalize(codec, body):
            previous |= {name: field for name, field in decode(normalized).items() if name in absent}


def _add_defaults(node: SchemaNode, container: Any, path: Path, includes_last: bool) -> None:
    """Add the default of each absent field along `path`, as in a nested model that the change creates."""
    if not path:
        return
    if type(container) is list and (children := node.list_children):
        selected = parse_list_index(path[0])
        for index, item in enumerate(container):
            if selected in (None, index, index - len(container)):
                _add_defaults(children.get_member(index), item, path if selected is None else path[1:], includes_last)
    elif (
        type(container) is dict
        and (children := node.select_children(container))
        and (field := children.get_field(name := path[0]))
    ):
        is_parent = len(path) > 1
        if (
            name not in container
            and (is_parent or includes_last)
            and (default := _create_default(field, container)) is not MISSING
        ):
            container[name] = default
        if is_parent and container.get(name) is None:
            container[name] = {}
        _add_defaults(field, container.get(name), path[1:], includes_last)


def _create_default(node: SchemaNode, siblings: Value) -> Any:
    """Return the stored form of the default of `node`, or `MISSING`."""
    if node.schema["type"] != "default":
        return MISSING
    try:
        if node.default:
            stored = node.dump(node.default.value)
        else:
            factory = node.schema["default_factory"]
            stored = node.dump(factory(siblings) if node.schema.get("default_factory_takes_data") else factory())
    except Exception as error:  # An application's factory may raise anything.
        raise ModelConversionError(
            f"the default of {truncate_repr(node.name)} failed: {describe_validation_error(error)}"
        ) from None
    return stored if stored is MISSING else decode(encode(stored, _VALUE_NAME))


def _validate_changed(codec: ModelCodec, body: bytes, changes: list[Change], previous_body: bytes | None) -> bytes:
    """Normalize `body`. A changed field is validated even if it equals a default that skips validation."""
    value = decode(body)
    if not codec.skips_defaults:
        return codec.normalize(body, _VALUE_NAME, value)
    changed_fields = _locate_changed_fields(value, changes)
    # A check across fields that the record has passed so far also applies to a field that equals its default.
    checks_defaults = previous_body is not None and _passes_contextual_defaults(codec, previous_body)

    def must_validate(fields: Value, node: SchemaNode) -> bool:
        return (id(fields), node.name) in changed_fields or (checks_defaults and _is_contextual(fields, node))

    return codec.normalize(body, _VALUE_NAME, value, must_validate)


def _passes_contextual_defaults(codec: ModelCodec, body: bytes) -> bool:
    if codec.has_contextual_defaults:
        with suppress(ModelConversionError):
            codec.validate(decode(body), _is_contextual)
            return True
    return False


def _is_contextual(fields: Value, node: SchemaNode) -> bool:
    return node.default is not None and node.default.is_contextual


def _locate_changed_fields(value: Value, changes: list[Change]) -> set[tuple[int, str]]:
    """Return the `id` of the dict and the name of each field in `value` that `changes` wrote."""

    def iterate_dicts(items: list[Any]) -> Iterator[Value]:
        for item in items:
            yield from iterate_dicts(item) if type(item) is list else [item] if type(item) is dict else []

    return {
        (id(parent), change.path[-1])
        for change in changes
        for parent in iterate_dicts(find_values(value, change.path[:-1]))
    }


def _reject_ignored_changes(codec: ModelCodec, changed: Value, value: Value, changes: list[Change]) -> None:
    """Reject a change to a field that belongs to another member of a union than the one in the record."""
    prefixes = [
        change._replace(path=change.path[: end + 1])
        for change in changes
        if change.verb != "unset"
        for end in range(len(change.path))
    ]
    changed_fields = _locate_changed_fields(changed, prefixes)
    for field in find_unknown_fields(codec.root, changed, value):
        if (id(field.source), field.name) in changed_fields:
            raise ModelConversionError(
                f"{truncate_repr(field.name)} is not a field of the union member that the record holds"
            )


def _copy_unknown_fields(codec: ModelCodec, stored_body: bytes, previous: Value) -> Value | None:
    """Return a copy of `previous` with the unknown fields of the stored record, or None if there are none."""
    stored, copy = decode(stored_body), decode(pack(previous))
    migrate_fields(codec.root, stored, keeps_ignored=True)
    unknown = list(find_unknown_fields(codec.root, stored, copy))
    for field in unknown:
        field.restore()
    return copy if unknown else None


def _restore_unknown_fields(codec: ModelCodec, value: Value, body: bytes, unknown: list[UnknownField]) -> bytes:
    """Add each of the `unknown` fields to `value` with which it still reads as `body`, and return its bytes."""

    def try_restore(fields: list[UnknownField]) -> bool:
        for field in fields:
            field.restore()
        # `body` need not be normalized byte for byte: a `Decimal` field whose default is 0 holds an integer.
        normalized = try_normalize(codec, encode(value, _VALUE_NAME, is_stored=True))
        if normalized == body or (normalized and normalized == try_normalize(codec, body)):
            return True
        for field in fields:
            del field.target[field.name]
        return False

    if not try_restore(unknown):
        groups = defaultdict(list)
        for field in unknown:
            groups[field.node, field.name].append(field)
        for group in groups.values():
            try_restore(group)
    return encode(value, _VALUE_NAME, is_stored=True)
