import copy
import random
import re
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import cbor2
import pytest

from feltdb_async import CollectionContract, Contract, FeltDBError
from feltdb_async.core.encoding.json_codec import from_json, to_json
from feltdb_async.http.protocol.codec import CBOR
from feltdb_async.http.server.app import ROUTES
from feltdb_async.http.server.request_context import MAX_BODY_BYTES
from tests.support.in_process import (
    ADMIN_CALLS,
    CALLS_FOR_ANY_KEY,
    VALUE,
    get_error_code,
    list_collection_calls,
    make_put,
    serve_in_process,
)

pytestmark = pytest.mark.anyio

JSON = "application/json"
EDGE_VALUES = [
    *(Decimal(text) for text in ("9e999999999999999999", "1e-1999999999999999997", "0e999999999999999999", "9" * 1000)),
    datetime.min.replace(tzinfo=timezone(timedelta(hours=23, minutes=59))),
    datetime.max.replace(tzinfo=timezone(-timedelta(hours=23, minutes=59))),
    datetime(2020, 1, 1, tzinfo=timezone(timedelta(seconds=-61))),
    10**4299,
]
UNEXPECTED_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2**63 - 1,
    2**64,
    1e308,
    float("nan"),
    "",
    "\x00",
    "$id",
    "x" * 3000,
    "é" * 200,
]
UNEXPECTED_VALUES += [b"", b"\xff" * 3000, [], {}, [[]], [None], {"": {}}, "n", "1", 10**5000, *EDGE_VALUES]
EXPECTED_CODES = {error.code for error in FeltDBError.__subclasses__() if error.status < 500}
EXPECTED_CODES |= {"UNIQUE_VIOLATION", "LEASE_LOST", None}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def served():
    async with serve_in_process("memory://") as served:
        served.token = await served.create_key("admin")
        await served.db.apply_contract(Contract(1, {"c": CollectionContract(history=True)}))
        await served.db.collection("c").create_index("n")
        await served.db.collection("c").put("1", VALUE)
        yield served


def make_nested_body(media_type, count):
    return b"\x9f" + b"\x80" * count + b"\xff" if media_type == CBOR else b'["\\\\",' + b"[]," * count + b"0]"


BODIES = {
    "nothing": b"",
    "deep JSON": b"[" * 200_000,
    "deep CBOR": b"\x81" * 200_000 + b"\x00",
    "deep tags": b"\xc6" * 200_000 + b"\x00",
    "a truncated list": b"\x9b" + b"\x0f" * 8,
    "truncated bytes": b"\x5b" + b"\x0f" * 8,
    "a cycle": b"\xd8\x1c\x81\xd8\x1d\x00",
    "a regex": cbor2.dumps([cbor2.CBORTag(35, "a+")]),
    "a huge decimal": cbor2.dumps([cbor2.CBORTag(4, [0, 1 << 8_000_000])]),
    "keys that can collide": cbor2.dumps([{1: 1}]),
    "trailing bytes": b"\x80\x80",
    "a huge integer": b"[" + b"9" * 100_000 + b"]",
    "an unmatched break code": b"\xff",
}


@pytest.mark.parametrize("name", BODIES)
async def test_malformed_body_is_rejected(served, name):
    for media_type in (CBOR, JSON):
        assert (await served.send(served.token, "/v1/batch", BODIES[name], media_type)).status_code == 400


