"""A sync client and server in one process, connected by a transport that can inject faults."""

import time
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import cbor2

from feltdb_async import Memory, open_db
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table

TODOS = Table("todos")


def make_row(**columns):
    return {"owner": "ada", **columns}


class RecordingRemote:
    """Records the requests. While set, `on_push` and `on_pull` are called instead of the server."""

    def __init__(self, inner):
        self.inner, self.user, self.wait = inner, inner.user, inner.wait
        self.pushes, self.pulls, self.uploads = [], [], []
        self.on_push = self.on_pull = None

    async def push(self, request):
        self.pushes.append(cbor2.dumps(request))
        return await (self.on_push or self.inner.push)(request)

    async def pull(self, request):
        self.pulls.append(request)
        return await (self.on_pull or self.inner.pull)(request)

    async def upload(self, *arguments):
        self.uploads.append(arguments[3])
        await self.inner.upload(*arguments)

    def download(self, *address):
        return self.inner.download(*address)

    async def lose_reply(self, request):
        await self.inner.push(request)
        raise ConnectionError("lost")

    def list_sent(self):
        return cbor2.loads(self.pushes[-1])


def make_failing_hook(error):
    async def fail(request):
        raise error

    return fail


class SyncPair:
    def __init__(self, stack, store, server, tables, clock, options):
        self.stack, self.store, self.server, self.clock = stack, store, server, clock
        self.options = {"tables": tables, **options}
        self.remote = RecordingRemote(server.connect("ada"))
        self.server_todos = server.db.collection("todos")
        self.db = None

    async def restart(self, **options):
        if self.db is not None:
            await self.db.close()
        opener = self.store.open() if self.store else open_db(self.memory, clock=self.clock)
        self.db = await self.stack.enter_async_context(opener)
        self.options |= options
        self.client = await SyncClient.open(self.db, self.remote, **self.options)
        self.todos = self.client.collection("todos")

    async def replace_server(self, db=None, **options):
        """Connect the client to a new server on `db`, which defaults to the current server's store."""
        options = {"tables": self.options["tables"], "policy": self.server.settings.policy, **options}
        self.server = await SyncServer.open(db or self.server.db, **options)
        self.remote.inner, self.server_todos = self.server.connect("ada"), self.server.db.collection("todos")

    async def open_other_client(self):
        db = await self.stack.enter_async_context(open_db(Memory()))
        return await SyncClient.open(db, self.server.connect("ada"), **self.options)


@asynccontextmanager
async def open_sync_pair(*tables, store=None, policy=None, clock=time.time, **options):
    tables = tables or [TODOS]
    with anyio.fail_after(30):
        async with AsyncExitStack() as stack:
            db = await stack.enter_async_context(open_db(Memory(), clock=clock))
            server = await SyncServer.open(db, tables=tables, policy=policy or OwnerPolicy("owner"))
            pair = SyncPair(stack, store, server, tables, clock, options)
            pair.memory = Memory()
            await pair.restart()
            yield pair


async def read_rows(collection):
    return {record.id: record.value async for record in collection.iterate()}


@asynccontextmanager
async def record_events(client):
    """Yield a list that receives the block's events on exit, except LOCAL_CHANGED and QUEUE_DEPTH."""
    seen = []
    async with client.events() as events:
        yield seen
        await events.close()
        seen += [it async for it in events if it.type not in ("LOCAL_CHANGED", "QUEUE_DEPTH")]
