"""After any typed write, what is stored, indexed and returned is what a read through the model gives.

Each seed builds a model and a sequence of writes. The expected record comes from pydantic and plain Python alone.
"""

import random
from copy import deepcopy
from typing import Annotated

import pytest
from pydantic import AfterValidator, ConfigDict, Field, ValidationError, create_model, model_validator
from pydantic.alias_generators import to_camel

from feltdb_async import ArrayRemove, ArrayUnion, Increment, InvalidRequestError, Unset, open_db
from tests.support.server_process import serve_in_task
from tests.support.stores import ALL_KINDS, make_store_spec
from tests.support.sync_pair import open_sync_pair

pytestmark = pytest.mark.anyio

WORDS = ["Ash", "ash", "BAY", "elm", "Fir"]
INDEXED_FIELDS = ["unit_count", "name_key", "main_part.part_size"]
WRITE_COUNT = 20


def lower_unless_label(text, info):
    return text if info.field_name == "note_label" else text.lower()


def create_random_model(generator):
    config = ConfigDict(alias_generator=generator.choice([None, to_camel]))
    text = generator.choice([str, Annotated[str, AfterValidator(lower_unless_label)]])
    moves_old_key, derivation = generator.random() < 0.5, generator.choice(["before", "after", "field"])

    def migrate(cls, fields):
        fields = dict(fields)
        if "legacy_count" in fields and (moves_old_key or "unit_count" not in fields):
            fields["unit_count"] = fields.pop("legacy_count")
        if derivation == "before" and (name := fields.get("full_name", fields.get("fullName"))):
            fields["name_key"] = name.upper()
        return fields

    def derive_after(self):
        self.total_size = self.main_part.part_size + sum(part.part_size for part in self.spare_parts)
        if derivation == "after":
            self.name_key = self.full_name.upper()
        return self

    def derive_field(key, info):
        return info.data["full_name"].upper() if derivation == "field" and "full_name" in info.data else key

    part = create_model("Part", __config__=config, part_name=(text, "bolt"), part_size=(int, Field(3, ge=0)))
    return create_model(
        "Item",
        __config__=config,
        __validators__={
            "migrate": model_validator(mode="before")(classmethod(migrate)),
            "derive_after": model_validator(mode="after")(derive_after),
        },
        full_name=(text, ...),
        name_key=(Annotated[str, AfterValidator(derive_field)], Field("", validate_default=True)),
        note_label=(text, "None"),
        unit_count=(int, Field(generator.choice([..., 0, 8]), ge=0)),
        tag_names=(list[text], generator.choice([[], ["elm"]])),
        main_part=(part, Field(default_factory=part)),
        spare_parts=(list[part], []),
        total_size=(int, 0),
    )


def create_old_record(generator, model):
    """Return a record as an import or an older model would have stored it."""
    to_key = generator.choice([str, model.model_config["alias_generator"] or str])

    def create_part():
        return {to_key("part_name"): generator.choice(WORDS), "unknown": generator.randrange(1000)}

    optional = {
        to_key("tag_names"): generator.sample(WORDS, 2),
        to_key("main_part"): create_part(),
        to_key("spare_parts"): [create_part(), create_part()],
        to_key("total_size"): -1,
        "unknown": generator.randrange(1000),
    }
    required = {to_key("full_name"): generator.choice(WORDS), generator.choice(["legacy_count", "unit_count"]): 20}
    return required | {key: value for key, value in optional.items() if generator.random() < 0.6}


def create_changes(generator):
    word, amount = generator.choice(WORDS), generator.randint(-6, 6)
    choices = [
        {"full_name": word},
        {"note_label": generator.choice([word, Unset()])},
        {"unit_count": generator.choice([amount, Increment(amount), Increment(amount)])},
        {"tag_names": generator.choice([ArrayUnion(word.lower()), ArrayRemove(word.lower()), [word], Unset()])},
        generator.choice([{"main_part.part_size": Increment(amount)}, {"main_part.part_name": word}]),
        generator.choice([{"spare_parts.part_size": Increment(amount)}, {"spare_parts": [{"part_name": word}]}]),
    ]
    return {key: change for it in generator.sample(choices, generator.randint(0, 3)) for key, change in it.items()}


def apply_change(fields, path, change):
    name, *rest = path
    if rest:
        for child in fields[name] if type(fields[name]) is list else [fields[name]]:
            apply_change(child, rest, change)
    elif isinstance(change, Unset):
        del fields[name]
    elif isinstance(change, Increment):
        fields[name] += change.amount
    elif isinstance(change, ArrayUnion):
        fields[name] += [item for item in change.items if item not in fields[name]]
    elif isinstance(change, ArrayRemove):
        fields[name] = [item for item in fields[name] if item not in change.items]
    else:
        fields[name] = deepcopy(change)


