"""Routes for the whole store: its collections, snapshots, contract and capabilities."""

from starlette.responses import Response

from feltdb_async.api.retry import SNAPSHOT_MAX_AGE_SECONDS
from feltdb_async.core.encoding.times import to_datetime, to_duration_us
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.errors import NotFoundError
from feltdb_async.http.protocol.codec import reject_malformed
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.http.server.routes.declaration import (
    Arguments,
    declare_route,
    get_store_reader,
    make_empty_response,
    parse_number,
)


async def list_collections(context: RequestContext, arguments: Arguments) -> Response:
    """List the collections that hold a record and that this key may read."""
    return context.respond({"collections": await get_store_reader(context, arguments).list_collections()})


async def open_snapshot(context: RequestContext, arguments: Arguments) -> Response:
    """Open a snapshot, which this key's reads select with `?snapshot=`."""
    max_age_us = to_duration_us(parse_number(arguments, "max_age", float, SNAPSHOT_MAX_AGE_SECONDS), "max_age")
    id, snapshot = await context.service.snapshots.open_snapshot(context.store, max_age_us)
    return context.respond({"id": id, "revision": snapshot.revision, "now": to_datetime(snapshot.now_us)}, 201)


async def release_snapshot(context: RequestContext, arguments: Arguments) -> Response:
    """Release a snapshot. This is idempotent."""
    context.service.snapshots.release(context.store, arguments["id"])
    return make_empty_response(context)


async def get_contract(context: RequestContext, arguments: Arguments) -> Response:
    """Return the current contract, limited to the collections that this key may read."""
    if (contract := await get_store_reader(context, arguments).get_contract()) is None:
        raise NotFoundError("The store has no contract.")
    return context.respond(contract.as_dict())


async def apply_contract(context: RequestContext, arguments: Arguments) -> Response:
    """Apply a contract, unless the store has that version or a later one. Return the current contract."""
    body = await context.read_body()
    with reject_malformed("The contract"):
        contract = Contract.from_dict(body)
    await context.store.apply_contract(contract)
    return await get_contract(context, arguments)


async def get_capabilities(context: RequestContext, arguments: Arguments) -> Response:
    """Return the store's capabilities, limits, id and revision."""
    service, (revision, _) = context.service, await context.store.get_position()
    capabilities = service.db.capabilities().as_dict() | {"authorization": True}
    return context.respond({**capabilities, "store_id": service.store_id, "revision": revision})


ROUTES = [
    declare_route("GET", "/v1/collections", list_collections, {200: "Collections"}, parameter_names=("snapshot",)),
    declare_route("POST", "/v1/snapshots", open_snapshot, {201: "Snapshot"}, parameter_names=("max_age",)),
    declare_route("DELETE", "/v1/snapshots/{id}", release_snapshot, {204: None}),
    declare_route("GET", "/v1/contract", get_contract, {200: "Contract"}, parameter_names=("snapshot",)),
    declare_route("PUT", "/v1/contract", apply_contract, {200: "Contract"}, "Contract"),
    declare_route("GET", "/v1/capabilities", get_capabilities, {200: "Capabilities"}),
]
