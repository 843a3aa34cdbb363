"""The tree of schema nodes of a model: one node for each field, list element, dict key and dict value."""

from collections.abc import Callable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from decimal import Decimal
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, cast

from pydantic import EncodedBytes, EncodedStr, RootModel
from pydantic_core import SchemaSerializer, SchemaValidator

from feltdb_async.core.encoding.field_paths import MISSING
from feltdb_async.models import core_schemas
from feltdb_async.models.conversion import (
    SEQUENCE_TYPES,
    format_key,
    get_fields,
    sort_members,
    to_stored_form,
    to_timedelta,
)
from feltdb_async.models.core_schemas import (
    ANY_SCHEMA,
    CLASS_SCHEMA_TYPES,
    LIST_SCHEMA_TYPES,
    VALIDATOR_SCHEMA_TYPES,
    AliasPath,
    Definitions,
    Schema,
)
from feltdb_async.models.defaults import Default, inspect_default

_ORDERED_SCHEMA_TYPES: Final = frozenset({"datetime", "date", "time", "timedelta", "decimal", "uuid", "enum"})
_OPAQUE_SCHEMA_TYPES: Final = frozenset({"is-instance", "function-plain", "json-or-python"})


class ChildNodes(NamedTuple):
    """The child nodes of one class, list or dict schema."""

    fields: Mapping[str, SchemaNode] = {}
    others: SchemaNode | None = None
    """For a dict's values, or a class's extra fields."""
    keys: SchemaNode | None = None
    members: tuple[SchemaNode, ...] = ()
    """By position. The last also applies to all later positions."""
    schema: Schema = ANY_SCHEMA
    """The schema of the class, if this is one."""
    forbids_extra: bool = False
    aliases: Mapping[str, list[AliasPath]] = {}
    """By field name."""
    names_by_alias: Mapping[str, str] = {}
    """Only the aliases that are a single key."""
    before_validator: SchemaValidator | None = None
    """Runs the class's `model_validator(mode="before")` functions and nothing else."""

    def get_field(self, name: str) -> SchemaNode | None:
        return self.fields.get(name, self.others)

    def get_member(self, position: int) -> SchemaNode:
        return self.members[min(position, len(self.members) - 1)]


