"""A key stores nothing, and learns nothing, outside its scopes."""

import logging
import random
from datetime import UTC, datetime

import anyio
import httpx
import pytest
from blake3 import blake3

from feltdb_async import FeltDBError, ForbiddenError, StorageFullError, dump
from feltdb_async.api.internal import get_store
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.values import encode
from feltdb_async.core.transaction.digest import compute_payload_digest
from feltdb_async.core.transaction.request import Request
from feltdb_async.errors import LeaseLostError
from feltdb_async.http import create_app
from feltdb_async.sync import OwnerPolicy, SyncServer, Table
from feltdb_async.work import Content, Queue
from tests.support.in_process import get_error_code, make_put, make_record_key, serve_in_process

pytestmark = pytest.mark.anyio

PHOTO = random.Random(1).randbytes(1_100_000)
SECRET = "salary: 90000"
BLOBS, CHUNKS, UPLOADS = [f"_felt.content.{name}" for name in ("blobs", "chunks", "loose")]


@pytest.fixture
async def served():
    async with serve_in_process("memory://") as served:
        yield served


async def read_dump(db):
    """Return the dump's lines, without the first and last, which hold the time."""
    return [line async for line in dump(db)][1:-1]


async def run_report(db, result=SECRET):
    async def get_result(tx):
        return result

    return await db.transact(get_result, transaction_id="report", payload={})


@pytest.mark.parametrize("scope", ["sync", "metrics"])
async def test_key_without_data_scopes_cannot_commit_or_hold_snapshots(served, scope):
    token = await served.create_key(scope)
    dump_before = await read_dump(served.db)
    assert get_error_code(await served.commit(token, transaction_id="t", digest=b"d", result="x" * 1000)) == "FORBIDDEN"
    assert get_error_code(await served.call(token, "snapshot", 10**7)) == "FORBIDDEN"
    assert await read_dump(served.db) == dump_before


async def test_read_only_key_writes_nothing(served):
    await Queue(served.db, "mail").enqueue("hello")
    db = await served.open_database("read-queue:*", "read:*", "sync")
    dump_before = await read_dump(served.db)
    assert set((await Queue(db, "nonexistent").counts()).values()) == {0}
    assert (await Queue(db, "mail").counts())["ready"] == 1
    assert [job.payload for job in await Queue(db, "mail").list("ready")] == ["hello"]
    assert await run_report(db) == SECRET
    assert await read_dump(served.db) == dump_before


@pytest.mark.parametrize(
    ("scopes", "is_covered"),
    [
        (["read:public"], False),
        (["write:public"], False),
        (["read:*"], False),
        (["write:*"], False),
        (["write:public", "read:salaries", "read-content"], True),
        (["write:*", "write-content"], True),
        (["admin"], True),
    ],
)
async def test_stored_result_requires_scopes_that_cover_the_storing_key(served, scopes, is_covered):
    assert await run_report(await served.open_database("read:salaries", "write:public", "read-content")) == SECRET
    db, token = await served.open_database(*scopes), await served.create_key(*scopes)
    duplicate = await served.commit(
        token, transaction_id="report", digest=compute_payload_digest(encode({}, "")), result=0
    )
    assert (SECRET in repr(duplicate)) == is_covered
    if is_covered:
        assert await run_report(db, "second run") == SECRET
    else:
        with pytest.raises(ForbiddenError):
            await run_report(db, "second run")


async def test_result_stored_without_scopes_requires_those_of_every_key_of_the_principal(served):
    request = Request((), 0, transaction_id="report", principal="ada", result=encode(SECRET, "result"))
    request.digest = compute_payload_digest(encode({}, "payload"))
    await get_store(served.db).commit(request)
    wide_db, narrow_db = await served.open_database("write:*"), await served.open_database("write:public")
    assert await run_report(wide_db, "second run") == SECRET
    with pytest.raises(ForbiddenError):
        await run_report(narrow_db, "second run")


async def test_key_revoked_during_blob_upload_stores_nothing(served):
    token = await served.create_key("write-content")

    async def generate_body():
        yield PHOTO
        await served.revoke(token)
        await anyio.sleep(0.06)

    assert (await served.send(token, "/v1/content", generate_body())).status_code == 401
    assert [await served.db.collection(SystemName(name)).count() for name in (BLOBS, CHUNKS, UPLOADS)] == [0, 0, 0]


