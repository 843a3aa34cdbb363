"""Queries, counts and indexes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final

from starlette.responses import Response

from feltdb_async.api.pagination import build_page_query
from feltdb_async.core.encoding.field_paths import Descending
from feltdb_async.core.query.query import Index, Match, Query, QueryResult, write_cursor
from feltdb_async.errors import InvalidRequestError
from feltdb_async.http.protocol import bodies
from feltdb_async.http.protocol.transactions import get_collection_codec
from feltdb_async.http.server.authorization import AuthorizedReader
from feltdb_async.http.server.large_reads import StreamedQuery, find_matches
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.http.server.responses import DeferredParts
from feltdb_async.http.server.routes.declaration import (
    COLLECTION_PATH,
    Arguments,
    declare_route,
    get_collection_reader,
    get_store_reader,
    parse_body,
    parse_number,
    serialize_record,
)
from feltdb_async.limits import MAX_PAGE_RECORDS

_DEFAULT_PAGE_RECORDS: Final = 100


async def list_records(context: RequestContext, arguments: Arguments) -> Response:
    """List a page of records, by id."""
    limit = parse_number(arguments, "limit", int, _DEFAULT_PAGE_RECORDS)
    return await _respond_with_page(context, arguments, limit=limit, cursor=arguments.get("cursor"))


async def query_records(context: RequestContext, arguments: Arguments) -> Response:
    """Find a page of the records that match."""
    body = await parse_body(context, bodies.Query)
    order = body.order_by
    order_by = None if order is None else _parse_sort_fields(order if isinstance(order, list) else [order])
    return await _respond_with_page(context, arguments, body.where, order_by, body.limit, body.cursor)


async def count_records(context: RequestContext, arguments: Arguments) -> Response:
    """Count the records that match."""
    body = await parse_body(context, bodies.CountRequest)
    async with context.limit_read_time():
        return context.respond({"count": await get_collection_reader(context, arguments).count(body.where)})


async def list_indexes(context: RequestContext, arguments: Arguments) -> Response:
    """List the indexes that are fully built."""
    return context.respond(
        {"indexes": [*map(_serialize_index, await get_collection_reader(context, arguments).indexes())]}
    )


async def create_index(context: RequestContext, arguments: Arguments) -> Response:
    """Create an index unless it exists, and respond once it is built."""
    body = await parse_body(context, bodies.Index)
    records = context.service.create_database(context.store).collection(arguments["collection"])
    index = await records.create_index(*_parse_sort_fields(body.fields), unique=body.unique)
    return context.respond(_serialize_index(index))


async def drop_index(context: RequestContext, arguments: Arguments) -> Response:
    """Drop the index over exactly these fields. Requires the scope `admin`."""
    body = await parse_body(context, bodies.Index)
    records = context.service.create_database(context.store).collection(arguments["collection"])
    return context.respond({"dropped": await records.drop_index(*_parse_sort_fields(body.fields))})


def _parse_sort_fields(fields: Sequence[bodies.SortField]) -> list[Any]:
    return [Descending(field.descending) if isinstance(field, bodies.DescendingField) else field for field in fields]


def _serialize_index(index: Index) -> dict[str, Any]:
    fields = [{"descending": field.field} if isinstance(field, Descending) else field for field in index.fields]
    return {"fields": fields, "unique": index.unique}


class _PageLimiter:
    """Removes the extra match that a page's query asks for, and derives the next cursor from its presence."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._remaining = query.limit - 1
        self._last_position = (b"", b"")
        self.next_cursor: str | None = None

    def take_matches(self, matches: Sequence[Match]) -> Sequence[Match]:
        if taken := matches[: self._remaining]:
            self._remaining -= len(taken)
            self._last_position = taken[-1][:2]
        if len(taken) < len(matches):
            self.next_cursor = write_cursor(self._query, self._last_position)
        return taken


async def _has_extra_match(reader: AuthorizedReader, query: Query, result: QueryResult | StreamedQuery) -> bool:
    """A streamed query is counted, since the status is sent before its last match is known."""
    if isinstance(result, QueryResult):
        return len(result.matches) == query.limit
    return (await reader.count(replace(query, limit=0))).count >= query.limit


async def _respond_with_page(
    context: RequestContext,
    arguments: Arguments,
    where: Any = None,
    order_by: Any = None,
    limit: int | None = None,
    cursor: str | None = None,
) -> Response:
    codec, deferred = get_collection_codec(arguments["collection"]), DeferredParts()
    query = build_page_query(codec.build_query(where, order_by), limit, cursor)
    limiter = _PageLimiter(query)

    def serialize_match(match: Match) -> dict[str, Any]:
        return serialize_record(codec.decode_record(match[1].decode(), match[2]))

    def serialize_plan() -> dict[str, Any]:
        summary = result if isinstance(result, QueryResult) else result.summary
        return {"index": summary.index and _serialize_index(summary.index), "examined": summary.examined}

    async with context.limit_read_time():
        result = await find_matches(get_store_reader(context, arguments), query)
        if limit is None and await _has_extra_match(get_store_reader(context, arguments), query, result):
            raise InvalidRequestError(
                f"The query matches over {MAX_PAGE_RECORDS:,} records. Pass limit, and follow next_cursor."
            )
        matches = (
            limiter.take_matches(result.matches)
            if isinstance(result, QueryResult)
            else result.matches.map_parts(limiter.take_matches)
        )
        page = {
            "records": deferred.add_list(matches, serialize_match),
            "next_cursor": deferred.add_value(lambda: limiter.next_cursor),
            "plan": deferred.add_value(serialize_plan),
        }
        return await context.respond_streaming(page, deferred)


ROUTES = [
    declare_route(
        "GET",
        COLLECTION_PATH + "/records",
        list_records,
        {200: "Page"},
        parameter_names=("limit", "cursor", "snapshot"),
    ),
    declare_route("POST", COLLECTION_PATH + "/query", query_records, {200: "Page"}, "Query", ("snapshot",)),
    declare_route("POST", COLLECTION_PATH + "/count", count_records, {200: "Count"}, "CountRequest", ("snapshot",)),
    declare_route("GET", COLLECTION_PATH + "/indexes", list_indexes, {200: "Indexes"}, parameter_names=("snapshot",)),
    declare_route("POST", COLLECTION_PATH + "/indexes", create_index, {200: "Index"}, "Index"),
    declare_route("POST", COLLECTION_PATH + "/indexes/drop", drop_index, {200: "Dropped"}, "Index"),
]
