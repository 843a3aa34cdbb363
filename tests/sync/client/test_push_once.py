import pytest

from feltdb_async import Increment
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncEvent, SyncProtocolError, Table, UnknownOpError
from feltdb_async.sync.client.state import OUTBOX
from tests.support.sync_pair import make_failing_hook, make_row, open_sync_pair, read_rows, record_events

pytestmark = pytest.mark.anyio


async def test_push_once_sends_changed_columns_watermark_and_schema_version():
    async with open_sync_pair(schema_version=3) as p:
        await p.client.push_once()
        assert p.remote.pushes == []
        await p.todos.insert("a", make_row(n=1, title="x"))
        await p.client.push_once()
        first = p.remote.list_sent()
        await p.todos.update("a", {"n": 2})
        await p.client.push_once()
        second = p.remote.list_sent()
        assert (len(p.remote.pushes), p.remote.pulls, await p.client.outbox_depth()) == (2, [], 0)
        assert (first["last_mutation_id"], second["schema_version"]) == (None, 3)
        assert second["last_mutation_id"] == first["batch"]["mutations"][0]["mutation_id"]
        assert second["batch"]["mutations"][0]["columns"] == {"n": 2}


async def test_push_once_sends_leading_non_atomic_writes_or_one_transaction():
    async with open_sync_pair(is_online=lambda: False) as p:
        for ids in ("a", "b", "cd", "ef", "g"):
            if len(ids) == 1:
                await p.todos.insert(ids, make_row())
                continue
            async with p.client.transaction() as tx:
                for id in ids:
                    tx.put("todos", id, make_row())
        for atomic, ids, remaining_count in [(False, "ab", 5), (True, "cd", 3), (True, "ef", 1), (False, "g", 0)]:
            await p.client.push_once()
            batch = p.remote.list_sent()["batch"]
            assert (batch["atomic"], [it["pk"] for it in batch["mutations"]]) == (atomic, [*ids])
            assert await p.client.outbox_depth() == remaining_count


async def test_applied_transform_stores_server_result_locally():
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(n=1))
        await p.client.sync()
        await p.server_todos.update("a", {"n": 10})
        await p.todos.update("a", {"n": Increment(1)})
        await p.client.push_once()
        assert await read_rows(p.todos) == {"a": make_row(n=11)}


class ReadOnlyColumnPolicy(OwnerPolicy):
    def read_only_columns(self, user, table):
        return ["locked"]


@pytest.mark.parametrize(
    ("reason", "mutation"),
    [
        ("COLUMN_DENIED", {"columns": {"locked": 1}}),
        ("CONSTRAINT", {"columns": {"n": 2}}),
        ("DELETE_WINS", {"pk": "gone", "columns": {"n": 9}}),
        ("PRECONDITION", {"columns": {"n": 9}, "precondition": {"n": 0}}),
        ("RLS_DENIED", {"columns": {"owner": "bob"}}),
        ("SUPERSEDED", {"columns": {"n": 9}, "hlc": "2001-01-01T00:00:00.000Z|0|old"}),
    ],
)
async def test_rejection_is_reverted_journaled_and_emitted_once(reason, mutation):
    async with open_sync_pair(Table("todos", conflict="hlc"), policy=ReadOnlyColumnPolicy("owner")) as p:
        await p.server_todos.create_index("n", unique=True)
        for n, id in enumerate(["a", "b", "gone"], 1):
            await p.todos.put(id, make_row(n=n))
        await p.client.sync()
        await p.server_todos.delete("gone")
        await p.client.mutate({"table": "todos", "pk": "a", "op": "update", **mutation})
        async with record_events(p.client) as events:
            await p.client.push_once()
        await p.restart()
        (rejection,) = await p.client.rejections()
        assert (rejection.reason, rejection.columns) == (reason, mutation["columns"])
        assert events == [SyncEvent("MUTATION_REJECTED", rejection.mutation_id, reason)]
        record = await p.todos.get(rejection.pk)
        assert (record and record.value) == (None if reason == "DELETE_WINS" else make_row(n=1))
        assert await p.client.outbox_depth() == 0
        assert await p.client.dismiss_rejection(rejection.mutation_id)
        assert await p.client.rejections() == []


async def test_aborted_batch_reverts_all_mutations_and_journals_failing_one():
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row(n=1))
        await p.client.sync()
        async with p.client.transaction() as tx:
            tx.update("todos", "a", {"n": 2})
            tx.put("todos", "b", {"owner": "bob"})
            tx.put("todos", "c", make_row())
        revision = await p.db.revision()
        async with record_events(p.client) as events:
            await p.client.push_once()
        (rejection,) = await p.client.rejections()
        assert (rejection.pk, events) == ("b", [SyncEvent("BATCH_ABORTED", rejection.mutation_id, "RLS_DENIED")])
        assert await read_rows(p.todos) == await read_rows(p.server_todos) == {"a": make_row(n=1)}
        assert await p.db.revision() == revision + 2, "one commit pins the batch, and one reconciles it"


