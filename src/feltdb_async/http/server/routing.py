"""Route matching for paths whose parameters may contain any character.

An ASGI server passes the path already decoded, so `a%2Fb` looks like two segments. Routes are therefore matched against
the raw path, and each parameter is then decoded once.
"""

from urllib.parse import unquote, unquote_to_bytes

from starlette import routing
from starlette.responses import Response
from starlette.types import Scope

from feltdb_async.errors import InvalidRequestError, NotFoundError
from feltdb_async.http.server.request_context import RequestContext


class RawRoute(routing.Route):
    def matches(self, scope: Scope) -> tuple[routing.Match, Scope]:
        if b"%" not in (scope.get("raw_path") or b"") or not self.param_convertors:
            return super().matches(scope)
        if "feltdb.path" not in scope:
            scope["feltdb.path"] = _get_raw_route_path(scope)
        match, child_scope = super().matches({**scope, "path": scope["feltdb.path"], "root_path": ""})
        if match is not routing.Match.NONE:
            for name in self.param_convertors:
                child_scope["path_params"][name] = decode_path_segment(child_scope["path_params"][name])
        return match, child_scope


def decode_path_segment(escaped: str) -> str:
    """Percent-decode a segment. Invalid UTF-8 becomes unpaired surrogates, which name validation rejects."""
    return unquote_to_bytes(escaped.encode("latin-1")).decode(errors="surrogateescape")


def _get_raw_route_path(scope: Scope) -> str:
    """Return the raw path below the mount point. It is measured from the end, since a proxy may remove the prefix."""
    remaining_length = len(scope["path"].removeprefix(scope.get("root_path", "")))
    segments, route_segments = scope["raw_path"].partition(b"?")[0].decode("latin-1").split("/"), []
    while segments and remaining_length > 0:
        route_segments.append(segments.pop())
        remaining_length -= 1 + len(unquote(route_segments[-1]))
    return "/" + "/".join(reversed(route_segments))


async def reject_unknown_route(context: RequestContext) -> Response:
    request = context.request
    path_matches = [route for route in request.app.routes if route.matches(request.scope)[0] is routing.Match.PARTIAL]
    if not path_matches:
        raise NotFoundError("No route matches this path. GET /v1/openapi.json lists the routes.")
    allowed = ", ".join(sorted({method for route in path_matches for method in route.methods}))
    response = context.respond_with_error(
        InvalidRequestError(f"The method {request.method} is not allowed. This route accepts {allowed}."), 405
    )
    response.headers["allow"] = allowed
    return response
