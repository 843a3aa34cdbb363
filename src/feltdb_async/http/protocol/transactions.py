"""The wire format of a transaction. JSON and CBOR carry the same data, and so produce the same digest."""

from functools import lru_cache
from typing import Any, cast

from msgspec import UNSET

from feltdb_async.api.collection_codec import OMITTED, CollectionCodec, bind_transaction_id
from feltdb_async.core.encoding.field_paths import parse_path
from feltdb_async.core.encoding.identifiers import SystemName, encode_name
from feltdb_async.core.encoding.sort_keys import EPOCH, MICROSECOND
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Transform, Value, decode, encode, encode_value, truncate_repr
from feltdb_async.core.query.predicates import parse_where
from feltdb_async.core.transaction.merge import (
    ArrayRemove,
    ArrayUnion,
    Changes,
    CommitTime,
    Increment,
    Merge,
    Unset,
    to_literal_changes,
    unpack_changes,
)
from feltdb_async.core.transaction.request import (
    MERGE_KINDS,
    Condition,
    Fence,
    Operation,
    OperationKind,
    QueryFence,
    Request,
)
from feltdb_async.errors import InvalidRequestError
from feltdb_async.http.protocol import bodies
from feltdb_async.http.protocol.codec import reject_malformed
from feltdb_async.limits import MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPERATIONS

type WireObject = dict[str, Any]


def get_collection_codec(name: object) -> CollectionCodec[Any]:
    """Return the codec of a collection. Reserved names are accepted, because `AuthorizedStore` controls access."""
    if type(name) is not str or len(name) > 255:
        raise InvalidRequestError(f"collection must be a string of at most 255 bytes, not {truncate_repr(name)}.")
    return _create_codec(name)


@lru_cache(maxsize=1024)
def _create_codec(name: str) -> CollectionCodec[Any]:
    return CollectionCodec(SystemName(name))


def parse_request(wire_object: object, store_id: str) -> Request:
    """Validate a decoded transaction, and return its commit request. Its fences must be from the store `store_id`."""
    with reject_malformed("The transaction"):
        body = bodies.parse_as(bodies.Transaction, wire_object)
        if (count := len(body.operations) + len(body.conditions) + len(body.fences)) > MAX_TRANSACTION_OPERATIONS:
            raise InvalidRequestError(
                f"The transaction has {count:,} operations, conditions and fences; the maximum is "
                f"{MAX_TRANSACTION_OPERATIONS:,}."
            )
        request = Request([*map(_parse_operation, body.operations)], 0, [*map(_parse_condition, body.conditions)])
        request.fences = [_parse_fence(fence, store_id) for fence in body.fences]
        _validate_request(request)
        if body.reservation_id is not UNSET:
            request.reservation_id = body.reservation_id and parse_reservation_id(body.reservation_id)
        request.is_deferrable = body.deferrable
        if body.transaction_id is not None:
            bind_transaction_id(request, body.transaction_id)
        if body.digest is not UNSET:  # The digest of a `transact` payload, which only the client has.
            request.digest = bodies.parse_as(bytes, body.digest)[:32]
            request.result = encode(_require_field(body.result, "result"), "result", is_stored=True)
            request.size += len(request.result)
        # These conditions are added after the digest is computed, because they differ between retries.
        version_conditions = [
            _build_version_condition(op, _require_field(wire_op.merged_from, "merged_from"))
            for op, wire_op in zip(request.operations, body.operations, strict=True)
            if isinstance(wire_op, bodies.Update) and wire_op.merged is not UNSET
        ]
    request.conditions = [*request.conditions, *version_conditions]
    return request


def parse_reservation_id(value: Any) -> str:
    return encode_name(value, "ticket", 64).decode()


def _require_field(value: Any, name: str) -> Any:
    """Return the value of a field that another field makes mandatory."""
    if value is UNSET:
        raise KeyError(name)
    return value


def _to_argument(value: Any) -> Any:
    return OMITTED if value is UNSET else value


def _validate_request(request: Request) -> None:
    """Reject an insert after a write to the same record, compute `request.size`, and enforce its limit."""
    written: set[bytes] = set()
    for op in request.operations:
        if op.kind == "insert" and op.key in written:
            raise InvalidRequestError(
                f"The transaction inserts the id {truncate_repr(op.id)}, which it has already written. Use put."
            )
        written.add(op.key)
        request.size += len(op.key) + len(op.body)
    request.size += sum(condition.size for condition in request.conditions)
    if request.size > MAX_TRANSACTION_BYTES:
        raise InvalidRequestError(
            f"The transaction has {request.size:,} bytes; the maximum is {MAX_TRANSACTION_BYTES:,}."
        )


def _parse_operation(body: bodies.Operation) -> Operation:
    codec, version = get_collection_codec(body.collection), _to_argument(body.expected_version)
    if isinstance(body, bodies.Delete):
        op = codec.build_deletion(body.id, body.missing_ok, version)
        op.where = parse_where(body.where)
        return op
    kind = cast("OperationKind", body.__struct_config__.tag)
    if isinstance(body, bodies.Put):
        return codec.build_operation(kind, body.id, body.value, version, _to_argument(body.ttl))
    op = codec.build_operation(kind, body.id, _parse_changes(body), version, _to_argument(body.ttl))
    if body.merged is not UNSET:
        op.merge = _make_constant_merge(body.merged)
    return op


def _make_constant_merge(value: Value) -> Merge:
    """Return a merge that produces `value`, which the client computed with its model from version `merged_from`."""
    body = encode_value(value, "merged", is_stored=True)
    return lambda stored, changes, now_us: (value, body)