async def test_unbounded_body_is_rejected(served):
    async def generate_forever():
        chunk = b" " * (MAX_BODY_BYTES // 50)
        while True:
            yield chunk

    assert (await served.send(served.token, "/v1/batch", generate_forever())).status_code == 400


@pytest.mark.parametrize("media_type", [CBOR, JSON])
async def test_too_many_containers_are_rejected_before_allocation(served, media_type):
    body = (
        b"\x9a\x00\xb7\x1b\x00" + b"\x80" * 12_000_000
        if media_type == CBOR
        else make_nested_body(media_type, 4_000_000)
    )
    tracemalloc.start()
    try:
        response = await served.send(served.token, "/v1/batch", body, media_type)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.status_code == 400
    assert peak < 5 * len(body)
    assert (
        b"Send it in parts"
        in (await served.send(served.token, "/v1/batch", make_nested_body(media_type, 2_000_000), media_type)).content
    )


async def send(served, path, content, media_type):
    body = cbor2.dumps(content) if media_type == CBOR else to_json(content).encode()
    return await send_bytes(served, path, body, media_type)


async def send_bytes(served, path, body, media_type):
    response = await served.send(served.token, path, body, media_type)
    assert response.status_code in (200, 400), body[:2000]
    results = cbor2.loads(response.content) if media_type == CBOR else from_json(response.text)
    results = results if response.status_code == 200 else [results]
    assert not [it for it in results if get_error_code(it) not in EXPECTED_CODES], body[:2000]
    return results


@pytest.mark.parametrize("media_type", [CBOR, JSON])
async def test_accepted_edge_values_round_trip(served, media_type):
    for edge in [*EDGE_VALUES, '\\"[{,' * 700_000, b"\x80" * 2_000_000]:
        (result,) = await send(served, "/v1/batch", [{"operations": [make_put("c", value={"n": edge})]}], media_type)
        assert get_error_code(result) is None
        assert (await served.db.collection("c").get("1")).value == {"n": edge}


@pytest.mark.parametrize("until", [[], {}])
async def test_invalid_lease_condition_does_not_fail_its_batch(served, until):
    condition = {"collection": "c", "id": "1", "lease": True, "fields": {}, "until": until}
    results = await send(served, "/v1/batch", [{"conditions": [condition]}, {"operations": [make_put("c")]}], CBOR)
    assert [*map(get_error_code, results)] == ["INVALID_REQUEST", None]


def build_transactions(store_id, revision):
    on = {"collection": "c", "id": "1"}
    changes = {"n": 1, "price": Decimal(1), "tags": ["b"], "at": 5, "raw": None}
    transforms = {"n": "increment", "price": "increment", "tags": "array_union", "at": "commit_time", "raw": "unset"}
    fence = {"store_id": store_id, "revision": revision, "records": [["c", "2"]]}
    fence |= {"queries": [["c", [["n", "<", 0]], ["3"]]], "first_expiry": [datetime(2999, 1, 1, tzinfo=UTC), "c", "1"]}
    return [
        {"operations": [make_put("c") | {"ttl": 500}], "conditions": [on | {"fields": {"n": 1}, "absent": False}]},
        {"operations": [on | {"op": "update", "changes": changes, "transforms": transforms}], "transaction_id": None},
        {"operations": [on | {"op": "upsert", "id": "9", "changes": {}, "merged": VALUE, "merged_from": 0}]},
        {"operations": [on | {"op": "ensure", "changes": {"fingerprint": None}}], "transaction_id": f"t{revision}"},
        {"operations": [on | {"op": "delete", "missing_ok": True, "where": [["n", "in", [1]]]}]},
        {"conditions": [on | {"lease": True, "fields": {"n": 1}, "until": "at", "version": 1}]},
        {"operations": [make_put("c")], "fences": [fence], "ticket": "t", "digest": b"d", "result": [1]},
    ]


def iterate_locations(content):
    for step in content if isinstance(content, dict) else range(len(content)):
        yield content, step
        if isinstance(content[step], dict | list):
            yield from iterate_locations(content[step])


def mutate(content, rng):
    content = copy.deepcopy(content)
    container, step = rng.choice([*iterate_locations(content)])
    if rng.random() < 0.1:
        del container[step]
    else:
        container[step] = rng.choice(UNEXPECTED_VALUES)
    return content


@pytest.mark.parametrize("media_type", [CBOR, JSON])
async def test_mutated_requests_cause_no_server_error_or_corruption(served, media_type):
    rng, accepted = random.Random(8), 0
    arguments_by_name = list_collection_calls("c") | ADMIN_CALLS | CALLS_FOR_ANY_KEY
    calls = [
        [None, name, *arguments_by_name[name]]
        for name in arguments_by_name
        if name not in ("changes", "verify", "compact")
    ]
    for _ in range(80):
        valid = build_transactions(served.db.deployment.store_id, await served.db.revision())
        batch = [it for content in valid * 3 for it in ({"operations": [make_put("c")]}, mutate(content, rng))]
        results = await send(served, "/v1/batch", batch, media_type)
        assert {get_error_code(it) for it in results[::2]} == {None}
        accepted += sum(get_error_code(it) is None for it in results[1::2])
        await send(served, "/v1/calls", [mutate(call, rng) for call in calls], media_type)
        for path, content in [("/v1/batch", rng.choice(valid)) for _ in range(4)] + [("/v1/calls", rng.choice(calls))]:
            body = bytearray(cbor2.dumps([content]) if media_type == CBOR else to_json([content]).encode())
            offset = rng.randrange(len(body))
            body[offset : offset + rng.choice([0, 1, 1, 1, 5])] = rng.randbytes(rng.choice([0, 1, 1]))
            await send_bytes(served, path, bytes(body), media_type)
    assert accepted > 100
    await served.db.verify()  # This raises if the store is corrupt.


@pytest.mark.parametrize("route", [it for it in ROUTES if it.method != "GET"], ids=lambda it: f"{it.method} {it.path}")
async def test_no_route_fails_on_a_body_of_the_wrong_shape(served, route):
    fields = ["where", "order_by", "limit", "cursor", "fields", "unique", "max_age", "value", "changes", "operations"]
    fields += ["transforms", "ttl", "records", "queries", "version", "collections", "snapshot"]
    for content in [*UNEXPECTED_VALUES, *({field: value} for field in fields for value in (-1, "x", [[]], {"": {}}))]:
        path = re.sub(r"\{[^}]*\}", "c", route.path)
        response = await served.send(served.token, path, to_json(content), JSON, route.method)
        assert response.status_code < 500, content
