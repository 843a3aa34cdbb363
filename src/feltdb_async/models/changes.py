"""The changes of a typed `update` or `upsert`, from the caller's values to the merge that the commit runs.

Each change has two stored forms, which are usually the same object:

- The requested form is the operation's body, which the digest covers. It is the same on every retry, and its
  definition is part of the digest scheme, so it must not change.
- The applied form is what `merge_through_model` applies before it validates the whole record.
"""

from contextlib import suppress
from operator import attrgetter
from typing import Any

from feltdb_async.core.encoding.field_paths import Path
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.values import Transform, Value, truncate_repr
from feltdb_async.core.transaction.merge import ArrayRemove, ArrayUnion, Increment, unpack_changes
from feltdb_async.errors import InvalidRequestError
from feltdb_async.models.codec import ModelCodec, ModelConversionError
from feltdb_async.models.comparison import find_difference
from feltdb_async.models.conversion import NATIVE_TYPES, to_stored_form
from feltdb_async.models.fields import SchemaNode
from feltdb_async.models.merge import MergeResult, merge_through_model
from feltdb_async.models.operands import (
    convert_type,
    get_member_nodes,
    to_comparable,
    to_storable,
    trace_path,
    validate_field,
)
from feltdb_async.models.untyped_changes import UntypedWrite, derive_untyped_changes, derive_untyped_value


class ModelMerge:
    """The `Merge` of one typed operation. It applies `changes`, which hold the applied forms, instead of the body."""

    __slots__ = ("_changes", "_codec", "_collection", "_last_input", "_last_result")

    def __init__(self, codec: ModelCodec, collection: str, changes: bytes) -> None:
        self._codec = codec
        self._collection = collection
        self._changes = changes
        self._last_input: tuple[bytes, int | None] | None = None
        self._last_result: MergeResult | None = None

    def __call__(self, stored: Value, body: bytes, now_us: int) -> tuple[Value, bytes]:
        result = self._merge(stored, now_us)
        return result.value, result.body

    def get_untyped_changes(self, stored: Value, now_us: int) -> UntypedWrite:
        """Return changes that have this merge's effect on a copy of `stored` that is merged without a model."""
        return derive_untyped_changes(self._codec, stored, self._changes, self._merge(stored, now_us), now_us)

    def get_untyped_value(self, stored: Value, body: bytes) -> UntypedWrite:
        """Return the `body` of a put over `stored`, without what the model only converted when it read `stored`."""
        return derive_untyped_value(self._codec, stored, body)

    def _merge(self, stored: Value, now_us: int) -> MergeResult:
        if not self._codec.root.has_default_factories:
            return self._run_merge(stored, now_us)
        # `transact` and a sync client run an operation more than once, and must get the same generated defaults.
        reads_clock = any(change.verb == "commit_time" for change in unpack_changes(self._changes))
        merge_input = pack(stored), now_us if reads_clock else None
        if self._last_result is not None and merge_input == self._last_input:
            return self._last_result
        result = self._run_merge(stored, now_us)
        if result.is_normalized:
            self._last_input, self._last_result = merge_input, result
        return result

    def _run_merge(self, stored: Value, now_us: int) -> MergeResult:
        try:
            return merge_through_model(self._codec, stored, self._changes, now_us)
        except ModelConversionError as error:
            raise InvalidRequestError(
                f"With these changes, a record of {truncate_repr(self._collection)} would not read back as "
                f"{self._codec.title}: {error}. Nothing was written."
            ) from None


def convert_change(codec: ModelCodec, path: Path, change: Any) -> tuple[Any, Any]:
    """Return the requested and the applied form of the `change` of the field at `path`."""
    *parents, nodes = trace_path(codec, path)
    match change:
        case Increment(amount):
            change = Increment(convert_type(nodes, amount))
        case ArrayRemove(items):
            change = ArrayRemove(*[to_comparable(get_member_nodes(nodes), item) for item in items])
        case ArrayUnion(items):
            # An item is validated first, because it is compared with the validated elements.
            element_nodes = get_member_nodes(nodes)
            applied = [to_storable(element_nodes, item) for item in items]
            requested = [_to_requested(element_nodes, *pair) for pair in zip(items, applied, strict=True)]
            return ArrayUnion(*requested), ArrayUnion(*applied)
        case Transform():
            pass
        case _:
            needs_record = any(node.has_info_validators for node in nodes) or any(
                node.preprocesses for level in parents for node in level
            )
            if needs_record and _is_stored_form(change):
                return _check_in_isolation(nodes, change), change
            stored = to_storable(nodes, change)
            return _to_requested(nodes, change, stored), stored
    return change, change


def _check_in_isolation(nodes: list[SchemaNode], given: Any) -> Any:
    """Return the requested form of `given`, which only validation of the whole record can convert."""
    try:
        return _to_requested(nodes, given, to_storable(nodes, given))
    except ModelConversionError as error:
        try:
            validate_field(nodes, given, attrgetter("validator"), strict=False)
        except ModelConversionError:
            return given
        # The record is validated in lax mode, which would accept it.
        raise error from None


def _to_requested(nodes: list[SchemaNode], given: Any, stored: Any) -> Any:
    """Return the requested form of `given`, whose validated form is `stored`."""
    if any(node.has_default_factories for node in nodes) and find_difference(stored, to_storable(nodes, given)):
        return to_stored_form(given)  # A generated default, such as a UUID, differs on a retry.
    if any(node.has_info_validators for node in nodes):
        with suppress(ModelConversionError):
            return to_storable(nodes, given, attrgetter("digest_validator"))
    return stored


def _is_stored_form(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_stored_form(item) for key, item in value.items())
    return all(map(_is_stored_form, value)) if type(value) is list else type(value) in NATIVE_TYPES
