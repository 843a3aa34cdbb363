from contextlib import AsyncExitStack

import anyio
import pytest

from feltdb_async import ForbiddenError, InvalidRequestError, Memory, NotFoundError, open_db
from feltdb_async.sync import AttachmentHashError, LocalSyncError, OwnerPolicy, SyncClient, SyncServer, Table
from feltdb_async.work import Content

pytestmark = pytest.mark.anyio
TABLES = [Table("notes", bucket="owner", attachments=("photo",))]
CELL = ("notes", "n", "photo")


@pytest.fixture
async def stores():
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(open_db(Memory())) for _ in range(3)]


@pytest.fixture
async def server(stores):
    return await SyncServer.open(stores.pop(), tables=TABLES, policy=OwnerPolicy("owner"))


async def open_client(db, server, user="ada", **options):
    client = await SyncClient.open(db, server.connect(user), tables=TABLES, buckets={"owner": user}, **options)
    await client.sync()
    return client


@pytest.fixture
async def ada(stores, server):
    client = await open_client(stores.pop(), server)
    await client.collection("notes").insert("n", {"owner": "ada"})
    return client


async def list_blob_hashes(owner):
    return [blob.hash async for blob in Content(owner.db).list()]


async def fail_upload(*_):
    raise OSError("connection lost")


async def test_blob_attached_offline_is_downloaded_on_demand_by_another_client(stores, server, ada):
    data = bytes(range(256)) * 5000
    blob = await ada.attachments.attach(*CELL, data)
    assert (await ada.attachments.read(*CELL), await list_blob_hashes(server)) == (data, [])
    await ada.sync()
    other = await open_client(stores.pop(), server)
    assert (await ada.attachments.pending(), await list_blob_hashes(other)) == ([], [])
    assert (await other.attachments.read(*CELL), await list_blob_hashes(other)) == (data, [blob.hash])


async def test_blob_replaced_before_sync_is_not_uploaded(server, ada):
    sent, upload = [], ada.remote.upload
    ada.remote.upload = lambda *arguments: sent.append(arguments[3]) or upload(*arguments)
    await ada.attachments.attach(*CELL, b"one")
    blob = await ada.attachments.attach(*CELL, b"two")
    await ada.sync()
    assert sent == await list_blob_hashes(ada) == await list_blob_hashes(server) == [blob.hash]


async def test_hash_alone_grants_no_access_to_blob(stores, server, ada):
    blob = await ada.attachments.attach(*CELL, b"secret")
    await ada.sync()
    bob = await open_client(stores.pop(), server, "bob")
    await bob.collection("notes").insert("b", {"owner": "bob", "photo": blob.hash})
    await bob.sync()
    with pytest.raises(InvalidRequestError, match="hash"):
        await bob.remote.upload("notes", "b", "photo", blob.hash, [b"guess"])
    with pytest.raises(NotFoundError):
        await bob.attachments.read("notes", "b", "photo")
    with pytest.raises(NotFoundError):
        await anext(bob.remote.download(*CELL, blob.hash))
    with pytest.raises(NotFoundError):
        await bob.remote.upload(*CELL, blob.hash, [b"secret"])
    assert await list_blob_hashes(server) == [blob.hash]


async def test_column_policy_applies_to_its_blob(server, ada):
    await ada.sync()
    blob = await server.attach(*CELL, b"scan")
    server.settings.policy.read_only_columns = lambda *_: ["photo"]
    assert [chunk async for chunk in ada.remote.download(*CELL, blob.hash)] == [b"scan"]
    with pytest.raises(ForbiddenError):
        await ada.remote.upload(*CELL, blob.hash, [b"scan"])
    server.settings.policy.hidden_columns = lambda *_: ["photo"]
    with pytest.raises(NotFoundError):
        await anext(ada.remote.download(*CELL, blob.hash))


