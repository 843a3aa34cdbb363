"""A write pushes only what it changes, so it cannot undo another device's change to the rest of the row."""

from uuid import uuid4

import pytest
from pydantic import BaseModel, model_validator

from feltdb_async import ArrayUnion, CommitTime, Increment, Unset
from feltdb_async.sync import LocalUnsupportedError, OwnerPolicy, RefusedRequestError, Table
from tests.support.sync_pair import make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio


class Stats(BaseModel):
    label: str = ""
    views: int = 0


class Todo(BaseModel):
    owner: str
    title: str = ""
    severity: int = 0
    stats: Stats | None = None

    @model_validator(mode="before")
    @classmethod
    def rename_name(cls, value):
        return {"title": value["name"], **value} if isinstance(value, dict) and "name" in value else value


class ApprovalPolicy(OwnerPolicy):
    def read_only_columns(self, user, table):
        return ["approved"]


async def test_put_pushes_only_changed_and_removed_columns():
    async with open_sync_pair(policy=ApprovalPolicy("owner")) as p:
        await p.server_todos.put("a", make_row(title="milk", approved=True, done=False, flag=1, obsolete=1))
        await p.client.sync()
        await p.server_todos.update("a", {"done": True})
        await p.todos.put("a", make_row(title="tea", approved=True, done=False, flag=True))
        await p.client.sync()
        assert repr(await read_rows(p.server_todos)) == repr(
            {"a": make_row(title="tea", approved=True, done=True, flag=True)}
        )


async def test_typed_put_pushes_a_migrated_field_and_no_filled_in_default():
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(name="milk"))
        await p.client.sync()
        await p.server_todos.update("a", {"severity": 5})
        todos = p.client.collection("todos", Todo)
        await todos.put("a", (await todos.get("a")).value.model_copy(update={"stats": Stats(views=1)}))
        await p.client.sync()
        assert await read_rows(p.server_todos) == {
            "a": make_row(title="milk", severity=5, stats={"label": "", "views": 1})
        }


async def test_nested_changes_apply_to_the_servers_value_of_the_column():
    async with open_sync_pair(Table("todos", journal=True)) as p:
        await p.server_todos.put("a", make_row(stats={"views": 1, "old": 1}))
        await (other := await p.open_other_client()).sync()
        await p.client.sync()
        await p.server_todos.update("a", {"stats.views": Increment(10), "stats.theirs": True})
        changes = {"views": Increment(1), "old": Unset(), "tags": ArrayUnion("x"), "label": "new", "at": CommitTime()}
        local = await p.todos.update("a", {f"stats.{name}": change for name, change in changes.items()})
        await p.client.sync()
        stats = {"views": 12, "theirs": True, "tags": ["x"], "label": "new", "at": local.value["stats"]["at"]}
        assert await read_rows(p.server_todos) == await read_rows(p.todos) == {"a": make_row(stats=stats)}
        await other.sync()
        assert [overwrite.column for overwrite in await other.overwrites()] == ["stats"]


@pytest.mark.parametrize(("changes", "views"), [({}, 7), ({"stats.views": Increment(1)}, 8)])
async def test_typed_nested_change_keeps_another_devices_change_to_the_column(changes, views):
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(stats={"label": "", "views": 0}))
        await p.client.sync()
        await p.server_todos.update("a", {"stats.views": 7})
        await p.client.collection("todos", Todo).update("a", {"stats.label": "new", **changes})
        await p.client.sync()
        assert await read_rows(p.server_todos) == {
            "a": make_row(title="", severity=0, stats={"label": "new", "views": views})
        }


async def test_nested_change_that_the_model_extends_is_rejected_if_its_column_changed():
    class CountedStats(Stats):
        length: int = 0

        @model_validator(mode="after")
        def derive_length(self):
            self.length = len(self.label)
            return self

    class CountedTodo(Todo):
        stats: CountedStats

    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(stats={"label": ""}))
        await p.client.sync()
        await p.server_todos.update("a", {"stats.views": 7})
        await p.client.collection("todos", CountedTodo).update("a", {"stats.label": "new"})
        await p.client.sync()
        assert [rejection.reason for rejection in await p.client.rejections()] == ["PRECONDITION"]
        assert await read_rows(p.server_todos) == {"a": make_row(stats={"label": "", "views": 7})}


async def test_nested_assignment_is_unsupported_in_an_hlc_table():
    async with open_sync_pair(Table("todos", conflict="hlc")) as p:
        await p.todos.put("a", make_row())
        with pytest.raises(LocalUnsupportedError, match=r"'stats\.label'"):
            await p.todos.update("a", {"stats.label": "new"})
        assert await read_rows(p.todos) == {"a": make_row()}


async def test_malformed_patch_fails_the_request():
    async with open_sync_pair() as p:
        change = {"path": ["n"], "op": "set", "value": 1}
        nested_changes = [{**change, "path": path} for path in ([], "n", [1], ["n"] * 100)]
        nested_changes += [{"path": ["n"], "op": "patch", "changes": []}, {**change, "value": {1: 2}}, 1]
        for transform in change, *[{"op": "patch", "changes": [nested]} for nested in nested_changes]:
            mutation = {"mutation_id": str(uuid4()), "table": "todos", "pk": "a", "op": "update", "columns": {}}
            batch = {"atomic": False, "mutations": [{**mutation, "transforms": {"stats": transform}}]}
            with pytest.raises(RefusedRequestError):
                await p.remote.push({"schema_version": 1, "batch": batch})
