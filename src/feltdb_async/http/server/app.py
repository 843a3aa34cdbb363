"""The ASGI application."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from feltdb_async.api.database import Database
from feltdb_async.http.server.metrics import Endpoint
from feltdb_async.http.server.request_context import RequestContext, Route, create_endpoint
from feltdb_async.http.server.routes import (
    content,
    events,
    monitoring,
    native,
    openapi,
    queries,
    records,
    store,
    transactions,
)
from feltdb_async.http.server.routes.sync import ROUTES as SYNC_ROUTES
from feltdb_async.http.server.routing import RawRoute, reject_unknown_route
from feltdb_async.http.server.service import Service
from feltdb_async.sync import SyncServer

ROUTES = [
    *native.ROUTES,
    *records.ROUTES,
    *transactions.ROUTES,
    *queries.ROUTES,
    *store.ROUTES,
    *events.ROUTES,
    *content.ROUTES,
    *SYNC_ROUTES,
    *monitoring.ROUTES,
]
ROUTES.append(openapi.create_openapi_route(ROUTES))


def create_app(db: Database, *, sync: SyncServer | None = None) -> Starlette:
    """Create an ASGI application that serves a store.

    Args:
        db: An open local database. The caller closes it, so the application needs no lifespan.
        sync: The sync server for keys with the scope `sync`. Each key's principal is the sync user.

    Returns:
        A Starlette application, to run or to mount.

    Raises:
        InvalidRequestError: `db` is not a local database, or `sync` is not a `SyncServer`.
    """
    service = Service(db, sync)
    unknown_route_endpoint = create_endpoint(service, reject_unknown_route)

    async def handle_routing_error(request: Request, _: Exception) -> Response:
        return await unknown_route_endpoint(request)

    routes = [RawRoute(route.path, _build_endpoint(service, route), methods=[route.method]) for route in ROUTES]
    app = Starlette(routes=routes, exception_handlers={404: handle_routing_error, 405: handle_routing_error})
    app.router.redirect_slashes = False
    app.state.service = service
    return app


def _build_endpoint(service: Service, route: Route) -> Endpoint:
    async def serve_unauthenticated(request: Request) -> Response:
        return await route.handler(RequestContext(service, request))

    if route is monitoring.HEALTH:
        return serve_unauthenticated
    return service.metrics.instrument(route.method, route.path, create_endpoint(service, route.handler))