class TestAttachments:
    @pytest.fixture
    async def sync_server(self, served):
        tables = [Table("todos", bucket="owner", attachments=("photo",))]
        return await SyncServer.open(served.db, tables=tables, policy=OwnerPolicy("owner"))

    @pytest.fixture
    async def blob_hash(self, served, sync_server):
        for id in "12":
            await served.db.collection("todos").put(id, {"owner": "ada"})
            blob = await sync_server.attach("todos", id, "photo", PHOTO)
        return blob.hash

    async def test_content_key_releases_only_its_own_references(self, served, blob_hash):
        content, token = Content(await served.open_database("write-content")), await served.create_key("write-content")
        assert (await content.put(PHOTO)).references == 3
        assert await content.release(blob_hash) == 2
        with pytest.raises(ForbiddenError, match="sync attachment"):
            await content.release(blob_hash)
        assert (await served.send(token, f"/v1/content/{blob_hash}/release", None)).status_code == 403
        assert await content.release((await content.put(PHOTO + b"another blob")).hash) == 0
        assert await content.read(blob_hash) == PHOTO
        assert await served.db.collection(SystemName(CHUNKS)).count() == 2

    async def test_release_that_races_with_a_new_attachment_is_retried(self, served, sync_server, blob_hash):
        db = await served.open_database("write-content")
        await Content(db).retain(blob_hash)
        await served.db.collection("todos").put("3", {"owner": "ada"})

        async def release_during_attach(tx):
            reference_counts.append(await Content(db).release(blob_hash, tx=tx))
            if len(reference_counts) == 1:
                await sync_server.attach("todos", "3", "photo", PHOTO)

        reference_counts = []
        await db.transact(release_during_attach)
        assert reference_counts == [2, 3]

    async def test_content_key_cannot_damage_attachment_records(self, served, blob_hash):
        blob = (await served.db.collection(SystemName(BLOBS)).get(blob_hash)).value
        chunk_id, due = f"{blob['upload']}/{0:010}", {"chunks": 2, "due": datetime(2000, 1, 1, tzinfo=UTC)}
        operations = [
            {"op": "delete", "collection": BLOBS, "id": blob_hash},
            {"op": "update", "collection": BLOBS, "id": blob_hash, "changes": {"references": 0}},
            make_put(BLOBS, blob_hash, blob | {"references": 1}),
            make_put(BLOBS, blob_hash, blob | {"size": 1}),
            make_put(BLOBS, blob_hash, blob) | {"ttl": 1},
            {"op": "delete", "collection": CHUNKS, "id": chunk_id},
            make_put(CHUNKS, chunk_id),
            make_put(UPLOADS, blob["upload"], due | {"blob": None}),
            make_put(UPLOADS, "other", due | {"blob": blob_hash}),
            {"op": "upsert", "collection": UPLOADS, "id": "other", "changes": due | {"blob": blob_hash}},
        ]
        batch = [{"operations": [operation]} for operation in operations]
        results = await served.request(await served.create_key("write-content"), "/v1/batch", batch)
        assert [*map(get_error_code, results)] == ["FORBIDDEN"] * len(operations)
        assert await Content(served.db).read(blob_hash) == PHOTO

    async def test_content_key_cannot_modify_an_upload_in_progress(self, served, sync_server):
        token, error_codes = await served.create_key("write-content"), []

        async def generate_chunks():
            yield PHOTO
            (upload,) = (await served.db.collection(SystemName(UPLOADS)).query()).records
            chunk_id, past = f"{upload.id}/{0:010}", datetime(2000, 1, 1, tzinfo=UTC)
            operations = [
                make_put(CHUNKS, chunk_id),
                {"op": "delete", "collection": CHUNKS, "id": chunk_id},
                {"op": "delete", "collection": UPLOADS, "id": upload.id},
                {"op": "update", "collection": UPLOADS, "id": upload.id, "changes": {"due": past, "condemned": True}},
                make_put(BLOBS, "0" * 64, {"upload": upload.id}),
            ]
            results = await served.request(token, "/v1/batch", [{"operations": [op]} for op in operations])
            error_codes.extend(map(get_error_code, results))

        await served.db.collection("todos").put("1", {"owner": "ada"})
        blob = await sync_server.attach("todos", "1", "photo", generate_chunks())
        assert error_codes == ["FORBIDDEN"] * 5
        assert await Content(served.db).read(blob.hash) == PHOTO

    async def test_content_key_can_erase_an_expired_upload_but_not_revive_it(self, served, sync_server):
        db, uploads = await served.open_database("write-content"), served.db.collection(SystemName(UPLOADS))

        async def generate_chunks():
            yield PHOTO
            (upload,) = (await uploads.query()).records
            await uploads.update(upload.id, {"due": datetime(2000, 1, 1, tzinfo=UTC)})
            with pytest.raises(ForbiddenError):
                await db.collection(SystemName(CHUNKS)).delete(f"{upload.id}/{0:010}")
            await Content(db).stat("0" * 64)  # This reclaims expired uploads.
            assert await served.db.collection(SystemName(CHUNKS)).count() == 0
            with pytest.raises(ForbiddenError):
                await db.collection(SystemName(UPLOADS)).put(upload.id, upload.value)
            await db.collection(SystemName(UPLOADS)).put(upload.id, {"condemned": False})

        await served.db.collection("todos").put("1", {"owner": "ada"})
        with pytest.raises(LeaseLostError):
            await sync_server.attach("todos", "1", "photo", generate_chunks())

    async def test_content_key_cannot_name_the_upload_of_an_attachment(self, served, blob_hash):
        blobs = (await served.open_database("write-content")).collection(SystemName(BLOBS))
        for write in (blobs.put, blobs.upsert):
            with pytest.raises(ForbiddenError, match="sync attachment"):
                await write("0" * 64, (await blobs.get(blob_hash)).value | {"references": 1})

    async def test_attachment_does_not_reuse_an_upload_that_another_blob_names(self, served, sync_server):
        db = await served.open_database("write-content")
        blob, blobs = await Content(db).put(PHOTO), db.collection(SystemName(BLOBS))
        await blobs.put("0" * 64, (await blobs.get(blob.hash)).value)
        await served.db.collection("todos").put("1", {"owner": "ada"})
        await sync_server.attach("todos", "1", "photo", PHOTO)
        assert await Content(served.db).release("0" * 64) == 0
        assert await Content(served.db).read(blob.hash) == PHOTO

    async def test_upload_restores_a_lost_blob_for_every_row(self, served, sync_server, blob_hash):
        content = Content(served.db)
        assert [await content.release(blob_hash) for _ in range(2)] == [1, 0]
        await sync_server.upload("ada", "todos", "1", "photo", blob_hash, PHOTO)
        await served.db.collection("todos").delete("1")
        await sync_server.reap()
        chunks = [chunk async for chunk in sync_server.download("ada", "todos", "2", "photo", blob_hash)]
        assert (b"".join(chunks), (await content.stat(blob_hash)).references) == (PHOTO, 1)

    @pytest.mark.parametrize("has_own_chunks", [True, False])
    async def test_upload_replaces_a_blob_record_with_other_bytes(self, served, sync_server, blob_hash, has_own_chunks):
        content, data = Content(served.db), b"the only copy"
        # An older server let a key write a record that names an attachment's upload.
        writer = await served.open_database("write-content") if has_own_chunks else served.db
        blobs, data_hash = writer.collection(SystemName(BLOBS)), blake3(data).hexdigest()
        source_hash = (await content.put(b"other bytes")).hash if has_own_chunks else blob_hash
        await blobs.put(data_hash, (await blobs.get(source_hash)).value | {"references": 1})
        if has_own_chunks:
            await blobs.delete(source_hash)
        await served.db.collection("todos").put("3", {"owner": "ada", "photo": data_hash})
        await sync_server.upload("ada", "todos", "3", "photo", data_hash, data)
        assert (await content.read(data_hash), await content.read(blob_hash)) == (data, PHOTO)
        assert (await content.stat(data_hash)).references == 2
        assert await served.db.collection(SystemName(CHUNKS)).count() == 3

    async def test_row_of_a_lost_blob_can_be_deleted(self, served, sync_server, blob_hash):
        for _ in range(2):
            await Content(served.db).release(blob_hash)
        await served.db.collection("todos").delete("1")
        await sync_server.reap()
        assert (await sync_server.attach("todos", "2", "photo", PHOTO)).references == 1

    @pytest.mark.parametrize(
        ("route", "body", "field"),
        [
            ("push", {}, "'batch'"),
            ("push", {"batch": {"mutations": []}}, "'atomic'"),
            ("push", {"batch": {"atomic": False, "mutations": [5]}}, "mutations[0]"),
            ("push", {"batch": {"atomic": False, "mutations": [{"table": "todos"}]}}, "'mutation_id'"),
            ("pull", {"buckets": [], "cursor": 0}, "cursor"),
            ("wait", {"buckets": [{"table": "todos"}], "cursor": "0"}, "'params'"),
        ],
    )
    async def test_malformed_sync_request_names_the_field(self, served, sync_server, route, body, field):
        transport = httpx.ASGITransport(create_app(served.db, sync=sync_server))
        headers = {"authorization": f"Bearer {await served.create_key('sync')}"}
        async with httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers) as client:
            response = await client.post(f"/v1/sync/{route}", json=body | {"schema_version": 1})
        assert response.status_code == 400
        assert field in response.json()["message"]
        assert "Error" not in response.json()["message"]