def _build_version_condition(op: Operation, version: int) -> Condition:
    """Return the condition that the record of `op` is at `version`, where 0 means absent."""
    return Condition(op.collection, op.id, op.key, absent=not version, version=version or None)


def _parse_changes(body: bodies.Update) -> Changes:
    changes: Changes = to_literal_changes(body.changes)
    for name, transform in body.transforms.items():
        changes[name,] = _parse_transform(transform, body.changes.get(name))
    for change in body.nested_changes:
        if change.field in changes:
            raise InvalidRequestError(f"nested_changes changes the field {truncate_repr(change.field)} twice.")
        if change.transform is None:
            changes[change.field] = _require_field(change.value, "value")
        else:
            changes[change.field] = _parse_transform(change.transform, None if change.value is UNSET else change.value)
    return changes


def _parse_transform(name: bodies.TransformName, operand: Any) -> Transform:
    match name:
        case "increment":
            return Increment(operand)
        case "array_union":
            return ArrayUnion(*bodies.parse_as(list, operand))
        case "array_remove":
            return ArrayRemove(*bodies.parse_as(list, operand))
        case "commit_time":
            return CommitTime(operand or 0)
        case "unset":
            return Unset()


def _parse_condition(body: bodies.Condition) -> Condition:
    fields = to_literal_changes(body.fields)
    if body.nested_fields is not UNSET:
        fields = (fields or {}) | {parse_path(field) or "$id": operand for field, operand in body.nested_fields}
    codec = get_collection_codec(body.collection)
    condition = codec.build_condition(body.id, _to_argument(body.version), body.absent, fields)
    if body.lease:
        if condition.fields is None:
            raise InvalidRequestError("A condition with lease=true must have fields.")
        condition.is_lease, condition.until = True, body.until
    return condition


def serialize_where(where: Any) -> list[Any]:
    return [[predicate.path or "$id", predicate.operator, predicate.operand] for predicate in where]


def _parse_fence(body: bodies.Fence, store_id: str) -> Fence:
    if body.store_id != store_id:
        raise InvalidRequestError(
            f"The fence has store_id {truncate_repr(body.store_id)}, which is another store. Read the fence again."
        )
    records = [(get_collection_codec(name).name, encode_name(id).decode()) for name, id in body.records]
    queries = [
        QueryFence(get_collection_codec(name).name, parse_where(where), None if matched is None else set(matched))
        for name, where, matched in body.queries
    ]
    fence = Fence(body.revision, records, queries)
    if body.epoch is not UNSET:
        fence.epoch = body.epoch
    if body.first_expiry:
        expires_at, name, id = body.first_expiry
        expires_us = (expires_at - EPOCH) // MICROSECOND
        fence.first_expiry = expires_us, get_collection_codec(name).name, encode_name(id).decode()
    return fence


def serialize_fence(fence: Fence, store_id: str) -> WireObject:
    queries = [
        [query.collection, serialize_where(query.where), None if query.matched is None else sorted(query.matched)]
        for query in fence.queries
    ]
    expiry = fence.first_expiry and [to_datetime(fence.first_expiry[0]), *fence.first_expiry[1:]]
    return {
        "store_id": store_id,
        "revision": fence.revision,
        "records": fence.records,
        "queries": queries,
        "first_expiry": expiry,
        **({} if fence.epoch is None else {"epoch": fence.epoch}),
    }


def serialize_request(request: Request, store_id: str) -> WireObject:
    wire_object: WireObject = {
        "transaction_id": request.transaction_id,
        "operations": [*map(_serialize_operation, request.operations)],
    }
    if request.conditions:
        wire_object["conditions"] = [*map(_serialize_condition, request.conditions)]
    if request.fences:
        wire_object["fences"] = [serialize_fence(fence, store_id) for fence in request.fences]
    if request.reservation_id is not None:
        wire_object["ticket"] = request.reservation_id
    if request.result is not None:
        wire_object |= {"digest": request.digest, "result": decode(request.result)}
    return wire_object


def _serialize_operation(op: Operation) -> WireObject:
    wire_object: WireObject = {"op": op.kind, "collection": op.collection, "id": op.id}
    if op.kind in MERGE_KINDS:
        wire_object |= _serialize_changes(op.body)
    elif op.body:
        wire_object["value"] = decode(op.body)
    else:
        wire_object |= {
            "op": "delete",
            "missing_ok": op.kind == "delete_if_present",
            "where": serialize_where(op.where),
        }
    if op.expected_version is not None:
        wire_object["expected_version"] = op.expected_version
    if op.ttl_us is not None:
        wire_object["ttl"] = op.ttl_us / 1_000_000 or None
    return wire_object


def _serialize_changes(encoded: bytes) -> WireObject:
    wire_object: WireObject = {"changes": {}, "transforms": {}}
    for path, transform, operand, is_dotted in unpack_changes(encoded):
        value = operand / 1_000_000 if transform == "commit_time" else operand
        if len(path) > 1:
            change = {"field": ".".join(path) if is_dotted else path, "value": value, "transform": transform}
            wire_object.setdefault("nested_changes", []).append(change)
        else:
            wire_object["changes"][path[0]] = value
            if transform is not None:
                wire_object["transforms"][path[0]] = transform
    return wire_object


def _serialize_condition(condition: Condition) -> WireObject:
    wire_object: WireObject = {"collection": condition.collection, "id": condition.id, "absent": condition.absent}
    if condition.version is not None:
        wire_object["version"] = condition.version
    if condition.fields is not None:
        wire_object["fields"] = decode(condition.fields)
    if condition.nested_fields is not None:
        wire_object["nested_fields"] = decode(condition.nested_fields)
    return {**wire_object, "lease": True, "until": condition.until} if condition.is_lease else wire_object
