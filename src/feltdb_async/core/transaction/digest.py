"""The digest that binds a transaction id to its request, on every backend and route.

Idempotency records store it indefinitely, so the encoding of a scheme must never change. It is specified in
docs/formats/engine.md.
"""

from typing import Any, Final

import cbor2
from blake3 import blake3

from feltdb_async.core.encoding.interruptible_stream import LARGE_DOCUMENT_BYTES, InterruptibleStream
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.transaction.request import MERGE_KINDS, Condition, Operation, Request

DIGEST_SCHEME: Final = "feltdb.request.v1"


def compute_request_digest(request: Request) -> bytes:
    operations = [
        [op.kind, op.collection, op.id, _decode_content(op), op.expected_version, op.ttl_us]
        for op in request.operations
    ]
    conditions = [_serialize_condition(condition) for condition in request.conditions]
    fences = [
        [
            fence.records,
            [[query.collection, [predicate.serialize() for predicate in query.where]] for query in fence.queries],
        ]
        for fence in request.fences
    ]
    return _hash_content([operations, conditions, fences], request.size > LARGE_DOCUMENT_BYTES)


def _decode_content(op: Operation) -> Any:
    content = decode(op.body) if op.body else None
    if content and op.kind in MERGE_KINDS and len(content) > 2:
        # A dotted key and a tuple name the same path, so they have the same digest.
        content[2] = [[path, verb, operand] for path, verb, operand, _ in content[2]]
    return content


def _serialize_condition(condition: Condition) -> list[Any]:
    if condition.is_lease:
        return [condition.collection, condition.id, "lease"]
    fields = condition.fields and decode(condition.fields)
    parts = [condition.collection, condition.id, condition.absent, condition.version, fields]
    return parts if condition.nested_fields is None else [*parts, decode(condition.nested_fields)]


def compute_payload_digest(payload: bytes) -> bytes:
    """Return the digest for a `transact` call, whose operations may differ between retries of the same payload."""
    return _hash_content({"payload": decode(payload)})


def _hash_content(content: Any, is_large: bool = False) -> bytes:
    if is_large:
        cbor2.dump(content, stream := InterruptibleStream(), canonical=True)
        encoded = stream.getvalue()
    else:
        encoded = cbor2.dumps(content, canonical=True)
    return blake3(DIGEST_SCHEME.encode() + b"\x00").update(encoded).digest()