async def test_failed_upload_is_reported_and_retried_without_blocking_pushes(server, ada):
    blob = await ada.attachments.attach(*CELL, b"one")
    ada.remote.upload = fail_upload
    await ada.sync()
    await ada.collection("notes").insert("later", {"owner": "ada"})
    await ada.sync()
    assert [(upload.attempts, upload.error) for upload in await ada.attachments.pending()] == [(2, "connection lost")]
    assert "connection lost" in (await ada.health()).last_error.message
    assert await server.db.collection("notes").get("later")
    with pytest.raises(LocalSyncError, match="not uploaded"):
        await ada.reset()
    del ada.remote.upload
    await ada.sync()
    assert (await ada.attachments.pending(), await list_blob_hashes(server)) == ([], [blob.hash])


async def test_stalled_upload_times_out(server, ada):
    ada = await open_client(ada.db, server, timeout=1)
    await ada.attachments.attach(*CELL, b"one")
    ada.remote.upload = lambda *_: anyio.sleep_forever()
    await ada.sync()
    assert "No bytes" in (await ada.attachments.pending())[0].error


async def test_download_with_wrong_hash_is_discarded(server, ada):
    async def download_wrong_bytes(*_):
        yield b"other"

    await ada.sync()
    await server.attach(*CELL, b"scan")
    await ada.sync()
    ada.remote.download = download_wrong_bytes
    with pytest.raises(AttachmentHashError):
        await ada.attachments.fetch(*CELL)
    assert await list_blob_hashes(ada) == []


async def test_replace_delete_and_reset_free_blobs(server, ada):
    for data in (b"one", b"two", b"two"):
        blob = await ada.attachments.attach(*CELL, data)
        await ada.sync()
        assert await list_blob_hashes(ada) == await list_blob_hashes(server) == [blob.hash]
    await ada.reset()
    assert await list_blob_hashes(ada) == []
    await ada.sync()
    assert await ada.attachments.read(*CELL) == b"two"
    await ada.collection("notes").delete("n")
    await ada.sync()
    assert await list_blob_hashes(ada) == await list_blob_hashes(server) == []


async def test_reap_frees_blob_of_row_deleted_on_server(server, ada):
    await ada.attachments.attach(*CELL, b"one")
    await ada.sync()
    await server.db.collection("notes").delete("n")
    await server.reap()
    assert await list_blob_hashes(server) == []


async def test_blob_of_rejected_write_is_retained_until_dismissal(server, ada):
    await ada.sync()
    server.settings.policy.read_only_columns = lambda *_: ["photo"]
    blob = await ada.attachments.attach(*CELL, b"one")
    await ada.sync()
    assert (await list_blob_hashes(ada), await list_blob_hashes(server)) == ([blob.hash], [])
    await ada.dismiss_rejection((await ada.rejections())[0].mutation_id)
    await ada.sync()
    assert await list_blob_hashes(ada) == []


async def test_bucket_change_preserves_pending_upload(server, ada):
    blob = await ada.attachments.attach(*CELL, b"one")
    await ada.set_bucket(owner="elsewhere")
    await ada.sync()
    assert (await list_blob_hashes(ada), await list_blob_hashes(server)) == ([], [blob.hash])


@pytest.mark.parametrize("change", [{"owner": "bob"}, {"photo": None}, None], ids=["moved", "replaced", "deleted"])
async def test_blob_that_can_no_longer_be_uploaded_is_retained_with_a_rejection(server, ada, change):
    blob = await ada.attachments.attach(*CELL, b"only copy")
    await ada.push_once()
    notes = server.db.collection("notes")
    await (notes.update("n", change) if change else notes.delete("n"))
    for _ in range(2):
        await ada.sync()
    [rejection] = await ada.rejections()
    assert (rejection.kind, rejection.pk, rejection.columns) == ("UPLOAD_REJECTED", "n", {"photo": blob.hash})
    assert (await list_blob_hashes(ada), await list_blob_hashes(server), await ada.attachments.pending()) == (
        [blob.hash],
        [],
        [],
    )
    await ada.dismiss_rejection(rejection.mutation_id)
    await ada.sync()
    assert await list_blob_hashes(ada) == []