@pytest.mark.parametrize("error", [TypeError(SECRET), KeyError(SECRET), StorageFullError(SECRET), FeltDBError(SECRET)])
async def test_server_fault_is_5xx_and_its_text_is_only_logged(served, error, monkeypatch, caplog):
    async def raise_error(*arguments):
        raise error.with_traceback(None)

    token = await served.create_key("admin")
    for method_name in ("count", "commit_all", "read_changes"):
        monkeypatch.setattr(get_store(served.db), method_name, raise_error)
    with caplog.at_level(logging.ERROR, "feltdb_async"):
        responses = [
            await served.send(token, "/v1/collections/c/count", b"{}", "application/json"),
            await served.send(token, "/v1/collections/c/records", b"{}", "application/json"),
            await served.send(token, "/v1/feed", None, "application/json", "GET"),
        ]
        calls = [[None, "changes", 0, None, 0.0], [None, "get", make_record_key("c")]]
        failed_result, other_result = await served.request(token, "/v1/calls", calls)
    assert [response.status_code >= 500 for response in responses] == [True] * 3
    assert get_error_code(failed_result) in ("COMMIT_OUTCOME_UNKNOWN", "STORAGE_FULL", "INTERNAL")
    assert get_error_code(other_result) is None
    for result in [failed_result, *(response.json() for response in responses)]:
        assert SECRET not in repr(result)
        assert result["request_id"] in caplog.text
    assert SECRET in caplog.text