class SchemaNode:
    """The schema of a field, a list element, a dict key or value, or the root. Properties are computed lazily."""

    def __init__(
        self,
        schema: Schema,
        definitions: Definitions,
        children_cache: dict[int, list[ChildNodes]],
        owner: Schema = ANY_SCHEMA,
        name: str = "",
        required: bool = False,
    ) -> None:
        self.schema = schema
        self.definitions = definitions
        self.name = name
        self.required = required
        self._owner = owner
        self._children_cache = children_cache
        """The child nodes by `id` of schema. It is shared, so that a recursive model has a finite number of nodes."""
        self.layers = list(core_schemas.list_layers(schema, definitions))
        self.options = [layer for layer in self.layers if not core_schemas.get_inner_schemas(layer, definitions)]
        """The innermost schemas of the node. A union has several."""
        self.kinds = {option["type"] for option in self.options}

    @classmethod
    def root(cls, schema: Schema) -> SchemaNode:
        if schema["type"] != "definitions":
            return cls(schema, {}, {})
        return cls(schema["schema"], {part["ref"]: part for part in schema["definitions"]}, {})

    @cached_property
    def children(self) -> list[tuple[Schema, ChildNodes]]:
        """Each option that is a class or a container, with its child nodes."""
        options = [] if self.serializer_mode else self.options
        for option in options:
            if id(option) not in self._children_cache:
                self._children_cache[id(option)] = list(self._create_children(option))
        return [(option, children) for option in options for children in self._children_cache[id(option)]]

    def _create_children(self, option: Schema) -> Iterator[ChildNodes]:
        kind = option["type"]
        owner = option if kind in CLASS_SCHEMA_TYPES else self._owner

        def create_node(schema: Schema | None, name: str = self.name, required: bool = False) -> SchemaNode:
            return SchemaNode(schema or ANY_SCHEMA, self.definitions, self._children_cache, owner, name, required)

        if kind in CLASS_SCHEMA_TYPES:
            body = core_schemas.get_class_body(option)
            fields = {
                name: create_node(
                    field["schema"], name, field["schema"]["type"] != "default" and field.get("required", True)
                )
                for name, field in core_schemas.get_class_fields(option).items()
            }
            extra = body.get("extra_behavior") or option.get("config", {}).get("extra_fields_behavior")
            aliases, before = core_schemas.get_aliases(option), core_schemas.extract_before_validators(option)
            yield ChildNodes(
                fields,
                create_node(body.get("extras_schema")) if extra == "allow" else None,
                schema=option,
                forbids_extra=extra == "forbid",
                aliases=aliases,
                names_by_alias={
                    str(path[0]): name for name, paths in aliases.items() for path in paths if len(path) == 1
                },
                before_validator=None if before is None else self._create_validator(before, option.get("config")),
            )
        elif kind in LIST_SCHEMA_TYPES:
            items = option.get("items_schema")
            yield ChildNodes(members=tuple(map(create_node, items if items and isinstance(items, list) else [items])))
        elif kind == "named-tuple":
            yield ChildNodes(members=tuple(create_node(field["schema"]) for field in option["fields"]))
        elif "values_schema" in option or kind == "dict":
            yield ChildNodes(
                others=create_node(option.get("values_schema")), keys=create_node(option.get("keys_schema"))
            )

    @cached_property
    def serializer_mode(self) -> str | None:
        """The mode in which pydantic must serialize this node, or None if it has the stored form of its type.

        A serializer alone only formats output, and is ignored. It is used if the node also has a validator to invert
        it.
        """
        if "json" in self.kinds:
            return "python"
        kinds = {layer["type"] for layer in self.layers}
        inverse_validators = kinds & VALIDATOR_SCHEMA_TYPES - (
            {"function-after"} if self.kinds <= _ORDERED_SCHEMA_TYPES else set()
        )
        for layer in self.layers:
            serializer = layer.get("serialization")
            if (
                serializer is None
                or layer["type"] in CLASS_SCHEMA_TYPES
                or (not self.name and self.kinds <= CLASS_SCHEMA_TYPES)
            ):
                continue
            function = serializer.get("function")
            encodes = isinstance(getattr(function, "__self__", None), EncodedBytes | EncodedStr)
            if core_schemas.is_pydantic_function(function) and not encodes:
                continue
            if function is None or serializer.get("when_used", "").startswith("json"):
                if kinds & _OPAQUE_SCHEMA_TYPES:
                    return "json"
            elif inverse_validators or kinds & _OPAQUE_SCHEMA_TYPES:
                return "python"
        return None

    def dump(self, value: Any, instance: Any = None) -> Any:
        """Return the stored form of `value`, or `MISSING` if it is not stored. `instance` owns the field."""
        if not self._needs_schema_to_dump:
            return to_stored_form(value)
        if (
            (default := self.default)
            and default.skips_validation
            and not default.is_contextual
            and default.is_equal(value)
        ):
            return default.stored
        if self.serializer_mode:
            return to_stored_form(self._serialize(value, instance))
        if isinstance(value, RootModel):
            value = value.root
        fields = value if isinstance(value, Mapping) else get_fields(value)
        if fields is not None and (children := self.select_children(fields, value)):
            items = ((format_key(key), field) for key, field in fields.items())
            dumped = (
                (name, it.dump(item, value) if (it := children.get_field(name)) else to_stored_form(item))
                for name, item in items
            )
            return {name: item for name, item in dumped if item is not MISSING}
        if isinstance(value, (*SEQUENCE_TYPES, AbstractSet)) and (children := self.list_children):
            members = [children.get_member(position).dump(member) for position, member in enumerate(value)]
            return sort_members(members) if isinstance(value, AbstractSet) else members
        return to_stored_form(value)

    def restore_types(self, stored: Any) -> Any:
        """Convert, in place, the stored forms that pydantic would not read exactly."""
        if not self.needs_restore:
            return stored
        kind = type(stored)
        if kind is Decimal and "timedelta" in self.kinds:
            return to_timedelta(stored)
        for form, member in self._unrecognized_members:
            if type(form) is kind and form == stored:
                return member
        if kind is dict and (children := self.select_children(stored)):
            for name, field in stored.items():
                if (node := children.get_field(name)) and node.needs_restore:
                    stored[name] = node.restore_types(field)
            if children.keys and children.keys.needs_key_restore:
                return {children.keys.restore_key(key): field for key, field in stored.items()}
        elif kind is list and (children := self.list_children):
            return [children.get_member(position).restore_types(member) for position, member in enumerate(stored)]
        return stored

    @cached_property
    def list_children(self) -> ChildNodes | None:
        return next((children for _, children in self.children if children.members), None)

    def select_children(self, fields: Mapping[Any, Any], instance: Any = None) -> ChildNodes | None:
        """Return the children of the option that `fields` match best: by class, then by tag, then by field names."""
        if len(self.children) == 1:
            [(_, children)] = self.children
            return children

        def score_option(candidate: tuple[Schema, ChildNodes]) -> tuple[bool, bool, int, int]:
            option, children = candidate
            named = {children.names_by_alias.get(key, key): item for key, item in fields.items()}
            tags = [(node, named[name]) for name, node in children.fields.items() if node.choices and name in named]
            tagged = all(to_stored_form(tag) in map(to_stored_form, node.choices) for node, tag in tags)
            alias_count = len(fields.keys() - named.keys())
            return (
                option.get("cls") is type(instance),
                tagged,
                -len(children.fields.keys() ^ named.keys()),
                -alias_count,
            )

        candidates = [(option, children) for option, children in self.children if not children.members]
        _, best = max(candidates, key=score_option, default=(None, None))
        return best

    @cached_property
    def choices(self) -> list[Any]:
        """The members of an enum or a Literal."""
        return [choice for option in self.options for choice in option.get("members") or option.get("expected", ())]

    @cached_property
    def default(self) -> Default | None:
        """The field's default, unless it has none or the application's factory creates it."""
        return inspect_default(self.schema, self._owner, self._create_field_validator, self._has_serializers)

    @cached_property
    def validator(self) -> SchemaValidator:
        """Validates a new value of this node in isolation."""
        return self._create_field_validator(lambda: None)

    @cached_property
    def digest_validator(self) -> SchemaValidator:
        """Validates the value that a request's digest covers. The digest scheme defines `info.field_name` as None."""
        return self._create_validator(
            core_schemas.isolate_field(self.schema, self.definitions, None), self._owner.get("config")
        )

    def _create_field_validator(self, on_skip: Callable[[], None]) -> SchemaValidator:
        schema = core_schemas.isolate_field(self.schema, self.definitions, self.name, on_skip)
        return self._create_validator(schema, self._owner.get("config"))

    @cached_property
    def type_validator(self) -> SchemaValidator:
        """Converts an operand to this node's type, without its constraints and validators."""
        return self._create_validator(core_schemas.strip_constraints(self.schema, self.definitions), None)

    def _create_validator(self, schema: Schema, config: Any) -> SchemaValidator:
        return SchemaValidator(self._add_definitions(schema), config)

    def _add_definitions(self, schema: Schema) -> Any:
        return {"type": "definitions", "schema": schema, "definitions": list(self.definitions.values())}

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        # A model of this one field, since a field serializer is a method and needs a `self`.
        fields = {"type": "model-fields", "fields": {self.name: {"type": "model-field", "schema": self.schema}}}
        return SchemaSerializer(self._add_definitions({"type": "model", "cls": object, "schema": fields}))

    def _serialize(self, value: Any, instance: Any) -> Any:
        if self.name not in getattr(instance, "__dict__", ()) or vars(instance)[self.name] is not value:
            instance = SimpleNamespace(**{**(get_fields(instance) or {}), self.name: value})
        mode = cast("str", self.serializer_mode)
        dumped = self._serializer.to_python(instance, mode=mode, include={self.name}, round_trip=True, warnings=False)
        return dumped[self.name]

    @cached_property
    def _unrecognized_members(self) -> list[tuple[Any, Any]]:
        """The enum members that pydantic does not find by their stored form."""
        if self.serializer_mode:
            return []
        members = [choice for choice in self.choices if isinstance(choice, Enum)]
        return [
            (to_stored_form(member), member)
            for member in members
            if "literal" in self.kinds or type(member.value) not in (str, int)
        ]

    @cached_property
    def _choices_by_text(self) -> dict[str, Any]:
        return {format_key(choice): choice for choice in self.choices}

    @property
    def needs_key_restore(self) -> bool:
        """Whether a dict key of this type must be converted from its stored string before validation."""
        return bool(self.choices) or "timedelta" in self.kinds

    def restore_key(self, text: str) -> Any:
        return to_timedelta(Decimal(text)) if "timedelta" in self.kinds else self._choices_by_text.get(text, text)

    @cached_property
    def _needs_schema_to_dump(self) -> bool:
        return self._has_serializers or self.contains(lambda node: node.default and node.default.stored is MISSING)

    @cached_property
    def _has_serializers(self) -> bool:
        return self.contains(lambda node: node.serializer_mode)

    @cached_property
    def has_classes(self) -> bool:
        return self.contains(lambda node: node.kinds & CLASS_SCHEMA_TYPES)

    @cached_property
    def has_custom_init(self) -> bool:
        return self.contains(lambda node: any(option.get("custom_init") for option in node.options))

    @cached_property
    def has_default_factories(self) -> bool:
        """Whether validating the same input twice can give different values."""
        return self.contains(lambda node: "default_factory" in node.schema and not node.default)

    @cached_property
    def has_info_validators(self) -> bool:
        return self.contains(lambda node: any(map(core_schemas.takes_info, node.layers)))

    @cached_property
    def preprocesses(self) -> bool:
        """Whether code of the application sees the input of this node before its fields or members are validated."""
        return any(
            layer["type"] in ("function-before", "function-wrap")
            or layer.get("custom_init")
            or core_schemas.extract_before_validators(layer)
            for layer in self.layers
        )

    @cached_property
    def needs_restore(self) -> bool:
        """Whether `restore_types` can change a value of this node."""
        return self.contains(SchemaNode._needs_own_restore)

    def _needs_own_restore(self) -> bool:
        has_converted_keys = any(children.keys and children.keys.needs_key_restore for _, children in self.children)
        is_timedelta = "timedelta" in self.kinds and not self.serializer_mode
        return has_converted_keys or bool(self._unrecognized_members) or is_timedelta

    def contains(self, predicate: Callable[[SchemaNode], Any]) -> bool:
        """Return whether `predicate` holds for this node or for any descendant."""
        pending, seen = [self], {self}
        while pending:
            node = pending.pop()
            if predicate(node):
                return True
            for _, children in node.children:
                unseen = {*children.fields.values(), *children.members, children.others or node} - seen
                seen |= unseen
                pending += unseen
        return False
