"""The two routes that the remote client uses."""

from contextlib import nullcontext
from functools import partial

from starlette.responses import Response

from feltdb_async.http.server import commit_batches
from feltdb_async.http.server.calls import CallBatch
from feltdb_async.http.server.request_context import RequestContext, Route
from feltdb_async.http.server.responses import DeferredParts


async def commit_batch(context: RequestContext) -> Response:
    """Commit a list of independent transactions. For the Python client."""
    read_batch = partial(commit_batches.read_batch, await context.read_body(), context.service.store_id)
    deferred = DeferredParts()
    results = await commit_batches.commit_batch(context, await context.process_body(read_batch), deferred)
    return await context.respond_streaming(results, deferred)


async def execute_calls(context: RequestContext) -> Response:
    """Execute a list of calls in order. For the Python client."""
    batch = CallBatch(context, await context.read_body())
    async with context.limit_read_time() if batch.has_slow_reads else nullcontext():
        return await context.respond_streaming(await batch.run(), batch.deferred)


ROUTES = [Route("POST", "/v1/batch", commit_batch), Route("POST", "/v1/calls", execute_calls)]
