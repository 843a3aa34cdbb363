"""Parsing the request headers that several routes share."""

import re
from typing import Final

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import IdempotencyConflictError, InvalidRequestError
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.limits import MAX_ID_BYTES

ANY_ETAG: Final = "*"

_ETAG: Final = re.compile(r'(?:W/)?("[^"]*")')
_QUOTED_STRING: Final = re.compile(r'"((?:[^"\\]|\\["\\])*)"')


def parse_etags(context: RequestContext, header_name: str) -> list[str]:
    """Return the header's entity tags, with their quotes.

    `W/` is removed, also for `If-Match`: a proxy that compresses a response adds it to the server's strong tag.
    """
    value = ",".join(context.request.headers.getlist(header_name))
    return [ANY_ETAG] if value == ANY_ETAG else _ETAG.findall(value)


def parse_if_match(context: RequestContext) -> list[str]:
    """Return the required entity tags. A malformed header is an error, since ignoring it would drop a condition."""
    etags, value = parse_etags(context, "if-match"), context.request.headers.get("if-match")
    if value is not None and not etags:
        raise InvalidRequestError(f"If-Match must be * or ETags with their quotes, not {truncate_repr(value)}.")
    return etags


def is_etag_listed(etag: str, etags: list[str]) -> bool:
    return etag in etags or ANY_ETAG in etags


async def get_idempotency_key(context: RequestContext) -> str | None:
    """Return the transaction id in `Idempotency-Key`, which is a quoted string (RFC 9651) or bare text."""
    if (header := context.request.headers.get("idempotency-key")) is None:
        return None
    key = header.encode("latin-1").decode(errors="surrogateescape")
    if (quoted := _QUOTED_STRING.fullmatch(key)) is None or await _is_stored_with_quotes(context, key):
        return key
    return re.sub(r"\\(.)", r"\1", quoted[1])


async def _is_stored_with_quotes(context: RequestContext, key: str) -> bool:
    """Engine format 2 stored the quotes as part of the id. A retry of such a request must remain a duplicate."""
    if not key.isascii() or len(key) > MAX_ID_BYTES:
        return False
    try:
        return await context.store.find_duplicate_outcome(key, digest=b"") is not None
    except IdempotencyConflictError:
        return True
