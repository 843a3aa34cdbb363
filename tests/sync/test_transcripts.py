"""Replays KizunaSync's transcripts against our client and against our server.

They are not part of this project: FELTDB_SYNC_TRANSCRIPTS names their directory.

Where we differ on purpose:

- Our cursors carry an epoch, and one push numbers each row once, so numbers are not compared, and
  the server's replay maps each recorded cursor to the one that we gave.
- A pull of an hlc table also carries `hlc`, so that a client's clock advances past what it has seen.
"""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest

from feltdb_async import FeltDBError, open_db
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table

pytestmark = pytest.mark.anyio

DIRECTORY = os.environ.get("FELTDB_SYNC_TRANSCRIPTS")
PATHS = sorted(Path(DIRECTORY).glob("*/*.json")) if DIRECTORY else []
UNSET = pytest.param(None, marks=pytest.mark.skip(reason="FELTDB_SYNC_TRANSCRIPTS is not set"), id="none")
START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()

# Setup steps that the protocol's documentation requires and the transcript files omit.
OFFLINE = [("insert", 1, "gone"), ("delete", 1), ("reap",), ("insert", 2, "created while the client was offline")]
THREE_ROWS = [("insert", 1, "row one"), ("insert", 2, "row two"), ("insert", 3, "row three"), ("delete", 3), ("reap",)]
SET_UP = {"lifecycle/001": OFFLINE, "rebase/004": OFFLINE, "lifecycle/005": THREE_ROWS}


