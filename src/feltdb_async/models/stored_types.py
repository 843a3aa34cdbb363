"""The stored types of a model's fields, from which a contract is derived."""

from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import Final, NamedTuple
from uuid import UUID

from feltdb_async.core.encoding.field_paths import Path
from feltdb_async.models.conversion import to_stored_form
from feltdb_async.models.core_schemas import CLASS_SCHEMA_TYPES, LIST_SCHEMA_TYPES
from feltdb_async.models.fields import SchemaNode

_STORED_TYPES: Final[dict[str, tuple[type, ...]]] = {
    "none": (type(None),),
    "bool": (bool,),
    "int": (int,),
    "float": (float,),
    "decimal": (Decimal, int),  # pydantic leaves a default such as 0 as it is.
    "timedelta": (Decimal,),
    "bytes": (bytes,),
    "date": (date,),
    "datetime": (datetime,),
    "uuid": (UUID,),
    "enum": (),
    "literal": (),
    **dict.fromkeys(["str", "time", "url", "multi-host-url"], (str,)),
    **dict.fromkeys(LIST_SCHEMA_TYPES, (list,)),
    **dict.fromkeys([*CLASS_SCHEMA_TYPES, "dict"], (dict,)),
}


class StoredField(NamedTuple):
    path: Path
    types: tuple[type, ...]
    required: bool
    nullable: bool


def iter_stored_fields(
    node: SchemaNode, path: Path = (), ancestors: tuple[SchemaNode, ...] = ()
) -> Iterator[StoredField]:
    """Yield the fields under `node` at any depth, without entering a union or a recursive reference."""
    if len(node.options) != 1 or not node.children:
        return
    _, children = node.children[0]
    for name, field in children.fields.items():
        if field not in ancestors:
            types = _get_stored_types(field)
            nullable = bool({object, type(None)} & {*types}) or any(
                layer["type"] == "nullable" for layer in field.layers
            )
            types = (
                [object] if object in types else [stored_type for stored_type in types if stored_type is not type(None)]
            )
            yield StoredField((*path, name), tuple(types) or (object,), field.required, nullable)
            yield from iter_stored_fields(field, (*path, name), (*ancestors, field))


def _get_stored_types(node: SchemaNode) -> list[type]:
    if node.serializer_mode:
        return [object]
    types = [stored_type for option in node.options for stored_type in _STORED_TYPES.get(option["type"], (object,))]
    return list(dict.fromkeys(types + [type(to_stored_form(choice)) for choice in node.choices]))
