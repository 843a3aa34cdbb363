"""`/health` and `/metrics`."""

from contextlib import suppress
from typing import Final

import anyio
from starlette.responses import Response

from feltdb_async.errors import FeltDBError
from feltdb_async.http.server.request_context import RequestContext, Route

_HEALTH_TIMEOUT_SECONDS: Final = 5
_PROMETHEUS_TEXT: Final = "text/plain; version=0.0.4"


async def get_health(context: RequestContext) -> Response:
    """Report whether the store is readable. This is the only route that requires no key."""
    headers = {"cache-control": "no-store"}
    with suppress(FeltDBError), anyio.move_on_after(_HEALTH_TIMEOUT_SECONDS):
        await context.service.db.revision()
        return context.respond({"status": "ok"}, 200, headers)
    return context.respond({"status": "unavailable"}, 503, headers)


async def get_metrics(context: RequestContext) -> Response:
    """Return this process's metrics in the Prometheus text format. Requires the scope `metrics`."""
    context.store.scopes.require_flag("metrics")
    revision, _ = await context.store.get_position()
    return Response(context.service.metrics.render_text(revision), 200, {"x-request-id": context.id}, _PROMETHEUS_TEXT)


_HEALTH_RESPONSES: Final = {
    "200": {"description": "The store is readable."},
    "503": {"description": "The store is unavailable."},
}
_METRICS_RESPONSES: Final = {"200": {"description": "The text format.", "content": {"text/plain": {}}}}

HEALTH = Route("GET", "/health", get_health, {"security": [], "responses": _HEALTH_RESPONSES})
ROUTES = [HEALTH, Route("GET", "/metrics", get_metrics, {"responses": _METRICS_RESPONSES})]
