"""Serves a store that is mounted in another application, under plain uvicorn. Prints its port."""

import socket
import sys
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette

from feltdb_async import open_db
from feltdb_async.http import create_app


@asynccontextmanager
async def lifespan(app):
    async with open_db(sys.argv[1]) as db:
        app.mount("/db", create_app(db))
        yield
    print("closed", flush=True)


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(Starlette(lifespan=lifespan), log_level="error")).run([listener])
