"""Adapting a decoded record, in place, to the input that pydantic needs.

Records are validated by field name, never by alias, so a key that is a field's name always takes precedence.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any

from feltdb_async.core.encoding.field_paths import MISSING
from feltdb_async.core.encoding.values import Value, decode, encode
from feltdb_async.models.conversion import format_key, to_stored_form
from feltdb_async.models.core_schemas import AliasPath, get_class_fields, parse_aliases
from feltdb_async.models.fields import ChildNodes, SchemaNode

type FieldPredicate = Callable[[Value, SchemaNode], bool]
"""Takes the dict that holds a field, and the field's node."""


def iterate_objects(
    node: SchemaNode, stored: Any, in_custom_init: bool = False
) -> Iterator[tuple[ChildNodes, Value, bool]]:
    """Yield each dict in `stored` that represents a class, parents first. The caller may modify the dict.

    The third item is whether the dict is validated by the custom `__init__` of its class or of an enclosing one.
    """
    if type(stored) is dict and (children := node.select_children(stored)):
        if children.fields:
            in_custom_init = in_custom_init or bool(children.schema.get("custom_init"))
            yield children, stored, in_custom_init
        for key, item in stored.items():
            if type(item) in (dict, list) and (field := children.get_field(format_key(key))) and field.has_classes:
                yield from iterate_objects(field, item, in_custom_init)
    elif type(stored) is list and (children := node.list_children):
        for index, item in enumerate(stored):
            yield from iterate_objects(children.get_member(index), item, in_custom_init)


def resolve_aliases(root: SchemaNode, stored: Any, removes_forbidden: bool = False) -> None:
    """Move each value that is stored under an alias to the name of its field.

    The container that an `AliasPath` reads may hold other data, so it stays. With `removes_forbidden`, it is removed
    if its class has `extra="forbid"`.
    """
    for children, fields, _ in iterate_objects(root, stored):
        if children.aliases:
            _resolve_class_aliases(children, fields)
            if removes_forbidden and children.forbids_extra:
                containers = {path[0] for paths in children.aliases.values() for path in paths if len(path) > 1}
                for key in containers.intersection(fields).difference(children.fields):
                    del fields[str(key)]


def _resolve_class_aliases(children: ChildNodes, fields: Value) -> None:
    absent = [name for name in children.aliases if name not in fields]
    # A before validator that migrates a field may return it under its name or under its alias.
    migrated = (_run_before_validators(children, fields) if absent else None) or fields
    found = {name: _find_by_alias(migrated, children.aliases[name]) for name in absent if name not in migrated}
    for alias, name in children.names_by_alias.items():
        if name in fields or name in found:
            fields.pop(alias, None)
    fields |= {name: value for name, value in found.items() if value is not MISSING}


def _find_by_alias(fields: Value, aliases: list[AliasPath]) -> Any:
    for alias in aliases:
        value: Any = fields
        with suppress(LookupError, TypeError):
            for segment in alias:
                value = MISSING if isinstance(value, str | bytes) else value[segment]
            if value is not MISSING:
                return deepcopy(value) if len(alias) > 1 else value
    return MISSING


def migrate_fields(root: SchemaNode, stored: Value, keeps_ignored: bool = False) -> None:
    """Apply the before validators of each class to `stored`, which moves renamed fields without validating them.

    The keys that a class then ignores are removed, unless `keeps_ignored`. A dict stays as it is if a validator raises.
    """
    for children, fields, _ in iterate_objects(root, stored):
        _resolve_class_aliases(children, fields)
        if (migrated := _run_before_validators(children, fields)) is not None:
            known = {
                name: value for name, value in migrated.items() if children.get_field(name) or children.forbids_extra
            }
            if not keeps_ignored:
                fields.clear()
            fields |= known


def _run_before_validators(children: ChildNodes, fields: Value) -> Value | None:
    """Return the result of the before validators on a copy of `fields`, or None if there are none or they raise."""
    if children.before_validator is not None:
        with suppress(Exception):  # Validation of the whole record reports the error.
            validated = children.before_validator.validate_python(deepcopy(fields))
            migrated = decode(encode(to_stored_form(validated), "value", is_stored=True))
            return migrated if type(migrated) is dict else None
    return None


def omit_defaults(root: SchemaNode, stored: Any, must_validate: FieldPredicate | None) -> None:
    """Remove each field that equals a default which skips validation, unless `must_validate` selects it."""
    for children, fields, _ in iterate_objects(root, stored):
        for name, node in children.fields.items():
            default = node.default
            is_default = default and default.skips_validation and name in fields and default.is_stored_as(fields[name])
            if is_default and not (must_validate and must_validate(fields, node)):
                del fields[name]


def restore_init_aliases(root: SchemaNode, stored: Any) -> None:
    """Move values to their aliases wherever a custom `__init__` validates them, since it ignores `by_name`."""
    for children, fields, in_custom_init in list(iterate_objects(root, stored)):
        config = children.schema.get("config", {})
        if not in_custom_init or config.get("validate_by_name"):
            continue
        parameters = _get_init_parameters(children.schema["cls"]) if children.schema.get("custom_init") else frozenset()
        values = {name: fields.pop(name) for name in list(fields) if name in children.fields and name not in parameters}
        schemas = get_class_fields(children.schema)
        for name, value in values.items():
            _set_by_alias(fields, next(iter(parse_aliases(schemas[name])), (name,)), value)


@lru_cache(maxsize=1024)
def _get_init_parameters(model: type[Any]) -> frozenset[str]:
    parameters = inspect.signature(model.__init__).parameters.values()
    return frozenset(
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    )


def _set_by_alias(container: Any, alias: AliasPath, value: Any) -> None:
    # pydantic looks up an integer segment in a dict as well as in a list.
    for segment in alias[:-1]:
        child = container.get(segment, {})
        container[segment] = dict(enumerate(child)) if type(child) is list else child
        container = container[segment]
    container[alias[-1]] = value
