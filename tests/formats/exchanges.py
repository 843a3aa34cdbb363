"""Record and replay HTTP exchanges: python -m tests.formats.exchanges NAME

Run it once for each release, with that release's build. The recording holds the requests of its remote client, of its
sync client and of a plain HTTP client, with its server's responses. Every later server must respond alike.

Strings that the server generates, such as ids, cursors and entity tags, differ between runs. Recording finds them by
replaying once. A replay maps each to its new value, and substitutes that in the later requests.
"""

import base64
import json
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import cbor2
import httpx
import uvicorn

from feltdb_async import open_db
from feltdb_async.http import Keys, create_app
from tests.formats.exchange_sample import run_clients
from tests.formats.feature_sample import open_sync_server
from tests.formats.sample import WRITTEN_AT

DIRECTORY = Path(__file__).parent / "recordings"
TRANSPORT_HEADERS = {"host", "authorization", "connection", "content-length", "transfer-encoding", "user-agent"}
COMPARED_HEADERS = ("content-type", "etag", "felt-user", "content-range")
# Clients do not depend on these values.
INFORMATIONAL_FIELDS = {"message", "request_id", "format_version"}


@asynccontextmanager
async def create_empty_app():
    async with open_db("memory://", clock=WRITTEN_AT.timestamp) as db:
        yield create_app(db, sync=await open_sync_server(db)), await Keys(db).create("ada", ["admin"])


class RecordingMiddleware:
    def __init__(self, app):
        self.app = app
        self.exchanges = []

    async def __call__(self, scope, receive, send):
        bodies, response_start = {"http.request": b"", "http.response.body": b""}, {}

        def record_message(message):
            if message["type"] in bodies:
                bodies[message["type"]] += message.get("body", b"")
            elif message["type"] == "http.response.start":
                response_start.update(message)
            return message

        async def receive_and_record():
            return record_message(await receive())

        await self.app(scope, receive_and_record, lambda message: send(record_message(message)))
        request_headers, response_headers = httpx.Headers(scope["headers"]), httpx.Headers(response_start["headers"])
        self.exchanges.append(
            {
                "method": scope["method"],
                "target": b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode(),
                "headers": {name: value for name, value in request_headers.items() if name not in TRANSPORT_HEADERS},
                "body": base64.b64encode(bodies["http.request"]).decode(),
                "status": response_start["status"],
                "response_headers": select_compared_headers(response_headers),
                "response_body": base64.b64encode(bodies["http.response.body"]).decode(),
            }
        )


def select_compared_headers(headers):
    return {name: headers[name] for name in COMPARED_HEADERS if name in headers}


def decode_body(body, headers):
    decode = {"application/cbor": cbor2.loads, "application/json": json.loads}.get(headers.get("content-type"))
    return decode(body) if decode and body else body


def iter_differences(expected, actual, allows_new_fields):
    """Yield `(expected, actual)` for each part of a response that differs."""
    if type(expected) is not type(actual):
        yield expected, actual
    elif isinstance(expected, dict) and expected.keys() <= actual.keys():
        if not allows_new_fields and len(expected) != len(actual):
            yield list(expected), list(actual)
        for key in expected.keys() - INFORMATIONAL_FIELDS:
            yield from iter_differences(expected[key], actual[key], allows_new_fields)
    elif isinstance(expected, list) and len(expected) == len(actual):
        for pair in zip(expected, actual, strict=True):
            yield from iter_differences(*pair, allows_new_fields)
    elif repr(expected) != repr(actual):
        yield expected, actual


async def send_recorded_request(client, exchange, replacements):
    target, headers, body = exchange["target"], exchange["headers"], base64.b64decode(exchange["body"])
    encode = cbor2.dumps if headers.get("content-type") == "application/cbor" else str.encode
    for recorded, generated in replacements.items():
        target = target.replace(recorded, generated)
        body = body.replace(encode(recorded), encode(generated))
    headers = {name: replacements.get(value, value) for name, value in headers.items()}
    return await client.request(exchange["method"], target, headers=headers, content=body)


async def replay_exchanges(exchanges, is_generated):
    """Replay on an empty store. Return the map of generated strings, and the differences that are not among them."""
    replacements, mismatches = {}, []
    async with (
        create_empty_app() as (app, token),
        httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://test", headers={"authorization": f"Bearer {token}"}
        ) as client,
    ):
        for index, exchange in enumerate(exchanges):
            response = await send_recorded_request(client, exchange, replacements)
            headers = exchange["response_headers"]
            expected = [exchange["status"], headers, decode_body(base64.b64decode(exchange["response_body"]), headers)]
            headers = select_compared_headers(response.headers)
            actual = [response.status_code, headers, decode_body(response.content, headers)]
            # The remote client passes the fields of its first response to constructors, which reject new ones.
            for recorded, received in iter_differences(expected, actual, allows_new_fields=index > 0):
                if isinstance(recorded, str) and isinstance(received, str) and is_generated(recorded):
                    replacements[recorded] = received
                else:
                    mismatches.append((index, exchange["method"], exchange["target"], recorded, received))
    return replacements, mismatches


async def write_recording(path):
    async with create_empty_app() as (app, token), anyio.create_task_group() as tasks:
        recorder = RecordingMiddleware(app)
        server = uvicorn.Server(uvicorn.Config(recorder, lifespan="off", log_level="warning"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            tasks.start_soon(server.serve, [listener.dup()])
            await run_clients(f"http://127.0.0.1:{listener.getsockname()[1]}", token)
        server.should_exit = True
    replacements, mismatches = await replay_exchanges(recorder.exchanges, lambda text: True)
    assert not mismatches, mismatches
    with path.open("x", encoding="utf-8") as file:
        json.dump({"generated": sorted(replacements), "exchanges": recorder.exchanges}, file, indent=1)


if __name__ == "__main__":
    anyio.run(write_recording, DIRECTORY / f"{sys.argv[1]}.json")
