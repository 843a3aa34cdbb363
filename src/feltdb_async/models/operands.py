"""Resolution of field paths in a model, and conversion of operands and field values to their stored form."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter
from typing import Any, Final

from pydantic_core import SchemaValidator

from feltdb_async.core.encoding.field_paths import Path, parse_list_index, serialize_path
from feltdb_async.core.encoding.values import decode, encode, get_type_name, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.models.codec import (
    ModelCodec,
    ModelConversionError,
    describe_validation_error,
    require_round_trip,
)
from feltdb_async.models.comparison import find_difference
from feltdb_async.models.conversion import SEQUENCE_TYPES, format_key, to_stored_form
from feltdb_async.models.core_schemas import ANY_SCHEMA, CLASS_SCHEMA_TYPES, LIST_SCHEMA_TYPES
from feltdb_async.models.fields import SchemaNode
from feltdb_async.models.inputs import omit_defaults, restore_init_aliases

type GetValidator = Callable[[SchemaNode], SchemaValidator]

_ANY_NODE: Final = SchemaNode.root(ANY_SCHEMA)
_OPAQUE_SCHEMA_TYPES: Final = frozenset({"any", "function-plain", "is-instance"})
_NON_TEXT_SCHEMA_TYPES: Final = (
    CLASS_SCHEMA_TYPES
    | LIST_SCHEMA_TYPES
    | {"int", "float", "decimal", "bool", "date", "datetime", "timedelta", "uuid", "dict"}
)
_NUMBER_TYPES: Final = (int, float, Decimal)


def find_nodes(codec: ModelCodec, path: Path) -> list[SchemaNode]:
    """Return the node that `path` reaches, or one for each member of a union that has the field."""
    return trace_path(codec, path)[-1]


@lru_cache(maxsize=1024)
def trace_path(codec: ModelCodec, path: Path) -> list[list[SchemaNode]]:
    """Return the nodes at each level of `path`, which passes through lists. The result must not be modified."""
    levels = [[codec.root]]
    for name in path:
        index = parse_list_index(name)
        if index is None:
            levels[-1] = _include_elements(levels[-1])
        nodes = levels[-1]
        found = [field for node in nodes for _, children in node.children if (field := children.get_field(name))]
        if index is not None:
            found += [member for node in nodes for member in _get_elements_at(node, index)]
        if any(node.kinds & _OPAQUE_SCHEMA_TYPES or node.serializer_mode for node in nodes):
            found.append(_ANY_NODE)
        if not found:
            names = dict.fromkeys(name for node in nodes for _, children in node.children for name in children.fields)
            advice = (
                f" Use field names, not aliases. The fields at that level are: {', '.join(names)}." if names else ""
            )
            raise InvalidRequestError(f"{codec.title} stores no field {truncate_repr(serialize_path(path))}.{advice}")
        levels.append(list(dict.fromkeys(found)))
    return levels


def _include_elements(nodes: list[SchemaNode]) -> list[SchemaNode]:
    """Return `nodes` and the nodes of their elements, through any depth of nested lists."""
    found = list(nodes)
    for node in found:
        found += [member for _, children in node.children for member in children.members if member not in found]
    return found


def _get_elements_at(node: SchemaNode, index: int) -> Iterator[SchemaNode]:
    for option, children in node.children:
        if option["type"] in ("tuple", "named-tuple") and "variadic_item_index" not in option:
            if -len(children.members) <= index < len(children.members):
                yield children.members[index]
        elif option["type"] not in ("set", "frozenset"):  # A set has no order.
            yield from children.members


def convert_operand(nodes: list[SchemaNode], operator: str, operand: Any) -> Any:
    if operator == "exists":
        return operand
    if operator == "starts_with":
        if not any(map(_may_be_text, nodes)):
            raise ModelConversionError("starts_with needs a field that is stored as text or bytes")
        return to_stored_form(operand)
    if operator == "contains":
        return _to_contained(nodes, operand)
    if operator == "in":
        return [_to_filter_operand(nodes, member) for member in operand]
    if operator not in ("==", "!=") and isinstance(operand, datetime) and _has_kind(nodes, "date"):
        return operand  # The predicate compares a date with the UTC date of this bound.
    return _to_filter_operand(nodes, operand)


def _to_filter_operand(nodes: list[SchemaNode], operand: Any) -> Any:
    if type(operand) is date and _has_kind(nodes, "datetime"):
        return operand  # The predicate compares it with the UTC date of a datetime.
    return to_comparable(nodes, operand)


def _has_kind(nodes: list[SchemaNode], kind: str) -> bool:
    return any(kind in node.kinds and not node.serializer_mode for node in nodes)


def _to_contained(nodes: list[SchemaNode], operand: Any) -> Any:
    """Return the operand of `contains`: an element of a list, or else a substring of text or bytes."""
    try:
        return _to_filter_operand(get_member_nodes(nodes), operand)
    except ModelConversionError:
        # A substring of a serialized list is not an element of it.
        text_nodes = [
            node
            for node in nodes
            if _may_be_text(node) and not (node.serializer_mode and node.kinds & LIST_SCHEMA_TYPES)
        ]
        if not text_nodes:
            raise
    substring = to_stored_form(operand)
    if not any(type(substring) is (bytes if "bytes" in node.kinds else str) for node in text_nodes):
        raise ModelConversionError(f"contains needs a substring of the field's type, not {get_type_name(operand)}")
    return substring


def _may_be_text(node: SchemaNode) -> bool:
    return bool(node.serializer_mode or node.kinds - _NON_TEXT_SCHEMA_TYPES)


def get_member_nodes(nodes: list[SchemaNode]) -> list[SchemaNode]:
    members = [member for node in nodes for _, children in node.children for member in children.members]
    if any(node.kinds & _OPAQUE_SCHEMA_TYPES for node in nodes):
        members.append(_ANY_NODE)
    if not members:
        raise ModelConversionError("it is not stored as a list")
    return members


def to_comparable(nodes: list[SchemaNode], operand: Any) -> Any:
    """Convert only the type of `operand`. A validator that rounds or clamps must not change a query's bound."""
    if operand is None:
        return None
    if type(operand) in _NUMBER_TYPES and all(node.kinds == {"int"} and not node.serializer_mode for node in nodes):
        return operand
    try:
        return convert_type(nodes, operand)
    except ModelConversionError as error:
        # It may be in a form that only the field's own validator accepts.
        with suppress(ModelConversionError):
            return to_storable(nodes, operand)
        raise error from None