@pytest.fixture(params=PATHS if DIRECTORY else [UNSET], ids=lambda path: f"{path.parent.name}/{path.stem}")
def transcript(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_configured_directory_contains_transcripts():
    assert PATHS or not DIRECTORY


def to_canonical_json(message):
    """Serialize `message` so that true differs from 1, and the order of keys and buckets is ignored."""
    if isinstance(message, dict) and "buckets" in message:
        message = {**message, "buckets": sorted(message["buckets"], key=to_canonical_json)}
    return json.dumps(message, sort_keys=True)


def build_tables(context):
    return [
        Table(
            name,
            bucket=table.get("bucket_column"),
            key=tuple(table.get("key_columns", ["id"])),
            conflict=table.get("conflict_mode", "arrival"),
            journal=table.get("conflict_journal", False),
            soft_delete=table.get("soft_delete_column"),
            min_schema_version=context["server"]["min_schema_version"],
        )
        for name, table in context["server"]["tables"].items()
    ]


class ScriptedRemote:
    """Asserts the request of one step, and returns its response or raises its fault."""

    step = None

    async def push(self, request):
        step, self.step = self.step, None
        if "request" in step:
            assert to_canonical_json(request) == to_canonical_json(step["request"])
        if step["kind"] == "fault":
            raise ConnectionError(step["fault"])
        return step["response"]

    pull = push


def list_requests(transcript, rpc):
    return [
        step["request"]
        for step in transcript["steps"]
        if step.get("rpc", step.get("target")) == rpc and "request" in step
    ]


class ClientReplay:
    def __init__(self, transcript, db, client, events):
        self.db, self.client, self.events = db, client, events
        self.user = transcript["context"]["user_id"]
        batches = [request["batch"] for request in list_requests(transcript, "push")]
        self.sent = {it["mutation_id"]: (it, batch) for batch in batches for it in batch["mutations"]}
        self.seen_events = set()
        self.cursor_before_pull = None

    async def local(self, step):
        mutation = {field: content for field, content in step.items() if field not in ("n", "kind", "expect_error")}
        sent, batch = self.sent.get(step.get("mutation_id"), (mutation, {"atomic": False}))
        if "expect_error" in step:
            with pytest.raises(FeltDBError) as raised:
                await self.client.mutate(mutation)
            assert raised.value.code == step["expect_error"]
        elif not batch["atomic"]:
            await self.client.mutate(
                mutation | {field: sent[field] for field in ("precondition", "hlc") if field in sent}
            )
        elif sent["mutation_id"] == batch["mutations"][-1]["mutation_id"]:
            await self.client.mutate(*batch["mutations"], atomic=True)

    async def rpc(self, step):
        buckets = step.get("request", {}).get("buckets", [])
        if any(value != self.user for bucket in buckets for value in bucket["params"].values()):
            return
        self.client.remote.step = step
        self.cursor_before_pull = (await self.client.checkpoint()).cursor
        await getattr(self.client, f"{step.get('rpc', step.get('target'))}_once")()
        assert self.client.remote.step is None, "no request was sent"

    async def fault(self, step):
        with pytest.raises(ConnectionError):
            await self.rpc(step)

    async def check(self, check):
        cursor = (await self.client.checkpoint()).cursor
        if check["check"] == "local-row":
            record = await self.db.collection(check["table"]).get(check["pk"])
            assert to_canonical_json(record and record.value) == to_canonical_json(check["row"])
        elif check["check"] == "event":
            with anyio.fail_after(30):
                while check["event"] not in self.seen_events:
                    self.seen_events.add((await anext(self.events)).type)
        else:
            actual = {
                "cursor": cursor,
                "outbox-depth": await self.client.outbox_depth(),
                "no-intermediate-commit": cursor,
            }
            assert actual[check["check"]] == check.get("value", self.cursor_before_pull)


async def test_client_sends_recorded_requests_and_reaches_recorded_state(transcript):
    context, pulls = transcript["context"], list_requests(transcript, "pull")
    tables = build_tables(context)
    async with open_db("memory://") as db:
        client = await SyncClient.open(
            db,
            ScriptedRemote(),
            tables=tables,
            schema_version=context["schema_version"],
            buckets={table.bucket: context["user_id"] for table in tables if table.bucket},
            pull_limit=next((pull["limit"] for pull in pulls if "limit" in pull), None),
            client_id=context["client_id"],
        )
        await client.seed_checkpoint(pulls[0]["cursor"] if pulls else "0")
        async with client.events() as events:
            replay = ClientReplay(transcript, db, client, events)
            for step in [*transcript["steps"], {"kind": "assert", "checks": transcript["postconditions"]}]:
                if step["kind"] in ("local", "rpc", "fault"):
                    await getattr(replay, step["kind"])(step)
                for check in step.get("checks", ()):
                    await replay.check(check)
        await db.verify()


class BucketOwnerPolicy(OwnerPolicy):
    def __init__(self, tables):
        self.columns = {table.name: table.bucket for table in tables}

    def can_read(self, user, table, row):
        return self.columns[table] is None or row.get(self.columns[table]) == user

    can_write = can_read


async def write_on_server(server, step, user):
    if step["op"] == "reap":
        await server.reap(everything=True)
    elif step["op"] == "delete":
        await server.db.collection(step["table"]).delete(step["pk"])
    elif "hlc" in step:  # Only a push carries a clock reading.
        mutation = {"mutation_id": f"00000000-0000-4000-8000-{step['n']:012}", "op": "insert"}
        mutation |= {field: step[field] for field in ("table", "pk", "columns", "hlc")}
        await server.push(user, {"batch": {"atomic": False, "mutations": [mutation]}, "schema_version": 2**31})
    else:
        await server.db.collection(step["table"]).upsert(step["pk"], step["columns"])


def strip_sequence_numbers(page):
    lists = {name: page[name] for name in ("rows", "tombstones", "conflicts") if name in page}
    stripped = {name: [{**item, "seq": None, "winner_seq": None} for item in items] for name, items in lists.items()}
    return {**page, **stripped, "cursor": None}


def set_up_steps(transcript):
    for op, *details in SET_UP.get(transcript["case"].partition("-")[0], ()):
        number, title = [*details, None, None][:2]
        columns = {"done": False, "owner_id": transcript["context"]["user_id"], "title": title}
        yield {"op": op, "table": "todos", "pk": f"00000000-0000-4000-8000-e1000000000{number}", "columns": columns}


async def test_server_returns_recorded_verdicts_rows_and_signals(transcript):
    context, now, actual_cursors = transcript["context"], START, {}
    user, tables = context["user_id"], build_tables(context)
    async with open_db("memory://", clock=lambda: now) as db:
        scan = context["server"].get("max_pull_scan", 5000)
        server = await SyncServer.open(db, tables=tables, policy=BucketOwnerPolicy(tables), max_pull_scan=scan)
        remote = server.connect(user)
        for step in set_up_steps(transcript):
            await write_on_server(server, step, user)
        for step in transcript["steps"]:
            now = START + step["n"]
            if step["kind"] == "server":
                await write_on_server(server, step, user)
            elif step.get("rpc") == "pull":
                recorded_cursor, recorded = step["request"]["cursor"], step["response"]
                reply = await remote.pull(
                    {**step["request"], "cursor": actual_cursors.get(recorded_cursor, recorded_cursor)}
                )
                actual_cursors[recorded["cursor"]] = reply["cursor"]
                reply.pop("hlc", None)
                assert to_canonical_json(strip_sequence_numbers(reply)) == to_canonical_json(
                    strip_sequence_numbers(recorded)
                )
            elif step.get("rpc") == "push":
                assert to_canonical_json(await remote.push(step["request"])) == to_canonical_json(step["response"])
            elif step.get("fault") == "drop-ack":
                await getattr(remote, step["target"])(step["request"])
        await db.verify()
