"""Opening a client upgrades each kind of state that engine format 2 could leave behind."""

import pytest

from feltdb_async.sync import RefusedRequestError, Table
from feltdb_async.sync.client.delivery import DELIVERY
from feltdb_async.sync.client.state import PAGES, STATE, make_outbox_id
from tests.support.sync_pair import make_failing_hook, make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio

NEW_FIELDS = ("applied_at", "verdict_ttl_us", "displaced", "rolled_back", "verify_uploads", "staged_bytes")


async def reopen_from_format_2(p, **fields):
    client_state = p.db.collection(STATE[0])
    state = {name: value for name, value in (await client_state.get(STATE[1])).value.items() if name not in NEW_FIELDS}
    await client_state.put(STATE[1], state | {"unanswered": None, "applying": None} | fields)
    await p.db.collection(DELIVERY[0]).delete(DELIVERY[1])
    await p.restart()


@pytest.mark.parametrize("field", ["pinned", "unanswered"])
async def test_upgrade_preserves_unknown_outcome_of_sent_entries(field):
    async with open_sync_pair() as p:
        for id in "sent", "unsent":
            await p.todos.put(id, make_row())
        await reopen_from_format_2(p, **{field: make_outbox_id(1)})
        p.remote.on_push = make_failing_hook(RefusedRequestError("no"))
        for _ in range(8):
            with pytest.raises(RefusedRequestError):
                await p.client.sync()
        await p.client.sync()
        reasons = {rejection.pk: rejection.reason for rejection in await p.client.rejections()}
        assert reasons == {"sent": "OUTCOME_UNKNOWN", "unsent": "PERMANENT_TRANSPORT"}


async def test_partly_applied_pull_is_finished_without_the_network():
    async with open_sync_pair(pull_limit=1) as p:
        for id in "abcd":
            await p.server_todos.put(id, make_row())
        for _ in range(3):
            assert await p.client.pull_once()
        await p.db.collection(PAGES).delete(make_outbox_id(0))  # Applying a page removed it.
        await reopen_from_format_2(p, applying=1)
        assert ([*await read_rows(p.todos)], len(p.remote.pulls)) == (["b", "c"], 3)


async def test_list_of_buckets_is_reloaded():
    async with open_sync_pair(Table("todos", bucket="list"), buckets={"list": "unused"}) as p:
        await p.server_todos.put("a", make_row(list="x"))
        await p.client.sync()
        p.options["buckets"] = None
        await reopen_from_format_2(p, buckets={"list": ["x", "y"]})
        await p.client.sync()
        assert [*await read_rows(p.todos)] == ["a"]


async def test_client_state_is_stored_under_its_format_keys():
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row())
        await p.client.push_once()
        [mutation] = p.remote.list_sent()["batch"]["mutations"]
        stored = (await p.db.collection(STATE[0]).get(STATE[1])).value
    assert stored == {
        **{key: stored[key] for key in ("client_id", "applied_at")},
        **dict.fromkeys(("blocked", "pinned", "verdict_ttl_us", "page_cursor")),
        **dict.fromkeys(("displaced", "pages", "staged_bytes", "pulls"), 0),
        **dict.fromkeys(("schema_version", "settled", "unpulled"), 1),
        **dict.fromkeys(("reload", "verify_uploads"), False),
        **{key: {"todos": None} for key in ("tables", "active")},
        **{key: {} for key in ("buckets", "rolled_back")},
        **{key: [] for key in ("recently_applied", "unconfirmed_rows")},
        "user": "ada",
        "watermark": mutation["mutation_id"],
        "cursor": "0",
    }
