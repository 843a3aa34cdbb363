"""Routes for transactions, and for the fences that make a transaction conditional on its reads."""

from starlette.responses import Response

from feltdb_async.api.internal import get_fence
from feltdb_async.api.results import make_commit_result
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.http.protocol import bodies
from feltdb_async.http.protocol.transactions import parse_request, serialize_fence
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.http.server.routes.declaration import Arguments, declare_route, parse_body
from feltdb_async.http.server.routes.headers import get_idempotency_key


async def commit_transaction(context: RequestContext, arguments: Arguments) -> Response:
    """Commit all of the operations, or none."""
    body, key = await context.read_body(), await get_idempotency_key(context)
    if key is not None and isinstance(body, dict):
        if body.get("transaction_id") not in (None, key):
            raise InvalidRequestError(
                f"Idempotency-Key is {truncate_repr(key)}, but transaction_id differs. Pass only one of them."
            )
        body["transaction_id"] = key
    request = await context.process_body(lambda: parse_request(body, context.service.store_id))
    result = make_commit_result(request.transaction_id, await context.store.commit(request))
    return context.respond(
        {
            "transaction_id": result.transaction_id,
            "duplicate": result.duplicate,
            "binding": result.binding,
            "state_before": result.state_before,
            "state_after": result.state_after,
            "versions": [{"collection": name, "id": id, "version": it} for (name, id), it in result.versions.items()],
        }
    )


async def create_fence(context: RequestContext, arguments: Arguments) -> Response:
    """Capture the current state of records and queries, for a transaction's `fences`. Call it before reading them."""
    body = await parse_body(context, bodies.FenceRequest)
    async with context.limit_read_time():
        basis = await context.service.create_database(context.store).read_basis(
            records=body.records, queries=body.queries
        )
    return context.respond(serialize_fence(get_fence(basis), basis.store_id))


ROUTES = [
    *[
        declare_route("POST", path, commit_transaction, {200: "Commit"}, "Transaction", ("Idempotency-Key",))
        for path in ("/v1/transactions", "/transactions")
    ],
    declare_route("POST", "/v1/fences", create_fence, {200: "Fence"}, "FenceRequest"),
]
