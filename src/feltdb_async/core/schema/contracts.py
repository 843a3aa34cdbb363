"""State contracts: a versioned schema that is enforced on every commit, whichever client sends it."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Final, Self
from uuid import UUID

from feltdb_async.core.arguments import collect_items
from feltdb_async.core.encoding.field_paths import (
    ID_PATH,
    MISSING,
    Field,
    Path,
    find_values,
    parse_list_index,
    parse_path,
    serialize_path,
)
from feltdb_async.core.encoding.identifiers import check_collection_name
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_ARGUMENT_ITEMS

_TYPES: Final[dict[str, type]] = {
    kind.__name__: kind for kind in (bool, int, float, Decimal, str, bytes, date, datetime, UUID, list, dict, object)
}


def _check_flags(owner: object, *names: str) -> None:
    for name in names:
        if type(getattr(owner, name)) is not bool:
            raise InvalidRequestError(f"{name} must be True or False, not {truncate_repr(getattr(owner, name))}.")


def _flatten_lists(items: list[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (_flatten_lists(item) if type(item) is list else [item])]


@dataclass(frozen=True, slots=True)
class FieldContract:
    """The constraints on one field.

    Raises:
        InvalidRequestError: `type` is not a value type or a tuple of them, or a flag is not a `bool`.
    """

    type: type | tuple[type, ...] = object
    """The allowed type, or a tuple of allowed types. `object` allows any, and `float` also allows `int`."""
    _: KW_ONLY
    required: bool = True
    """Whether the field must exist. A nested field is required in each parent dict that exists, also in a list."""
    nullable: bool = False
    """Whether the field may be None."""
    unique: bool = False
    """Whether two records may not have the same value. Missing and None values are exempt."""

    def __post_init__(self) -> None:
        _check_flags(self, "required", "nullable", "unique")
        types = _get_types(self)
        if not types or any(kind not in _TYPES.values() for kind in types):
            raise InvalidRequestError(
                f"FieldContract's type must be one of {', '.join(_TYPES)}, or a tuple of them, not "
                f"{truncate_repr(self.type)}. To allow None, pass nullable=True."
            )


@dataclass(frozen=True, slots=True)
class CollectionContract:
    """The constraints on one collection. Fields that it does not name are unconstrained.

    Raises:
        InvalidRequestError: `fields` is not a mapping of valid paths, it names `$id`, or a flag is not a `bool`.
    """

    fields: Mapping[Any, FieldContract | type] = field(default_factory=dict)
    """The field contracts, by path as in a query. A bare type is short for `FieldContract(type)`."""
    _: KW_ONLY
    append_only: bool = False
    """If True, records can be created, but never changed, deleted or given a `ttl`."""
    history: bool = False
    """If True, every version of each record is retained."""
    by_path: dict[Path, FieldContract] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_flags(self, "append_only", "history")
        if not isinstance(self.fields, Mapping):
            raise InvalidRequestError(f"CollectionContract's fields must be a dict, not {truncate_repr(self.fields)}.")
        by_path = {
            parse_path(name): rule if isinstance(rule, FieldContract) else FieldContract(rule)
            for name, rule in self.fields.items()
        }
        if ID_PATH in by_path:
            raise InvalidRequestError('fields names "$id", which is always unique text and cannot have a contract.')
        object.__setattr__(self, "by_path", by_path)
        object.__setattr__(self, "fields", {serialize_path(path): rule for path, rule in by_path.items()})

    @classmethod
    def from_model(
        cls, model: type, *, unique: Iterable[Field] = (), append_only: bool = False, history: bool = False
    ) -> Self:
        """Derive a contract from the stored fields of a model.

        Args:
            model: The model class, as passed to `Database.collection`.
            unique: The paths of the fields to make unique.
            append_only: Whether records can only be created.
            history: Whether every version is retained.

        Returns:
            A contract that every record written through `model` satisfies, apart from uniqueness.

        Raises:
            InvalidRequestError: `model` is not a supported model, or `unique` names a field that it lacks.
        """
        assert _model_inspector is not None
        fields = _model_inspector(model, collect_items(unique, "unique", MAX_ARGUMENT_ITEMS))
        return cls(fields, append_only=append_only, history=history)


@dataclass(frozen=True, slots=True)
class Contract:
    """The schema of a store. A contract with a higher version replaces it entirely.

    Args:
        version: A positive integer.
        collections: The collection contracts, by collection name.

    Raises:
        InvalidRequestError: `version` or `collections` is invalid.
    """

    version: int
    collections: Mapping[str, CollectionContract]

    def __post_init__(self) -> None:
        if type(self.version) is not int or not 0 < self.version < 2**63:
            raise InvalidRequestError(
                f"A contract's version must be an integer from 1 to 2**63 - 1, not {truncate_repr(self.version)}."
            )
        parts = self.collections
        if not isinstance(parts, Mapping) or not all(isinstance(part, CollectionContract) for part in parts.values()):
            raise InvalidRequestError(
                "A contract's collections must be a dict of CollectionContract objects by name, not "
                f"{truncate_repr(parts)}."
            )
        object.__setattr__(self, "collections", {check_collection_name(name): part for name, part in parts.items()})

    def as_dict(self) -> dict[str, Any]:
        """Return the contract as JSON-compatible data, which `from_dict` accepts."""
        collections = {
            name: {
                "fields": [_serialize_field(path, rule) for path, rule in part.by_path.items()],
                "append_only": part.append_only,
                "history": part.history,
            }
            for name, part in self.collections.items()
        }
        return {"version": self.version, "collections": collections}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Self:
        """Parse a contract.

        Args:
            plain: Data in the form that `as_dict` returns.

        Returns:
            The contract.

        Raises:
            InvalidRequestError: `plain` does not have that form.
        """
        try:
            collections = {
                name: CollectionContract(**{**part, "fields": _parse_fields(part.get("fields", ()))})
                for name, part in plain["collections"].items()
            }
            return cls(plain["version"], collections)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidRequestError(f"This is not a contract as `as_dict` writes it: {error!r}.") from None


type ModelInspector = Callable[[type, list[Field]], dict[Field, FieldContract]]
"""Returns the field contracts of a model, given the model and its unique fields."""

_model_inspector: ModelInspector | None = None


def register_model_inspector(inspector: ModelInspector) -> None:
    """Set the function that `CollectionContract.from_model` calls. Models belong to a higher layer than contracts."""
    global _model_inspector
    _model_inspector = inspector


def list_nested_paths(contract: CollectionContract) -> list[Path]:
    return [path for path in contract.by_path if len(path) > 1]


def find_violation(
    contract: CollectionContract, value: Value, expires_us: int, exempt_paths: Container[Path] = ()
) -> str | None:
    """Describe the first violation of `contract` in a record, other than at `exempt_paths`."""
    if contract.append_only and expires_us:
        return "it expires, but the collection is append-only"
    for path, rule in contract.by_path.items():
        if (violation := find_field_violation(rule, value, path)) and path not in exempt_paths:
            return f"its field {truncate_repr(serialize_path(path))} {violation}"
    return None


def find_field_violation(rule: FieldContract, value: Value, path: Path) -> str | None:
    """Describe the first violation of `rule` among the values that `path` reaches."""
    if len(path) == 1:
        return _check_field_value(rule, value.get(path[0], MISSING))
    parents = find_values(value, path[:-1])
    if parse_list_index(path[-1]) is None:
        parents = _flatten_lists(parents)
    for parent in parents:
        if type(parent) in (dict, list) and (violation := _check_field_value(rule, find_values(parent, path[-1:])[0])):
            return violation
    return None


def _check_field_value(rule: FieldContract, field_value: Any) -> str | None:
    if field_value is MISSING:
        return "is missing" if rule.required else None
    if field_value is None:
        return None if rule.nullable else "is None"
    kind, allowed = field_value.__class__, _get_types(rule)
    if kind in allowed or object in allowed or (kind is int and float in allowed):
        return None
    return f"is {kind.__name__}, not {' or '.join(option.__name__ for option in allowed)}"


def _get_types(rule: FieldContract) -> tuple[type, ...]:
    return rule.type if isinstance(rule.type, tuple) else (rule.type,)


def _serialize_field(path: Path, rule: FieldContract) -> dict[str, Any]:
    flags = {"required": rule.required, "nullable": rule.nullable, "unique": rule.unique}
    return {"path": list(path), "types": [kind.__name__ for kind in _get_types(rule)], **flags}


def _parse_fields(serialized_fields: Iterable[Mapping[str, Any]]) -> dict[Field, FieldContract]:
    fields: dict[Field, FieldContract] = {}
    for flags in map(dict, serialized_fields):
        path, types = parse_path(flags.pop("path")), tuple(_TYPES[name] for name in flags.pop("types"))
        fields[path] = FieldContract(types[0] if len(types) == 1 else types, **flags)
    return fields