@pytest.mark.parametrize("reason", ["reset_required", "identity_changed"])
async def test_blocked_client_preserves_outbox_and_sends_nothing(reason):
    async with open_sync_pair(Table("todos", min_schema_version=2 if reason == "reset_required" else 1)) as p:
        if reason == "identity_changed":
            await p.client.sync()
            p.remote.user = "bob"
        await p.todos.put("a", make_row())
        async with record_events(p.client) as events:
            await p.client.push_once()
            requests = len(p.remote.pushes), len(p.remote.pulls)
            await p.client.push_once()
            await p.client.sync()
        assert events == [SyncEvent("RESET_REQUIRED", reason=reason)]
        assert (len(p.remote.pushes), len(p.remote.pulls)) == requests
        assert ((await p.client.checkpoint()).soft_block_reason, await p.client.outbox_depth()) == (reason, 1)


async def test_reopening_as_original_user_unblocks_outbox():
    async with open_sync_pair(Table("todos")) as p:
        await p.client.sync()
        await p.todos.put("a", make_row())
        owner, p.remote.user = p.remote.user, "bob"
        for user, blocked in ("bob", True), (owner, False):
            p.remote.user = user
            client = await SyncClient.open(p.db, p.remote, tables=[Table("todos")])
            await client.push_once()
            assert ((await client.checkpoint()).soft_blocked, await client.outbox_depth()) == (blocked, blocked)


def make_rejections(*ids, verdict="rejected", reason="CONSTRAINT"):
    return {"verdicts": [{"mutation_id": id, "verdict": verdict, "reason": reason} for id in ids]}


def make_abort(id, outcome="aborted"):
    return {"batch": {"outcome": outcome, "offender_mutation_id": id, "reason": "CONSTRAINT"}}


@pytest.mark.parametrize("atomic", [False, True])
async def test_invalid_reply_leaves_store_unchanged(atomic):
    async with open_sync_pair() as p:
        inserts = [{"table": "todos", "pk": id, "op": "insert", "columns": make_row()} for id in "ab"]
        await p.client.mutate(*inserts, atomic=atomic)
        p.remote.on_push = make_failing_hook(ConnectionError())
        with pytest.raises(ConnectionError):
            await p.client.push_once()
        a, b = [it["mutation_id"] for it in p.remote.list_sent()["batch"]["mutations"]]
        revision = await p.db.revision()
        for code, reply in [
            *[("VERDICT_BIJECTION", make_rejections(*ids)) for ids in ([], [a], [b, a], [a, b, b], [a, "x"])],
            ("UNKNOWN_VERDICT_REASON", make_rejections(a, b, reason="NEW")),
            ("UNKNOWN_VERDICT_REASON", make_rejections(a, b, verdict="deferred")),
            ("UNKNOWN_BATCH_OFFENDER", make_abort("x")) if atomic else ("MALFORMED_PUSH_RESPONSE", make_abort(a)),
            *[("MALFORMED_PUSH_RESPONSE", it) for it in (make_abort(a, "other"), {}, None, "<html>", {"verdicts": 1})],
            *[("UNKNOWN_SIGNAL", {"signal": it}) for it in ({"type": "NEW"}, {"type": "CHECKPOINT_EXPIRED"}, 1)],
        ]:

            async def return_reply(request, reply=reply):
                return reply

            p.remote.on_push = return_reply
            with pytest.raises(SyncProtocolError) as caught:
                await p.client.push_once()
            assert (caught.value.code, await p.db.revision()) == (code, revision)
        p.remote.on_push = None
        await p.client.push_once()
        assert await read_rows(p.server_todos) == {"a": make_row(), "b": make_row()}


async def test_unknown_op_in_outbox_is_not_sent():
    async with open_sync_pair() as p:
        await p.client.sync()  # The first contact stores the user.
        await p.todos.put("a", make_row())
        ((id, entry),) = (await read_rows(p.db.collection(OUTBOX))).items()
        entry["mutations"][0]["op"] = "merge"
        await p.db.collection(OUTBOX).put(id, entry)
        revision = await p.db.revision()
        with pytest.raises(UnknownOpError):
            await p.client.push_once()
        assert (p.remote.pushes, await p.db.revision()) == ([], revision)


async def test_failed_push_is_resent_unchanged_and_applies_once(durable_store):
    async with open_sync_pair(store=durable_store) as p:
        await p.todos.upsert("a", make_row(n=Increment(1)))
        p.remote.on_push = p.remote.lose_reply
        with pytest.raises(ConnectionError):
            await p.client.push_once()
        await p.todos.update("a", {"n": Increment(10)})
        await p.restart()
        p.remote.on_push = None
        await p.client.push_once()
        assert p.remote.pushes[0] == p.remote.pushes[1]
        await p.client.push_once()
        assert await read_rows(p.todos) == await read_rows(p.server_todos) == {"a": make_row(n=11)}


@pytest.mark.parametrize("deleted", [False, True])
async def test_write_during_push_stays_queued_and_wins(deleted):
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row(n=1))

        async def write_then_push(request):
            await (p.todos.delete("a") if deleted else p.todos.update("a", {"n": 2}))
            return await p.remote.inner.push(request)

        p.remote.on_push, expected = write_then_push, {} if deleted else {"a": make_row(n=2)}
        await p.client.push_once()
        await p.client.pull_once()
        assert (await read_rows(p.todos), await p.client.outbox_depth()) == (expected, 1)
        p.remote.on_push = None
        await p.client.sync()
        assert await read_rows(p.server_todos) == expected
