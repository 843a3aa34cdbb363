"""The commit log is bounded in bytes as well as in commits."""

import pytest

from feltdb_async import CursorExpiredError, InvalidRequestError, Memory, Retention, dump, open_db, restore
from feltdb_async.core.maintenance import cleanup
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.metadata import unpack_metadata

pytestmark = pytest.mark.anyio


async def write_commits(db, count):
    """Write `count` commits, each of which adds about 1,200 bytes to the log."""
    for number in range(count):
        async with db.transaction() as tx:
            for index in range(10):
                tx.put("items", f"{index:0100}", {"number": number})


def get_log_sizes(backend):
    """Return the size of each log entry, and check their total in the metadata."""
    view = backend.view()
    sizes = [len(entry) for _, entry in view.scan(keys.LOG, keys.IDENTITY, 10_000, False)]
    metadata = unpack_metadata(view.get([keys.METADATA])[0])
    assert (metadata.log_bytes, metadata.unmeasured_revision) == (sum(sizes), 0)
    return sizes


async def test_feed_keeps_only_the_commits_that_fit_in_commit_log_bytes(durable_store):
    async with durable_store.open(retention=Retention(commit_log_bytes=5000)) as db:
        await write_commits(db, 3)
    async with durable_store.open() as db:
        await write_commits(db, 7)
        await db.compact()
        async with db.watch(since=6) as feed:
            assert (await anext(feed)).revision == 7
        with pytest.raises(CursorExpiredError, match="5,000 bytes"):
            async with db.watch(since=5) as feed:
                await anext(feed)
        await db.verify()


@pytest.mark.parametrize(
    ("retention", "entry_count"), [(Retention(commit_log_bytes=1), 1), (Retention(commits=3), 3), (Retention(), 10)]
)
async def test_log_size_stays_exact_while_it_is_trimmed(retention, entry_count):
    async with open_db(backend := Memory(), retention=retention) as db:
        for _ in range(2):
            await write_commits(db, 5)
            await db.compact()
        assert len(get_log_sizes(backend)) == entry_count
        await db.verify()


@pytest.mark.parametrize("source", ["format 2", "dump"])
async def test_log_of_unknown_size_is_measured_and_trimmed(source, monkeypatch):
    monkeypatch.setattr(cleanup, "_BYTES_PER_BATCH", 1)
    async with open_db(backend := Memory()) as db:
        await write_commits(db, 40)
        if source == "dump":
            await restore(backend := Memory(), dump(db))
    if source == "format 2":
        backend.turn(lambda view: {keys.METADATA: view.get([keys.METADATA])[0][:32]})
    async with open_db(backend, retention=Retention(commit_log_bytes=30_000)) as db:
        await write_commits(db, 2)
        await db.compact()
        sizes = get_log_sizes(backend)
        assert 30_000 - max(sizes) < sum(sizes) <= 30_000
        await db.verify()


@pytest.mark.parametrize("limit", [0, None, 1.5, True])
def test_invalid_commit_log_bytes_is_rejected(limit):
    with pytest.raises(InvalidRequestError, match="commit_log_bytes"):
        Retention(commit_log_bytes=limit)
