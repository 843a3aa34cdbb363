"""The JSON Schemas of the OpenAPI document. Those of request bodies are derived from `protocol.bodies`."""

from dataclasses import fields
from typing import Any, Final

import msgspec

from feltdb_async.api.capabilities import Capabilities
from feltdb_async.core.query.predicates import OPERATORS
from feltdb_async.http.protocol import bodies
from feltdb_async.http.protocol.bodies import make_schema_reference

type Schema = dict[str, Any]


def make_json_content(name: str) -> Schema:
    return {"content": {"application/json": {"schema": make_schema_reference(name)}}}


def _make_object(optional: Schema | None = None, /, **required: Schema) -> Schema:
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


def _make_array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _make_tuple(*items: Schema) -> Schema:
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def _make_map(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def _make_union(*options: Schema) -> Schema:
    return {"anyOf": options}


def _make_nullable(schema: Schema) -> Schema:
    return _make_union(schema, {"type": "null"})


def _make_parameter(location: str, schema: Schema, description: str) -> Schema:
    return {"in": location, "schema": schema, "description": description}


_STRING: Final = {"type": "string"}
_INT: Final = {"type": "integer", "minimum": 0}
_BOOLEAN: Final = {"type": "boolean"}
_SECONDS: Final = {"type": "number", "exclusiveMinimum": 0}
_TIME: Final = make_schema_reference("Time")
_VALUE: Final = make_schema_reference("Value")
_FIELD: Final = _make_union(_STRING, _make_array(_STRING))
_RECORD_NAME: Final = {"collection": _STRING, "id": _STRING}
_WRITTEN: Final[dict[str, Schema]] = {"id": _STRING, "version": _INT, "expires_at": _make_nullable(_TIME)}

PARAMETERS: Final = {
    "snapshot": _make_parameter("query", _STRING, "Read from this snapshot."),
    "ttl": _make_parameter(
        "query", _make_union(_SECONDS, {"const": "none"}), "Seconds until the record expires. `none` clears its expiry."
    ),
    "limit": _make_parameter("query", _INT, "The maximum number of records on the page. The default is 100."),
    "cursor": _make_parameter("query", _STRING, "The `next_cursor` of the previous page."),
    "max_age": _make_parameter("query", _SECONDS, "Seconds until the snapshot expires."),
    "If-Match": _make_parameter("header", _STRING, "The ETags of which the record must have one, or `*` for any."),
    "If-None-Match": _make_parameter("header", _STRING, "For GET, the cached ETags. For PUT, `*` to create only."),
    "Idempotency-Key": _make_parameter("header", _STRING, "A transaction id. A duplicate request writes nothing."),
}

_, _BODY_SCHEMAS = msgspec.json.schema_components(
    [bodies.Query, bodies.CountRequest, bodies.Index, bodies.FenceRequest, bodies.Transaction],
    ref_template=make_schema_reference("{name}")["$ref"],
)

SCHEMAS: Final[dict[str, Schema]] = {
    **_BODY_SCHEMAS,
    "Value": {
        "type": "object",
        "description": "A type that JSON lacks is a tagged object, such as `$felt.date` with an ISO 8601 string.",
    },
    "Time": _make_object(**{"$felt.datetime": {"type": "string", "format": "date-time"}}),
    "Written": _make_object(**_WRITTEN),
    "Record": _make_object(**_WRITTEN, value=_VALUE),
    "History": _make_object(
        history=_make_array(
            _make_object(
                version=_INT,
                op={"enum": ["insert", "update", "delete", "expire"]},
                value=_make_nullable(_VALUE),
                revision=_make_nullable(_INT),
                at=_make_nullable(_TIME),
                principal=_make_nullable(_STRING),
            )
        )
    ),
    "Where": _make_union({"type": ["object", "null"]}, _make_array(_make_tuple(_FIELD, {"enum": OPERATORS}, {}))),
    "Ttl": _make_nullable(_SECONDS),
    "Page": _make_object(
        records=_make_array(make_schema_reference("Record")),
        next_cursor=_make_nullable(_STRING),
        plan=_make_object(index=_make_nullable(make_schema_reference("Index")), examined=_INT),
    ),
    "Count": _make_object(count=_INT),
    "Indexes": _make_object(indexes=_make_array(make_schema_reference("Index"))),
    "Dropped": _make_object(dropped=_BOOLEAN),
    "Collections": _make_object(collections=_make_array(_STRING)),
    "Snapshot": _make_object(id=_STRING, revision=_INT, now=_TIME),
    "Commit": _make_object(
        transaction_id=_make_nullable(_STRING),
        duplicate=_BOOLEAN,
        binding={"enum": ["verified", "legacy-unverified", None]},
        state_before=_INT,
        state_after=_INT,
        versions=_make_array(_make_object(**_RECORD_NAME, version=_make_nullable(_INT))),
    ),
    "Contract": _make_object(version=_INT, collections=_make_map(make_schema_reference("CollectionContract"))),
    "CollectionContract": _make_object(
        {"fields": _make_array(make_schema_reference("FieldContract")), "append_only": _BOOLEAN, "history": _BOOLEAN}
    ),
    "FieldContract": _make_object(
        {"required": _BOOLEAN, "nullable": _BOOLEAN, "unique": _BOOLEAN}, path=_FIELD, types=_make_array(_STRING)
    ),
    "Capabilities": _make_object(
        **{field.name: _BOOLEAN for field in fields(Capabilities) if field.type is bool},
        transaction_id_retention=_make_nullable(_SECONDS),
        limits=_make_map(_INT),
        store_id=_STRING,
        revision=_INT,
    ),
    "Error": _make_object(
        code=_STRING,
        message=_STRING,
        request_id=_STRING,
        committed=_make_nullable(_BOOLEAN),
        failure=_make_nullable(_make_object(predicate=_STRING, **_RECORD_NAME, key=_STRING, expected={}, actual={})),
    ),
}