def convert_type(nodes: list[SchemaNode], given: Any) -> Any:
    """Return the stored form of `given`, converted to the field's type without its constraints and validators."""
    node, value = validate_field(nodes, given, attrgetter("type_validator"), strict=False)
    return node.dump(value)


def to_storable(nodes: list[SchemaNode], given: Any, get_validator: GetValidator = attrgetter("validator")) -> Any:
    """Return the stored form of `given`, validated as its field. Validating that form again must change nothing."""
    node, value = validate_field(nodes, given, get_validator, strict=None)
    stored = node.dump(value)
    read = decode(encode(stored, f"The value for {truncate_repr(node.name)}"))
    omit_defaults(node, read, None)
    read = _run_validator(node, get_validator(node), node.restore_types(read), strict=False)
    require_round_trip(value, read, converts_defaults=True)
    return stored


def _run_validator(node: SchemaNode, validator: SchemaValidator, given: Any, strict: bool | None) -> Any:
    if node.has_custom_init:
        restore_init_aliases(node, given := _copy_containers(given))
    return validator.validate_python(given, strict=strict, by_alias=False, by_name=True)


def _copy_containers(given: Any) -> Any:
    if type(given) is dict:
        return {key: _copy_containers(item) for key, item in given.items()}
    return [*map(_copy_containers, given)] if type(given) is list else given


def validate_field(
    nodes: list[SchemaNode], given: Any, get_validator: GetValidator, strict: bool | None
) -> tuple[SchemaNode, Any]:
    """Return the first node that accepts `given` as it is, or else the first that converts it, and the result."""
    accepted, errors = [], []
    for node in nodes:
        try:
            _reject_unknown_fields(node, given)
            accepted.append((node, _run_validator(node, get_validator(node), given, strict)))
        except Exception as error:
            errors.append(describe_validation_error(error))
    if not accepted:
        raise errors[0]
    if len(accepted) == 1:
        return accepted[0]
    return next(((node, value) for node, value in accepted if not find_difference(given, value)), accepted[0])


def _reject_unknown_fields(node: SchemaNode, given: Any) -> None:
    """Reject the keys of a nested dict that pydantic would silently drop."""
    if isinstance(given, Mapping) and (children := node.select_children(given)) and not children.members:
        for key, item in given.items():
            field = children.get_field(format_key(key))
            if field is None:
                raise ModelConversionError(f"it has no field {truncate_repr(key)}")
            _reject_unknown_fields(field, item)
    elif isinstance(given, SEQUENCE_TYPES) and (children := node.list_children):
        for position, member in enumerate(given):
            _reject_unknown_fields(children.get_member(position), member)
