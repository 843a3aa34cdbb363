"""Inspection of pydantic's core schemas, and rewriting them to validate one field in isolation."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Final

type Schema = dict[str, Any]
type Definitions = dict[str, Schema]
type AliasPath = tuple[str | int, ...]

ANY_SCHEMA: Final[Schema] = {"type": "any"}
CLASS_SCHEMA_TYPES: Final = frozenset({"model", "dataclass", "typed-dict"})
LIST_SCHEMA_TYPES: Final = frozenset({"list", "set", "frozenset", "tuple", "deque"})
VALIDATOR_SCHEMA_TYPES: Final = frozenset({"function-before", "function-after", "function-wrap", "function-plain"})

_WRAPPER_SCHEMA_TYPES: Final = VALIDATOR_SCHEMA_TYPES - {"function-plain"} | {"default", "nullable", "custom-error"}
_CONSTRAINT_KEYS: Final = frozenset(
    {"gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "allow_inf_nan", "now_op", "version"}
    | {"min_length", "max_length", "pattern", "strip_whitespace", "to_lower", "to_upper"}
)


def list_layers(schema: Schema, definitions: Definitions) -> Iterator[Schema]:
    """Yield `schema` and, recursively, the schemas that it wraps or chooses from. All describe the same value."""
    pending, seen = [schema], set()
    while pending:
        layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield layer
            pending += reversed(get_inner_schemas(layer, definitions))


def get_inner_schemas(schema: Schema, definitions: Definitions) -> list[Schema]:
    """Return the direct children of a wrapper or union schema, or an empty list for any other."""
    match schema["type"]:
        case "definition-ref":
            return [definitions[schema["schema_ref"]]]
        case "union":
            return [choice[0] if isinstance(choice, tuple) else choice for choice in schema["choices"]]
        case "tagged-union":
            return list(schema["choices"].values())
        case "lax-or-strict":
            return [schema["lax_schema"]]
        case "json-or-python":
            return [schema["json_schema"]]
        case "chain":
            return [schema["steps"][0]]
    return [schema["schema"]] if schema["type"] in _WRAPPER_SCHEMA_TYPES or schema.get("root_model") else []


def get_class_body(schema: Schema) -> Schema:
    """Return the part of a class's schema that lists its fields."""
    while schema["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
        schema = schema["schema"]
    return schema


def get_class_fields(schema: Schema) -> dict[str, Schema]:
    fields = get_class_body(schema)["fields"]
    if isinstance(fields, dict):
        return fields
    # pydantic leaves out a field that `__init__` does not take.
    listed = {field["name"]: field for field in fields}
    unlisted = {"schema": ANY_SCHEMA, "required": False}
    return {field.name: listed.get(field.name, unlisted) for field in dataclasses.fields(schema["cls"])}


def get_aliases(schema: Schema) -> dict[str, list[AliasPath]]:
    """Return the validation aliases of a class's fields, by field name, in order of precedence.

    An alias that is also the name of a field is left out, because a stored key means the field of that name.
    """
    if schema.get("config", {}).get("validate_by_alias") is False:
        return {}
    fields, aliases = get_class_fields(schema), {}
    for name, field in fields.items():
        if paths := [path for path in parse_aliases(field) if len(path) > 1 or path[0] not in fields]:
            aliases[name] = paths
    return aliases


def parse_aliases(field: Schema) -> list[AliasPath]:
    """Return the `validation_alias` of `field`, which is a key, a path or a list of paths, as a list of paths."""
    alias = field.get("validation_alias")
    if not alias:
        return []
    if isinstance(alias, str):
        return [(alias,)]
    return [tuple(path) for path in alias] if isinstance(alias[0], list) else [tuple(alias)]


def extract_before_validators(schema: Schema) -> Schema | None:
    """Return a schema that runs only a class's `model_validator(mode="before")` functions, or None if it has none."""
    if schema["type"] in CLASS_SCHEMA_TYPES and "schema" in schema:
        schema = schema["schema"]
    if schema["type"] != "function-before":
        return None
    return {**schema, "schema": extract_before_validators(schema["schema"]) or ANY_SCHEMA}


def is_pydantic_function(function: Any) -> bool:
    """Return whether a validator or serializer belongs to one of pydantic's own types."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] == "pydantic"


def strip_constraints(schema: Schema, definitions: Definitions) -> Schema:
    """Return a copy of `schema` without constraints, and with only the validators that construct its type."""

    def strip_layer(part: Schema) -> Schema:
        if part["type"] in VALIDATOR_SCHEMA_TYPES and "schema" in part:
            builds_type = part["type"] == "function-wrap" and is_pydantic_function(part["function"]["function"])
            return part if builds_type else part["schema"]
        return {key: setting for key, setting in part.items() if key not in _CONSTRAINT_KEYS}

    return _rewrite_schema(schema, definitions, strip_layer)


def takes_info(schema: Schema) -> bool:
    """Return whether `schema` is an application's validator that receives a `ValidationInfo`."""
    if schema["type"] not in VALIDATOR_SCHEMA_TYPES:
        return False
    return schema["function"]["type"] == "with-info" and not is_pydantic_function(schema["function"]["function"])


def isolate_field(
    schema: Schema, definitions: Definitions, field_name: str | None, on_skip: Callable[[], None] = lambda: None
) -> Schema:
    """Return a copy of a field's `schema` that validates without the rest of the record.

    Its validators receive `field_name` in their `info`. One that reads `info.data` is skipped, and `on_skip` is called.
    """

    def wrap_validator(part: Schema) -> Schema:
        if part["type"] not in VALIDATOR_SCHEMA_TYPES or part["function"]["type"] != "with-info":
            return part
        function = part["function"]["function"]

        def validate(value: Any, *others: Any) -> Any:
            *handler, info = others
            try:
                return function(value, *handler, _IsolatedInfo(info, field_name))
            except _DataUnavailable:
                on_skip()
                return handler[0](value) if handler else value

        return {**part, "function": {**part["function"], "function": validate}}

    return _rewrite_schema(schema, definitions, wrap_validator)


class _DataUnavailable(BaseException):
    """Not an `Exception`, which the validator might catch."""


class _IsolatedInfo:
    def __init__(self, info: Any, field_name: str | None) -> None:
        self._info = info
        self.field_name = field_name

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            raise _DataUnavailable
        return getattr(self._info, name)


def _rewrite_schema(schema: Schema, definitions: Definitions, transform: Callable[[Schema], Schema]) -> Schema:
    """Return a copy of `schema` with `transform` applied bottom-up to each part. Class schemas are not entered."""

    def copy(part: Any, visited_refs: frozenset[str]) -> Any:
        if isinstance(part, list | tuple):
            return type(part)(copy(member, visited_refs) for member in part)
        if not isinstance(part, dict) or part["type"] in CLASS_SCHEMA_TYPES:
            return part
        if (name := part.get("schema_ref")) and name not in visited_refs:
            return copy(definitions[name], visited_refs | {name})
        keys = ("schema", "items_schema", "keys_schema", "values_schema", "choices" if part["type"] == "union" else "")
        return transform(
            {key: copy(it, visited_refs) if key in keys else it for key, it in part.items() if key != "ref"}
        )

    rewritten: Schema = copy(schema, frozenset())
    return rewritten