async def test_blob_is_uploaded_after_its_row_left_the_bucket(stores):
    tables = [Table("notes", bucket="site", attachments=("photo",))]
    server = await SyncServer.open(stores.pop(), tables=tables, policy=OwnerPolicy("owner"))
    client = await SyncClient.open(stores.pop(), server.connect("ada"), tables=tables, buckets={"site": "north"})
    await client.collection("notes").insert("n", {"owner": "ada"})
    await client.sync()
    blob = await client.attachments.attach(*CELL, b"only copy")
    await server.db.collection("notes").update("n", {"site": "south"})
    await client.sync()
    assert (await list_blob_hashes(client), await list_blob_hashes(server), await client.rejections()) == (
        [],
        [blob.hash],
        [],
    )


@pytest.mark.parametrize("method", ["put", "update"])
async def test_read_modify_write_does_not_push_a_stale_hash(server, ada, method):
    await ada.sync()
    await server.attach(*CELL, b"old")
    await ada.sync()
    await server.attach(*CELL, b"new")
    notes = ada.collection("notes")
    await getattr(notes, method)("n", (await notes.get("n")).value | {"title": "tea"})
    await ada.sync()
    assert await ada.attachments.read(*CELL) == b"new"


@pytest.mark.parametrize("holder", ["client", "server"])
async def test_row_that_is_moved_to_a_new_id_keeps_its_blob(server, ada, holder):
    await ada.sync()
    blob = await (ada.attachments if holder == "client" else server).attach(*CELL, b"only copy")
    await ada.pull_once()
    async with ada.transaction() as tx:
        tx.put("notes", "copy", {"owner": "ada", "photo": blob.hash})
        tx.delete("notes", "n")
    if holder == "client":
        assert await ada.attachments.read("notes", "copy", "photo") == b"only copy"
    await ada.sync()
    assert [chunk async for chunk in ada.remote.download("notes", "copy", "photo", blob.hash)] == [b"only copy"]
    await ada.collection("notes").delete("copy")
    await ada.sync()
    assert (await list_blob_hashes(ada), await list_blob_hashes(server), await ada.rejections()) == ([], [], [])


async def test_pushing_guessed_hash_grants_no_blob_reference(server, ada):
    await ada.sync()
    blob = await server.attach(*CELL, b"secret")
    await server.db.collection("notes").put("bait", {"owner": "ada", "photo": blob.hash})
    await ada.mutate({"table": "notes", "pk": "bait", "op": "update", "columns": {"photo": blob.hash}})
    await ada.sync()
    with pytest.raises(NotFoundError):
        await ada.attachments.read("notes", "bait", "photo")


async def test_attach_requires_existing_row_and_attachment_column(ada):
    with pytest.raises(NotFoundError):
        await ada.attachments.attach("notes", "absent", "photo", b"one")
    with pytest.raises(InvalidRequestError, match="attachments="):
        await ada.attachments.attach("notes", "n", "owner", b"one")
    assert (await ada.attachments.read(*CELL), await list_blob_hashes(ada)) == (None, [])


async def test_copied_hash_of_a_blob_that_the_server_lost_is_pushed_and_uploaded(server, ada):
    blob = await ada.attachments.attach(*CELL, b"lost")
    await ada.sync()
    await Content(server.db).release(blob.hash)
    await ada.collection("notes").insert("copy", {"photo": blob.hash})
    await ada.sync()
    assert (await ada.outbox_depth(), await Content(server.db).read(blob.hash)) == (0, b"lost")


async def test_blob_of_a_released_collection_is_freed_once_its_record_is_deleted(ada):
    blob = await ada.attachments.attach(*CELL, b"local")
    await ada.sync()
    await ada.release_collection("notes")
    await ada.sync()
    assert await Content(ada.db).read(blob.hash) == b"local"
    await ada.db.collection("notes").delete("n")
    await ada.sync()
    assert await Content(ada.db).stat(blob.hash) is None
