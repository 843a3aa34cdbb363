"""The entity tags of records, and writes that depend on them.

A tag is `"STORE_ID.VERSION.HASH"`, followed by `.cbor` for that representation. The hash covers the value and its
expiry, because a store that is restored from a copy of its files keeps its id and assigns the same versions again.
"""

import re
from typing import Final

from blake3 import blake3

from feltdb_async.api.collection_codec import OMITTED, bind_transaction_id
from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.request import Operation, Outcome, Request
from feltdb_async.errors import ConditionalConflictError, ConditionFailure
from feltdb_async.http.protocol.transactions import get_collection_codec
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.http.server.responses import CBOR_FORMAT
from feltdb_async.http.server.routes.headers import ANY_ETAG, is_etag_listed

_HASH_BYTES: Final = 12
_VERSION: Final = re.compile(r'"[^".]+\.([1-9][0-9]{0,17})[."]')


def build_etag(context: RequestContext, row: Row) -> str:
    """Return the tag of the representation that the request accepts."""
    json_etag, cbor_etag = _build_etags(context, row)
    return cbor_etag if context.format is CBOR_FORMAT else json_etag


def _build_etags(context: RequestContext, row: Row) -> tuple[str, str]:
    version, expires_us, body = row
    content_hash = blake3(f"{expires_us}:".encode()).update(body).hexdigest(_HASH_BYTES)
    tag = f"{context.service.store_id}.{version}.{content_hash}"
    return f'"{tag}"', f'"{tag}.cbor"'


def require_etag(context: RequestContext, etags: list[str], collection: str, id: str, row: Row | None) -> Row:
    """Return `row` if `etags` lists a tag of either of its representations. Otherwise raise a conflict."""
    if row is not None and any(is_etag_listed(etag, etags) for etag in _build_etags(context, row)):
        return row
    raise ConditionalConflictError(
        f"The record {format_record_name(collection, id)} does not match If-Match. Read it again.",
        ConditionFailure("version" if row else "missing", collection, id, _parse_version(etags), row and row[0]),
    )


def _parse_version(etags: list[str]) -> int | None:
    return next((int(match[1]) for etag in etags if (match := _VERSION.match(etag))), None)


async def commit_if_match(
    context: RequestContext, op: Operation, etags: list[str], transaction_id: str | None
) -> Outcome:
    """Commit the operation if its record has one of `etags`, or unconditionally if there are none."""
    store, request = context.store, Request((op,), len(op.key) + len(op.body))
    store.scopes.require(op.collection, op.id, write=True)
    if etags == [ANY_ETAG]:
        request.conditions = [
            get_collection_codec(op.collection).build_condition(op.id, OMITTED, absent=False, fields=None)
        ]
    # The digest depends only on the request, so that a retry is a duplicate whatever the record's state.
    op.expected_version = _parse_version(etags)
    if transaction_id is not None:
        bind_transaction_id(request, transaction_id)
    if etags and not request.conditions:
        try:
            op.expected_version, _, _ = require_etag(context, etags, op.collection, op.id, await store.get(op.key))
        except ConditionalConflictError:
            if transaction_id is not None and (
                duplicate := await store.find_duplicate_outcome(transaction_id, request.digest)
            ):
                return duplicate
            raise
    return await store.commit(request)
