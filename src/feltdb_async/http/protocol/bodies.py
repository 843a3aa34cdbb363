"""The structure of request bodies, from which both their validation and their OpenAPI schemas are derived.

An unknown field is an error, because a misspelled field could be a condition. A field whose type is `Any` is validated
by the same code as the local API's argument, so its annotation only supplies the schema.
"""

from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType


def parse_as[T](expected_type: type[T], value: object) -> T:
    """Return a decoded JSON or CBOR `value` as `expected_type`. Call it inside `reject_malformed`."""
    return msgspec.convert(value, expected_type, builtin_types=(bytes,))


def make_schema_reference(name: str) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{name}"}


def _use_schema(name: str) -> Meta:
    return Meta(extra_json_schema=make_schema_reference(name))


_INTERNAL: Final = Meta(description="For the Python client only.")

type Unsigned = Annotated[int, Meta(ge=0, le=2**63 - 1)]
type TransformName = Literal["increment", "array_union", "array_remove", "commit_time", "unset"]
type FieldPath = str | tuple[str, ...]
type Value = Annotated[Any, _use_schema("Value")]
type Where = Annotated[Any, _use_schema("Where")]
type Ttl = Annotated[Any, _use_schema("Ttl")]
type Time = Annotated[Any, _use_schema("Time")]


class _Object(Struct, forbid_unknown_fields=True):
    pass


class DescendingField(_Object):
    descending: FieldPath


type SortField = FieldPath | DescendingField


class Query(_Object):
    where: Where = None
    order_by: str | DescendingField | list[SortField] | None = None
    limit: Unsigned | None = None
    cursor: str | None = None


class CountRequest(_Object):
    where: Where = None


class Index(_Object):
    fields: list[SortField]
    unique: bool = False


class _Operation(_Object, tag_field="op", tag=str.lower, kw_only=True):
    collection: str
    id: str
    expected_version: Unsigned | UnsetType = UNSET


class Delete(_Operation, kw_only=True):
    missing_ok: bool = False
    where: Where = None


class Put(_Operation, kw_only=True):
    value: Value
    ttl: Ttl = UNSET


class Insert(Put):
    pass


class NestedChange(_Object):
    field: FieldPath
    value: Any = UNSET
    transform: TransformName | None = None


class Update(_Operation, kw_only=True):
    """The keys of `changes` and `transforms` are literal top-level names. The fields of `nested_changes` are paths."""

    changes: dict[str, Any]
    transforms: dict[str, TransformName] = {}
    nested_changes: list[NestedChange] = []
    ttl: Ttl = UNSET
    merged: Annotated[Any, _INTERNAL] = UNSET
    merged_from: Annotated[Unsigned | UnsetType, _INTERNAL] = UNSET


class Upsert(Update):
    pass


class Ensure(Update):
    """For the Python client only."""


type Operation = Insert | Put | Update | Upsert | Ensure | Delete


class Condition(_Object):
    collection: str
    id: str
    version: Unsigned | UnsetType = UNSET
    absent: bool = False
    fields: dict[str, Any] | None = None
    nested_fields: list[tuple[FieldPath, Any]] | UnsetType = UNSET
    lease: Annotated[bool, _INTERNAL] = False
    until: Annotated[str | None, _INTERNAL] = None


class FenceRequest(_Object):
    records: list[tuple[str, str]] = []
    queries: list[tuple[str, Where]] = []


class Fence(_Object):
    store_id: str
    revision: Unsigned
    records: list[tuple[str, str]] = []
    queries: list[tuple[str, Where, list[str] | None]] = []
    first_expiry: tuple[Time, str, str] | None = None
    epoch: Unsigned | UnsetType = UNSET


class Transaction(_Object):
    transaction_id: str | None = None
    operations: list[Operation] = []
    conditions: list[Condition] = []
    fences: list[Fence] = []
    reservation_id: Annotated[str | UnsetType, _INTERNAL] = msgspec.field(default=UNSET, name="ticket")
    digest: Annotated[Any, _INTERNAL] = UNSET
    result: Annotated[Any, _INTERNAL] = UNSET
    deferrable: Annotated[bool, _INTERNAL] = True
