"""The OpenAPI document, which is generated from the route declarations."""

import re
from collections.abc import Sequence
from inspect import getdoc
from typing import Any, Final

from starlette.responses import JSONResponse, Response

from feltdb_async.http.server.request_context import RequestContext, Route
from feltdb_async.http.server.routes.schemas import SCHEMAS, make_json_content

_PATH_PARAMETER: Final = re.compile(r"\{(\w+)(?::\w+)?\}")


def create_openapi_route(routes: Sequence[Route]) -> Route:
    async def get_openapi(context: RequestContext) -> Response:
        """Return this OpenAPI document."""
        document = _build_document(routes)
        # Standard JSON, because the tagged encoding would escape the `$felt.` names in the schemas.
        return JSONResponse(document, headers={"x-request-id": context.id})

    return Route("GET", "/v1/openapi.json", get_openapi)


def _build_document(routes: Sequence[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(_PATH_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = _build_operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "feltdb_async", "version": "1"},
        # Relative to this document, so that it is right behind any mount point or proxy prefix.
        "servers": [{"url": ".."}],
        "security": [{"key": []}],
        "paths": paths,
        "components": {"schemas": SCHEMAS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _build_operation(route: Route) -> dict[str, Any]:
    path_parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _PATH_PARAMETER.findall(route.path)
    ]
    parameters = {
        (parameter["name"], parameter["in"]): parameter
        for parameter in [*path_parameters, *route.openapi_operation.get("parameters", ())]
    }
    responses = route.openapi_operation.get("responses", {"200": {"description": "The response"}})
    return {
        "description": getdoc(route.handler) or "",
        **route.openapi_operation,
        "parameters": [*parameters.values()],
        "responses": {**responses, "default": {"description": "Error", **make_json_content("Error")}},
    }
