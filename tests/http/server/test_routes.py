"""The JSON routes. Every response and every accepted body is also validated against the OpenAPI document."""

import re
import socket
from contextlib import asynccontextmanager
from urllib.parse import quote

import anyio
import httpx
import pytest
import uvicorn
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from starlette.applications import Starlette
from starlette.routing import Mount

from feltdb_async import CollectionContract, Contract, FieldContract, open_db
from feltdb_async.api.collection_codec import CollectionCodec, bind_transaction_id
from feltdb_async.api.internal import get_store
from feltdb_async.core.transaction.request import Request
from feltdb_async.http import Keys, create_app

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

USERS = "/v1/collections/users"
ADA = f"{USERS}/records/ada"


@pytest.fixture
async def db(tmp_path):
    async with open_db(tmp_path / "store") as db:
        yield db


@pytest.fixture
async def token(db):
    return await Keys(db).create("ops", ["admin"])


def make_auth_headers(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture
async def send_request(db, token):
    transport = httpx.ASGITransport(create_app(db))
    async with httpx.AsyncClient(
        transport=transport, base_url="http://test", headers=make_auth_headers(token)
    ) as client:
        document = (await client.get("/v1/openapi.json")).json()

        def validate_content(description, content):
            schema = description["content"]["application/json"]["schema"]
            Draft202012Validator({**schema, "components": document["components"]}).validate(content)

        async def send_request(method, url, body=None, status=200, **headers):
            headers = {name.replace("_", "-"): text for name, text in headers.items()}
            response = await client.request(method, url, json=body, headers=headers)
            assert response.status_code == status, response.text
            for path, operations in document["paths"].items():
                operation = operations.get(method.lower(), {})
                if re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), url.partition("?")[0]) and operation:
                    if response.content and path != "/v1/openapi.json":
                        validate_content(
                            operation["responses"]["default" if status >= 400 else str(status)], response.json()
                        )
                    if body is not None and status < 400:
                        validate_content(operation["requestBody"], body)
            return response

        yield send_request


