"""Declares a JSON route once, for both its parameter validation and its OpenAPI description."""

from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from typing import Any, Final
from urllib.parse import parse_qsl

from starlette.responses import Response

from feltdb_async.api.reader import CollectionReader
from feltdb_async.api.results import Record
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.http.protocol.bodies import parse_as
from feltdb_async.http.protocol.codec import reject_malformed
from feltdb_async.http.protocol.transactions import get_collection_codec
from feltdb_async.http.server.authorization import AuthorizedReader
from feltdb_async.http.server.request_context import RequestContext, Route
from feltdb_async.http.server.routes.schemas import PARAMETERS, make_json_content

type Arguments = dict[str, str]
"""The path parameters and query parameters of a request."""

COLLECTION_PATH: Final = "/v1/collections/{collection}"

# A path placeholder for a name that is given in the query, because clients and proxies rewrite names such as "..".
_QUERY_PLACEHOLDER: Final = "-"


def declare_route(
    method: str,
    path: str,
    handler: Callable[[RequestContext, Arguments], Awaitable[Response]],
    response_schemas: dict[int, str | None],
    body: str | None = None,
    parameter_names: Sequence[str] = (),
) -> Route:
    """Create a route. `response_schemas` (by status) and `body` name `SCHEMAS`; `parameter_names` name `PARAMETERS`."""
    query_names = {name for name in parameter_names if PARAMETERS[name]["in"] == "query"}

    @wraps(handler)
    async def serve(context: RequestContext) -> Response:
        scope = context.request.scope
        path_arguments = scope["path_params"]
        return await handler(context, _add_query_arguments(path_arguments, scope["query_string"], query_names))

    operation: dict[str, Any] = {
        "parameters": [{"name": name, **PARAMETERS[name]} for name in parameter_names],
        "responses": {
            str(status): {"description": schema, **make_json_content(schema)} if schema else {"description": "No body"}
            for status, schema in response_schemas.items()
        },
    }
    if body:
        operation["requestBody"] = {"required": True, **make_json_content(body)}
    return Route(method, path, serve, operation)


def _add_query_arguments(path_arguments: Arguments, query: bytes, query_names: set[str]) -> Arguments:
    """Add the query parameters to `path_arguments`. An unknown one is an error: it could be a misspelled `snapshot`."""
    if not query:
        return path_arguments
    arguments, allowed_names = (
        dict(path_arguments),
        query_names | {name for name in path_arguments if path_arguments[name] == _QUERY_PLACEHOLDER},
    )
    for name, text in parse_qsl(query.decode(errors="surrogateescape"), True, errors="surrogateescape"):
        if name not in allowed_names:
            parameter_names = ", ".join(sorted(query_names)) or "none"
            raise InvalidRequestError(
                f"The parameter {truncate_repr(name)} is unknown or repeated. This route takes: {parameter_names}."
            )
        allowed_names.remove(name)
        arguments[name] = text
    return arguments


async def parse_body[T](context: RequestContext, body_type: type[T]) -> T:
    """Read the request body, and validate it as `body_type`, a class of `protocol.bodies`."""
    content = await context.read_body()
    with reject_malformed("The request body"):
        return parse_as(body_type, content)


def parse_number(arguments: Arguments, name: str, number_type: Callable[[str], Any], default: Any) -> Any:
    try:
        return number_type(arguments[name]) if name in arguments else default
    except ValueError:
        raise InvalidRequestError(
            f"{name} must be of type {number_type.__name__}, not {truncate_repr(arguments[name])}."
        ) from None


def get_store_reader(context: RequestContext, arguments: Arguments) -> AuthorizedReader:
    if "snapshot" in arguments:
        return context.service.snapshots.get(context.store, arguments["snapshot"])
    return context.store


def get_collection_reader(context: RequestContext, arguments: Arguments) -> CollectionReader[Any]:
    return CollectionReader(get_store_reader(context, arguments), get_collection_codec(arguments["collection"]))


def serialize_record(record: Record[Any]) -> dict[str, Any]:
    return {"id": record.id, "version": record.version, "value": record.value, "expires_at": record.expires_at}


def make_empty_response(context: RequestContext, status: int = 204, **headers: str) -> Response:
    return Response(None, status, {"x-request-id": context.id, **headers})
