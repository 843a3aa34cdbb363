"""A typed update pushes what the caller wrote and what the model derived from it, and overwrites nothing else."""

from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, model_validator

from feltdb_async import ArrayUnion, Increment
from feltdb_async.sync import OwnerPolicy, Table
from tests.support.sync_pair import make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio


class Estimate(BaseModel):
    hours: int = 8
    rate: int = 10
    notes: set[str] = set()
    is_large: bool = False

    @model_validator(mode="after")
    def derive_is_large(self):
        self.is_large = self.hours > 20
        return self


class Ticket(BaseModel):
    owner: str
    title: str = ""
    title_key: str = ""
    priority: int = Field(3, alias="Priority")
    views: int = 0
    labels: set[str] = set()
    estimate: Estimate = Estimate()

    @model_validator(mode="before")
    @classmethod
    def migrate(cls, fields):
        if "heading" in fields:
            fields["title"], priority = fields.pop("heading").split("!")
            fields["priority"] = int(priority)
        return fields

    @model_validator(mode="after")
    def derive_title_key(self):
        self.title_key = self.title.lower()
        return self


DEFAULTS = {
    "title": "",
    "title_key": "",
    "priority": 3,
    "views": 0,
    "labels": [],
    "estimate": {"hours": 8, "rate": 10, "notes": [], "is_large": False},
}


async def update_on_two_devices(stored, first_changes, second_changes, model=Ticket, conflict="arrival"):
    """Apply each dict of changes on its own offline device, sync the devices in order, and return the server's row."""
    async with open_sync_pair(Table("todos", conflict=conflict)) as pair:
        if stored is not None:
            await pair.server_todos.put("a", stored)
        clients = [pair.client, await pair.open_other_client()]
        for client, changes in zip(clients, (first_changes, second_changes), strict=True):
            await client.sync()
            await client.collection("todos", model).upsert("a", changes)
        for client in clients:
            await client.sync()
        return (await pair.server_todos.get("a")).value


@pytest.mark.parametrize("stored", [None, make_row(), make_row(Priority=1)])
@pytest.mark.parametrize("conflict", ["arrival", "hlc"])
async def test_derived_field_is_pushed_and_default_overwrites_nothing(stored, conflict):
    actual = await update_on_two_devices(stored, make_row(priority=9), make_row(title="Leak"), conflict=conflict)
    assert actual == DEFAULTS | (stored or {}) | make_row(priority=9, title="Leak", title_key="leak")


async def test_written_value_is_pushed_even_if_it_equals_default():
    assert await update_on_two_devices(make_row(), {"priority": 9}, {"priority": 3}) == DEFAULTS | make_row(priority=3)


async def test_transforms_of_two_devices_combine():
    changes = [{"views": Increment(1), "labels": ArrayUnion(label)} for label in "ba"]
    actual = await update_on_two_devices(make_row(labels=["c"]), *changes)
    assert (actual["views"], sorted(actual["labels"])) == (2, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("stored", "expected"), [(make_row(), 4), (make_row(Priority=7), 8), (make_row(heading="Leak!5"), 6)]
)
async def test_transform_starts_from_value_that_model_reads(stored, expected):
    async with open_sync_pair() as pair:
        await pair.server_todos.put("a", stored)
        await pair.client.sync()
        tickets = pair.client.collection("todos", Ticket)
        await tickets.update("a", {"views": 1})
        assert (await tickets.update("a", {"priority": Increment(1)})).value.priority == expected
        await pair.client.sync()
        assert (await pair.server_todos.get("a")).value["priority"] == expected


async def test_nested_changes_of_two_devices_combine():
    first = {"estimate.rate": 50, "estimate.hours": Increment(1)}
    second = {"estimate.hours": Increment(1), "estimate.notes": ArrayUnion("a")}
    actual = await update_on_two_devices(make_row(estimate={"hours": 1, "notes": ["b"]}), first, second)
    assert actual == DEFAULTS | make_row(estimate={"hours": 3, "rate": 50, "notes": ["b", "a"]})


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(make_row(), (9, False)), (make_row(estimate={}), (9, False)), (make_row(estimate={"hours": 20}), (21, True))],
)
async def test_nested_transform_starts_from_default_and_pushes_derived_field(stored, expected):
    actual = await update_on_two_devices(stored, {"estimate.hours": Increment(1)}, {"views": 1})
    assert (actual["estimate"]["hours"], actual["estimate"].get("is_large")) == expected