@asynccontextmanager
async def serve_app(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.should_exit = True


async def test_the_openapi_document_is_valid(send_request):
    document = (await send_request("GET", "/v1/openapi.json")).json()
    validate(document)
    assert {"/transactions", "/v1/openapi.json"} <= document["paths"].keys()


async def test_conditional_write_requires_the_current_etag(send_request, db):
    first = (await send_request("PUT", ADA, {"n": 1}, 201, if_none_match="*")).headers["etag"]
    await send_request("PUT", ADA, {"n": 9}, 412, if_none_match="*")
    await send_request("GET", ADA, None, 304, if_none_match=f'"x", W/{first}')
    updated = await send_request("PATCH", ADA + "?ttl=60", {"m": 2}, if_match=first)
    assert updated.json()["expires_at"]
    foreign = updated.headers["etag"].replace(db.deployment.store_id, "other")
    for method, body in [("PUT", {}), ("PATCH", {}), ("DELETE", None), ("GET", None)]:
        for stale in (first, foreign):
            assert (await send_request(method, ADA, body, 412, if_match=stale)).json()["code"] == "PRECONDITION_FAILED"
        await send_request(method, ADA, body, 400, if_match="2")
    await send_request("PUT", ADA, {}, 400, if_none_match=first)
    assert (await send_request("GET", ADA, if_none_match=first)).json()["value"] == {"n": 1, "m": 2}
    assert (await send_request("PATCH", ADA + "?ttl=none", {"m": 3})).json()["expires_at"] is None
    await send_request("DELETE", ADA, None, 204)
    for method, body in [("GET", None), ("PATCH", {"n": 1}), ("DELETE", None)]:
        await send_request(method, ADA, body, 404)


async def test_duplicate_with_an_idempotency_key_writes_nothing(send_request, db):
    writes = [("POST", f"{USERS}/records", {}, 201), ("PUT", ADA, {}, 201), ("PATCH", ADA, {"n": 1}, 200)]
    for write in [*writes, ("DELETE", ADA, None, 204)]:
        first, revision = await send_request(*write, idempotency_key=write[0]), await db.revision()
        assert (await send_request(*write, idempotency_key=write[0])).content == first.content
        assert await db.revision() == revision
    await send_request("PUT", ADA, {"n": 2}, 409, idempotency_key="PUT")
    await send_request("POST", "/transactions", {"transaction_id": "a"}, 400, idempotency_key="b")


async def test_queries_page_count_and_use_indexes(send_request):
    for n in range(3):
        await send_request("PUT", f"{USERS}/records/{n}", {"a.b": n}, 201)
    index = {"fields": [{"descending": ["a.b"]}], "unique": True}
    assert (await send_request("POST", f"{USERS}/indexes", index)).json() == index
    assert (await send_request("GET", f"{USERS}/indexes")).json() == {"indexes": [index]}
    await send_request("PUT", ADA, {"a.b": 1}, 409)
    query = {"order_by": index["fields"], "limit": 2}
    first = (await send_request("POST", f"{USERS}/query", query)).json()
    rest = (await send_request("POST", f"{USERS}/query", {**query, "cursor": first["next_cursor"]})).json()
    assert [it["id"] for it in first["records"] + rest["records"]] == ["2", "1", "0"]
    assert first["plan"]["index"] == index
    assert (await send_request("POST", f"{USERS}/count", {"where": [[["a.b"], ">", 0]]})).json() == {"count": 2}
    assert [it["id"] for it in (await send_request("GET", f"{USERS}/records?limit=1")).json()["records"]] == ["0"]
    assert (await send_request("POST", f"{USERS}/indexes/drop", index)).json() == {"dropped": True}


async def test_snapshot_returns_old_values_until_it_is_released(send_request):
    await send_request("PUT", ADA, {"n": 1}, 201)
    id = (await send_request("POST", "/v1/snapshots?max_age=60", None, 201)).json()["id"]
    await send_request("DELETE", ADA, None, 204)
    assert (await send_request("GET", f"{ADA}?snapshot={id}")).json()["value"] == {"n": 1}
    assert (await send_request("GET", f"/v1/collections?snapshot={id}")).json() == {"collections": ["users"]}
    await send_request("PUT", f"{ADA}?snapshot={id}", {}, 400)
    await send_request("DELETE", f"/v1/snapshots/{id}", None, 204)
    await send_request("GET", f"{ADA}?snapshot={id}", None, 410)


async def test_fence_rejects_a_transaction_whose_reads_have_changed(send_request):
    fence = (
        await send_request("POST", "/v1/fences", {"records": [["x", "y"]], "queries": [["users", {"n": 1}]]})
    ).json()
    body = {"operations": [{"op": "put", "collection": "users", "id": "ada", "value": {"n": 1}}], "fences": [fence]}
    assert (await send_request("POST", "/v1/transactions", body)).json()["versions"][0]["id"] == "ada"
    assert (await send_request("POST", "/v1/transactions", body, 409)).json()["failure"]["predicate"] == "fence"


async def test_a_contract_is_enforced_and_keeps_history(send_request, db):
    await send_request("GET", "/v1/contract", None, 404)
    contract = Contract(1, {"users": CollectionContract({"n": FieldContract(int)}, history=True)})
    await send_request("PUT", "/v1/contract", contract.as_dict())
    assert await db.contract() == contract
    await send_request("PUT", ADA, {"n": "one"}, 422)
    await send_request("PUT", ADA, {"n": 1}, 201)
    (entry,) = (await send_request("GET", f"{ADA}/history")).json()["history"]
    assert (entry["value"], entry["principal"]) == ({"n": 1}, "ops")
    assert (await send_request("GET", "/v1/capabilities")).json()["revision"] == await db.revision()


async def test_unknown_routes_and_methods_return_structured_errors(send_request):
    for method, url, status, code in [("GET", "/v1/x", 404, "NOT_FOUND"), ("POST", ADA, 405, "INVALID_REQUEST")]:
        await send_request(method, url, None, 401, authorization="")
        response = await send_request(method, url, None, status)
        assert response.json()["code"] == code
    assert response.headers["allow"] == "DELETE, GET, HEAD, PATCH, PUT"
    await send_request("GET", "/v1/collections/", None, 404)


async def test_malformed_input_is_a_400(send_request):
    for url in ["/transactions", "/v1/fences", *[f"{USERS}/{it}" for it in ("query", "count", "indexes")]]:
        for name in ("operations", "records", "queries", "where", "order_by", "limit", "cursor", "fields"):
            for invalid_value in (1.5, [[[]]], [[1, 2]], [{"descending": 1}]):
                await send_request("POST", url, {name: invalid_value}, 400)
    for query in ("ttl=soon", "ttl=nan", "ttl=inf", "ttl=1&ttl=2", "tll=1", "id=bob"):
        await send_request("PUT", f"{ADA}?{query}", {}, 400)
    await send_request("PUT", f"{USERS}/records/%FF", {}, 400)
    await send_request("PUT", ADA, [1], 400)
    await send_request("PUT", "/v1/contract", [1], 400)


@on_asyncio
@pytest.mark.parametrize("prefix", ["", "/a b/db"])
async def test_any_name_works_in_a_url(db, token, prefix):
    app = Starlette(routes=[Mount(prefix, create_app(db))]) if prefix else create_app(db)
    names = ["a/b", "/", "..", ".", "%", "%2F", "a/history", "a/records/b", "é 雪?#+", "-", "a\0b"]
    async with serve_app(app) as url, httpx.AsyncClient(headers=make_auth_headers(token), trust_env=False) as client:
        base = f"{url}{quote(prefix)}/v1/collections"
        for name in names if prefix else [*names, "a\nb\n"]:
            escaped = quote(name, safe="").replace(".", "%2E")
            assert (await client.put(f"{base}/{escaped}/records/{escaped}", json={"in": "path"})).status_code == 201
            assert (await db.collection(name).get(name)).value == {"in": "path"}
        for name in [*names, "a\nb\n"]:
            await client.put(f"{base}/-/records/-", params={"collection": name, "id": name}, json={"in": "query"})
            assert (await db.collection(name).get(name)).value == {"in": "query"}


@on_asyncio
async def test_request_has_the_same_digest_on_every_route(db, token, send_request):
    value = {"b": 1.5, "a": [1, None]}
    operation = {"op": "put", "collection": "users", "id": "ada", "value": {"a": [1, None], "b": 1.5}, "ttl": 60}
    first = (await send_request("PUT", ADA + "?ttl=60", value, 201, idempotency_key="t")).json()
    assert (await send_request("POST", "/transactions", {"operations": [operation]}, idempotency_key="t")).json()[
        "duplicate"
    ]
    async with serve_app(create_app(db)) as url, open_db(url, token=token) as remote:
        record = await remote.collection("users").put("ada", value, ttl=60, transaction_id="t")
    assert record.version == first["version"] == (await db.collection("users").get("ada")).version

    # Transaction ids belong to a principal, so the stored digest is compared with one computed in process.
    request = Request([CollectionCodec("users").build_operation("put", "ada", value, ttl=60)], 0)
    bind_transaction_id(request, "t")
    assert (await get_store(db).find_duplicate_outcome("t", request.digest, "ops")).binding == "verified"
