"""Serves stores on loopback, each under a path of its own. Prints its port, then executes one command per line."""

import json
import socket
import sys
import time
from pathlib import Path
from unittest.mock import Mock, patch

import anyio
import uvicorn

from feltdb_async import open_db
from feltdb_async.api.internal import get_store
from feltdb_async.http import create_app
from feltdb_async.http.server.keys import ServerKeys


class Stores:
    def __init__(self, keys):
        self.keys = keys
        self.served = {}
        self.times = {}

    async def __call__(self, scope, receive, send):
        name = scope["path"].split("/")[1]
        await self.served[name][1]({**scope, "root_path": f"/{name}"}, receive, send)

    async def serve(self, name, target):
        db = await open_db(target, clock=lambda: self.times.get(name) or time.time())
        # The keys are in a separate store, so that a new store is at revision 0, as the conformance tests expect.
        with patch("feltdb_async.http.server.service.ServerKeys", return_value=self.keys):
            self.served[name] = db, create_app(db)

    async def close(self, name):
        await self.served.pop(name)[0].close()

    async def set_time(self, name, seconds):
        self.times[name] = seconds

    async def break_reads(self, name):
        engine = get_store(self.served[name][0])
        engine.get = engine.find = Mock(side_effect=RuntimeError("injected fault"))

    async def slow_reads(self, name, seconds):
        def add_delay(read):
            async def read_after_delay(*arguments):
                await anyio.sleep(seconds)
                return await read(*arguments)

            return read_after_delay

        engine = get_store(self.served[name][0])
        engine.find, engine.get_many = add_delay(engine.find), add_delay(engine.get_many)

    async def create_key(self):
        return await self.keys.create("tester", ["admin"])


async def main(key_directory, port):
    listener = socket.create_server(("127.0.0.1", int(port)))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    async with open_db(Path(key_directory)) as key_store, anyio.create_task_group() as tasks:
        stores = Stores(ServerKeys(key_store))
        server = uvicorn.Server(uvicorn.Config(stores, lifespan="off", log_level="error", interface="asgi3"))
        print(listener.getsockname()[1], flush=True)
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            command, *arguments = json.loads(line)
            if command == "start":
                tasks.start_soon(server.serve, [listener])
            print(json.dumps(None if command == "start" else await getattr(stores, command)(*arguments)), flush=True)
        server.should_exit = True


anyio.run(main, *sys.argv[1:])