async def test_migration_is_pushed_if_old_key_would_override_change():
    actual = await update_on_two_devices(make_row(heading="Leak!5"), {"views": 2}, {"title": "Drip"})
    assert actual == DEFAULTS | make_row(title="Drip", title_key="drip", priority=5, views=2)


async def test_generated_default_of_new_row_is_pushed():
    class Keyed(BaseModel):
        owner: str
        key: UUID = Field(default_factory=uuid4)

    async with open_sync_pair() as pair:
        created = await pair.client.collection("todos", Keyed).upsert("a", make_row())
        await pair.client.sync()
        assert (await pair.server_todos.get("a")).value == make_row(key=created.value.key)


async def test_generated_default_does_not_overwrite_value_of_other_device():
    class Keyed(BaseModel):
        owner: str
        key: UUID = Field(default_factory=uuid4)

    key = uuid4()
    assert await update_on_two_devices(None, make_row(key=key), make_row(), Keyed) == make_row(key=key)


@pytest.mark.parametrize(("stored", "start"), [(None, 3), (make_row(), 3), (make_row(Priority=7), 7)])
async def test_transforms_that_start_from_filled_in_field_combine(stored, start):
    first, second = [make_row(priority=Increment(n)) | {"estimate.hours": Increment(n)} for n in (1, 2)]
    actual = await update_on_two_devices(stored, first, second)
    assert (actual["priority"], actual["estimate"]["hours"]) == (start + 3, 11)


async def test_unions_combine_although_stored_elements_lack_defaults():
    class Project(BaseModel):
        owner: str
        estimates: list[Estimate]

    changes = [{"estimates": ArrayUnion(Estimate(hours=hours))} for hours in (2, 3)]
    actual = await update_on_two_devices(make_row(estimates=[{"hours": 1}]), *changes, Project)
    assert [estimate["hours"] for estimate in actual["estimates"]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("concurrent_changes", "level", "reasons"), [({}, 10, []), ({"level": 1}, 1, ["PRECONDITION"])]
)
@pytest.mark.parametrize("stored", [make_row(), make_row(level=8)])
async def test_clamped_transform_is_rejected_if_its_field_changed(stored, concurrent_changes, level, reasons):
    class Gauge(BaseModel):
        owner: str
        level: Annotated[int, AfterValidator(lambda level: min(level, 10))] = 8

    async with open_sync_pair() as pair:
        await pair.server_todos.put("a", stored)
        await pair.client.sync()
        await pair.server_todos.update("a", concurrent_changes)
        await pair.client.collection("todos", Gauge).update("a", {"level": Increment(5)})
        await pair.client.sync()
        assert await read_rows(pair.server_todos) == await read_rows(pair.todos) == {"a": make_row(level=level)}
        assert [rejection.reason for rejection in await pair.client.rejections()] == reasons


async def test_queries_find_default_after_typed_write():
    async with open_sync_pair() as pair:
        for id in ("updated", "replaced"):
            await pair.server_todos.put(id, make_row())
        await pair.client.sync()
        tickets = pair.client.collection("todos", Ticket)
        await tickets.create_index("priority")
        await tickets.upsert("new", make_row())
        await tickets.update("updated", {})
        await tickets.put("replaced", Ticket(owner="ada"))
        assert await tickets.count({"priority": 3}) == 3
        await pair.client.sync()
        assert await tickets.count({"priority": 3}) == await pair.server_todos.count({"priority": 3}) == 3


async def test_default_does_not_hide_renamed_field_of_row_that_was_not_pulled():
    async with open_sync_pair() as pair:
        await pair.server_todos.put("a", make_row(Priority=7))
        tickets = pair.client.collection("todos", Ticket)
        await tickets.upsert("a", make_row(views=1))
        await pair.client.sync()
        assert (await tickets.get("a")).value.priority == 7


async def test_server_ignores_default_of_column_that_user_cannot_assign():
    class GuardedPolicy(OwnerPolicy):
        def hidden_columns(self, user, table):
            return ["secret"]

        def read_only_columns(self, user, table):
            return ["is_approved"]

    class Post(BaseModel):
        owner: str
        title: str = ""
        secret: str = ""
        is_approved: bool = True
        photo: str = "0" * 64

    async with open_sync_pair(Table("todos", attachments=("photo",)), policy=GuardedPolicy("owner")) as pair:
        await pair.server_todos.put("a", make_row())
        await pair.client.sync()
        await pair.client.collection("todos", Post).update("a", {})
        await pair.client.sync()
        assert await read_rows(pair.server_todos) == await read_rows(pair.todos) == {"a": make_row(title="")}
