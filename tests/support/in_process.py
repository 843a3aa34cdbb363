"""A served store with no socket, and one valid request of each kind."""

from contextlib import asynccontextmanager
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import cbor2
import httpx

from feltdb_async import open_db
from feltdb_async.core.schema.keys import FORMAT_VERSION, make_records_prefix
from feltdb_async.http.protocol.codec import CBOR
from feltdb_async.http.server.app import create_app
from feltdb_async.http.server.keys import Keys
from feltdb_async.http.server.service import Service

VALUE = {"n": 1, "tags": ["a"], "at": datetime(2020, 1, 2, tzinfo=UTC), "day": date(2020, 1, 2)}
VALUE |= {"price": Decimal("1.50"), "uuid": UUID(int=1), "raw": b"\x00", "deep": {"x": 0.5}}


class InProcessServer:
    def __init__(self, db, http):
        self.db, self.http, self.keys = db, http, Keys(db)

    async def create_key(self, *scopes, principal="ada"):
        return await self.keys.create(principal, scopes)

    async def revoke(self, token):
        assert await self.keys.revoke(token.split("_")[1])

    async def open_database(self, *scopes):
        service = Service(self.db)
        return service.create_database(await service.authenticate(f"Bearer {await self.create_key(*scopes)}"))

    async def send(self, token, path, content, kind=CBOR, method="POST"):
        headers = {"content-type": kind, "accept": kind} | ({"authorization": f"Bearer {token}"} if token else {})
        return await self.http.request(method, path, content=content, headers=headers)

    async def request(self, token, path, items):
        response = await self.send(token, path, cbor2.dumps(items))
        assert response.status_code == 200, response.content
        return cbor2.loads(response.content)

    async def call(self, token, *call, snapshot=None):
        return (await self.request(token, "/v1/calls", [[snapshot, *call]]))[0]

    async def commit(self, token, **transaction):
        return (await self.request(token, "/v1/batch", [transaction]))[0]


@asynccontextmanager
async def serve_in_process(target):
    async with open_db(target) as db:
        transport = httpx.ASGITransport(create_app(db))
        async with httpx.AsyncClient(transport=transport, base_url="http://in-process") as http:
            yield InProcessServer(db, http)


def get_error_code(result):
    return result["code"] if isinstance(result, dict) else None


def make_put(collection, id="1", value=VALUE):
    return {"op": "put", "collection": collection, "id": id, "value": value}


def make_record_key(collection, id="1"):
    return make_records_prefix(collection) + id.encode()


def list_collection_calls(collection):
    """The arguments of every call that is about a collection."""
    key, terms = make_record_key(collection), [[["n"], False]]
    query = [collection, [["n", ">=", 0]], terms, False, 10, [b"\x10", b"1"], False, [[b"2", [1, 0, {"n": 2}]]]]
    return {
        "get": [key],
        "get_many": [[key]],
        "find": query,
        "count": query,
        "history": [key],
        "indexes": [collection],
        "changes": [0, [collection], 0.0],
        "create_index": [collection, terms, False],
        "drop_index": [collection, terms],
        "purge": [key],
    }


ADMIN_CALLS = {
    "entries": [b"\x00", b"\xff", False, 10, FORMAT_VERSION],
    "apply_contract": [{"version": 9, "collections": {}}],
    "verify": [],
    "compact": [],
    "reset_time": [],
    "size": [],
    "create_key": ["eve", ["admin"]],
    "list_keys": [],
    "revoke_key": ["0" * 16],
}
CALLS_FOR_ANY_KEY = {
    "hello": [],
    "position": [],
    "collections": [],
    "contract": [],
    "repeat": ["t", b"d" * 32],
    "snapshot": [1_000_000],
    "release": [],
    "claim": ["t", [["secret", "1"]], 1000],
    "withdraw": ["t"],
}