def compute_expected(model, current, changes):
    """Return the instance that results from applying `changes` to `current`, or None if it is invalid."""
    fields = current.model_dump()
    for key, change in changes.items():
        apply_change(fields, key.split("."), change)
    try:
        return model.model_validate(fields, by_name=True)
    except ValidationError:
        return None


def get_unknown_values(stored):
    def get_field(name, default):
        return stored.get(name, stored.get(to_camel(name), default))

    spare_values = [part["unknown"] for part in get_field("spare_parts", []) if "unknown" in part]
    return {"root": stored.get("unknown"), "main": get_field("main_part", {}).get("unknown"), "spare": spare_values}


def remove_unknown_fields(value):
    if type(value) is dict:
        return {key: remove_unknown_fields(it) for key, it in value.items() if key not in ("unknown", "legacy_count")}
    return [remove_unknown_fields(it) for it in value] if type(value) is list else value


async def write_changes(handle, items, method, changes, transaction_id):
    """Apply `changes` to the record "a", and return the resulting value."""
    if method == "transaction":
        async with handle.transaction(transaction_id) as tx:
            tx.update(items, "a", changes)
        return (await items.get("a")).value
    if method == "transact":

        async def update_and_get(tx):
            tx.update(items, "a", changes)
            return (await tx.get(items, "a")).value

        return await handle.transact(update_and_get)
    return (await getattr(items, method)("a", changes, transaction_id=transaction_id)).value


async def check_random_writes(db, seed):
    generator = random.Random(seed)
    model = create_random_model(generator)
    items, untyped = db.collection(f"items{seed}", model), db.collection(f"items{seed}")
    for field in INDEXED_FIELDS:
        await items.create_index(field)

    for step in range(WRITE_COUNT):
        if step % 4 == 0:
            old_record = create_old_record(generator, model)
            await untyped.put("a", old_record)
            current, unknown = model.model_validate(old_record, by_name=True), get_unknown_values(old_record)
            assert (await items.get("a")).value == current
        changes, method = create_changes(generator), generator.choice(["update", "upsert", "transaction", "transact"])
        transaction_id = generator.choice([None, f"{seed}-{step}"])
        expected, before = compute_expected(model, current, changes), await untyped.get("a")
        if expected is None:
            with pytest.raises(InvalidRequestError, match="greater than or equal to 0"):
                await write_changes(db, items, method, changes, transaction_id)
            assert await untyped.get("a") == before
            continue

        for _ in range(2 if transaction_id and method != "transact" else 1):
            assert await write_changes(db, items, method, changes, transaction_id) == expected, changes
        current, stored = expected, await untyped.get("a")
        if "spare_parts" in changes:
            unknown["spare"] = []
        assert stored.version == before.version + 1
        assert remove_unknown_fields(stored.value) == expected.model_dump(), changes
        assert get_unknown_values(stored.value) == unknown, changes
        operands = [expected.unit_count, expected.name_key, expected.main_part.part_size]
        for field, operand in zip(INDEXED_FIELDS, operands, strict=True):
            page = await items.query({field: operand})
            assert (page.plan.index.fields, [it.value for it in page.records]) == ((field,), [expected])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(12))
async def test_random_writes_match_pydantic(seed):
    async with open_db("memory://") as db:
        await check_random_writes(db, seed)


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_random_writes_on_each_backend(kind, tmp_path):
    async with make_store_spec(kind, tmp_path).open() as db:
        await check_random_writes(db, 100 + ALL_KINDS.index(kind))
        await db.verify()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_random_writes_through_remote_client():
    async with open_db("memory://") as db, serve_in_task(db) as server, server.connect() as remote:
        for seed in (200, 201):
            await check_random_writes(remote, seed)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(300, 306))
async def test_random_writes_on_sync_client_reach_server(seed):
    generator = random.Random(seed)
    model = create_random_model(generator)
    async with open_sync_pair() as peers:
        items = peers.client.collection("todos", model)
        for step in range(WRITE_COUNT):
            if step % 4 == 0:
                old_record = create_old_record(generator, model) | {"owner": "ada"}
                await peers.server_todos.put("a", old_record)
                await peers.client.sync()
                current = model.model_validate(old_record, by_name=True)
            changes = create_changes(generator)
            if expected := compute_expected(model, current, changes):
                method = generator.choice(["update", "upsert", "transaction"])
                assert await write_changes(peers.client, items, method, changes, None) == expected, changes
                current = expected
            if step % 4 == 3:
                local = (await peers.todos.get("a")).value
                await peers.client.sync()
                assert (await peers.server_todos.get("a")).value == local
                assert (await peers.server.db.collection("todos", model).get("a")).value == current
                assert local.get("unknown") == old_record.get("unknown")
