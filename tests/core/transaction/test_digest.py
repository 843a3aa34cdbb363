"""Idempotency records store the request digest indefinitely, so these vectors must never change.

Each vector's CBOR is written by hand from docs/formats/engine.md, independently of the code under test.
"""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from blake3 import blake3

from feltdb_async import ArrayRemove, ArrayUnion, CommitTime, Increment, Memory, Unset, open_db
from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.core.schema.keys import make_idempotency_key
from feltdb_async.core.transaction import digest
from feltdb_async.core.transaction.idempotency import IdempotencyRecord
from feltdb_async.core.transaction.request import Request
from feltdb_async.work import Leases

pytestmark = pytest.mark.anyio

EVERY_TYPE = {
    "u": UUID(int=1),
    "t": datetime(2020, 1, 2, 3, 4, 5, 6, UTC),
    "s": "é",
    "o": datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=-5))),
    "n": None,
    "m": Decimal("1.50"),
    "ll": [1, 1.0, True, 0.1, 2**64],
    "d": date(2020, 1, 2),
    "b": b"\x00",
}


def encode_text(string):
    data = string.encode()
    return (bytes([0x60 + len(data)]) if len(data) < 24 else bytes([0x78, len(data)])).hex() + data.hex()


def stage_put(tx):
    tx.put("c", "k", {"a": 1})


def stage_every_type(tx):
    tx.insert("c", "k", EVERY_TYPE, ttl=1)


def stage_changes_and_conditions(tx):
    tx.upsert("c", "k", {"s": 1, "i": Increment(2), "u": ArrayUnion(3), "r": ArrayRemove(4), "x": Unset()}, ttl=None)
    tx.delete("c", "seed", expected_version=1)
    tx.delete("c", "z", missing_ok=True)
    tx.require("c", "z", absent=True)
    tx.require("c", "seed", version=1, fields={"a": 1})


C, K, Z, SEED = encode_text("c"), encode_text("k"), encode_text("z"), encode_text("seed")
VECTORS = [
    (
        stage_put,
        f"83 81 86 {encode_text('put')} {C} {K} a1 6161 01 f6 f6 80 80",
        "6eeb74edfad22797e6b09c8ade5a45ee6b0f88d86589b68a3be4697c0ca6a9b5",
    ),
    (
        stage_every_type,
        f"83 81 86 {encode_text('insert')} {C} {K} a9 6162 4100 6164 d903ec {encode_text('2020-01-02')} 616d c4 82 21 "
        f"1896 616e f6 616f c0 {encode_text('2020-01-02T00:00:00-05:00')} 6173 62c3a9 6174 c0 "
        f"{encode_text('2020-01-02T03:04:05.000006Z')} 6175 d825 50 {1:032x} 626c6c 85 01 f93c00 f5 fb3fb999999999999a "
        f"c249 01{0:016x} f6 1a000f4240 80 80",
        "78cc1e2f05b855625f199486c082bffb4f83ae42ffecb4897616c9ef0fd4590d",
    ),
    (
        stage_changes_and_conditions,
        f"83 83 86 {encode_text('upsert')} {C} {K} 82 a5 6169 02 6172 8104 6173 01 6175 8103 6178 f6"
        f" a4 6169 {encode_text('increment')} 6172 {encode_text('array_remove')} 6175 {encode_text('array_union')} "
        f"6178 {encode_text('unset')} f6 00 86 {encode_text('delete')} {C} {SEED} f6 01 f6 86 "
        f"{encode_text('delete_if_present')} {C} {Z} f6 f6 f6 82 85 {C} {Z} f5 f6 f6 85 {C} {SEED} f4 01 a1 6161 01 80",
        "8ee4a4efcd5397bf8fd3e2da6c35af0e703ef57231940766fcc4ef35b6a96519",
    ),
]


async def get_stored_digest(stage):
    backend = Memory()
    async with open_db(backend) as db:
        await db.collection("c").put("seed", {"a": 1})
        async with db.transaction("t") as tx:
            stage(tx)
    return IdempotencyRecord.unpack(backend.get([make_idempotency_key("t")])[0]).digest.hex()


@pytest.mark.parametrize(("stage", "encoding", "digest"), VECTORS, ids=[vector[0].__name__ for vector in VECTORS])
async def test_digest_is_blake3_of_the_documented_encoding(stage, encoding, digest):
    assert blake3(b"feltdb.request.v1\x00" + bytes.fromhex(encoding)).hexdigest() == digest
    assert await get_stored_digest(stage) == digest


async def test_fence_and_payload_digests_use_the_documented_encodings():
    async def do_nothing(tx):
        pass

    backend = Memory()
    async with open_db(backend) as db:
        await db.collection("c").put("seed", {"a": 1})
        async with db.transaction("fence") as tx:
            tx.fence(await db.read_basis(records=[("c", "k")], queries=[("c", [("a.b", ">", 1), ("$id", "==", "z")])]))
        await db.transact(do_nothing, transaction_id="payload", payload={"b": [1.0], "a": None})
    conditions = f"82 83 82 6161 6162 {encode_text('>')} 01 83 80 {encode_text('==')} {Z}"
    encodings = {
        "fence": f"83 80 80 81 82 81 82 {C} {K} 81 82 {C} {conditions}",
        "payload": f"a1 {encode_text('payload')} a2 6161 f6 6162 81 f93c00",
    }
    for id, encoding in encodings.items():
        recorded = IdempotencyRecord.unpack(backend.get([make_idempotency_key(id)])[0]).digest
        assert recorded == blake3(b"feltdb.request.v1\x00" + bytes.fromhex(encoding)).digest()


async def test_an_added_record_gets_the_documented_id():
    async with open_db("memory://") as db:
        record = await db.collection("c").add({}, transaction_id="t")
    assert record.id == blake3(b"feltdb.id.v1\x00" + bytes.fromhex("82 6174 00")).hexdigest(16)


async def test_digest_omits_the_lease_owner_so_that_a_later_owner_can_retry():
    encoding = (
        f"83 81 86 {encode_text('upsert')} {C} {K} 82 a1 6174 1a000f4240 a1 6174 {encode_text('commit_time')} f6 f6"
        f" 81 83 {encode_text('_felt.leases')} {K} {encode_text('lease')} 80"
    )
    digest = "b26b9fad55f1031c90cf3160c2b4f6ee383e2a66132efeada466f17c9ac1c30c"
    assert blake3(b"feltdb.request.v1\x00" + bytes.fromhex(encoding)).hexdigest() == digest
    backend = Memory()
    async with open_db(backend) as db:
        for _ in range(2):
            async with Leases(db).hold("k", ttl=600) as lease, db.transaction("t") as tx:
                tx.upsert("c", "k", {"t": CommitTime(1)})
                tx.require_lease(lease)
        assert (await db.collection("c").get("k")).version == 1
    assert IdempotencyRecord.unpack(backend.get([make_idempotency_key("t")])[0]).digest.hex() == digest


def test_streamed_digest_of_a_large_request_equals_the_unstreamed_digest(monkeypatch):
    operations = [
        CollectionCodec("c").build_operation("put", str(n), {"z": n, "a": ["x" * n, 0.5]}) for n in range(1000)
    ]
    request = Request(operations, sum(len(op.body) for op in operations))
    assert request.size > digest.LARGE_DOCUMENT_BYTES
    streamed_digest = digest.compute_request_digest(request)
    monkeypatch.setattr(digest, "LARGE_DOCUMENT_BYTES", request.size)
    assert digest.compute_request_digest(request) == streamed_digest
