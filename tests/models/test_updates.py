"""Typed writes store what a read through the model gives, and keep the fields that the model does not know."""

import dataclasses
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    create_model,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from feltdb_async import (
    ArrayRemove,
    ArrayUnion,
    Increment,
    InvalidRequestError,
    UniqueViolationError,
    Unset,
    open_db,
)

pytestmark = pytest.mark.anyio

Lowercase = Annotated[str, AfterValidator(str.lower)]


@pytest.fixture
def anyio_backend():
    """Models do no I/O. test_invariant.py covers the backends, the clients and both event loops."""
    return "asyncio"


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        yield db


async def get_stored(db):
    return (await db.collection("items").get("a")).value


async def update_stored(db, model, stored, changes):
    """Store `stored` without a model, apply `changes` through `model`, and return what is then stored."""
    if stored is not None:
        await db.collection("items").put("a", stored)
    items = db.collection("items", model)
    assert (await items.upsert("a", changes)).value == (await items.get("a")).value
    return await get_stored(db)


# Renamed fields


def copy_old_key(fields):
    return {"stock": fields["units"], **fields} if "units" in fields else fields


def move_old_key(fields):
    if "units" in fields:
        fields["stock"] = fields.pop("units")
    return fields


def override_with_old_key(fields):
    return {**fields, "stock": fields["units"]} if "units" in fields else fields


def create_renamed_model(migrate, default=...):
    class Product(BaseModel):
        name: str
        stock: int = Field(default)
        sold: int

        _migrate = model_validator(mode="before")(staticmethod(migrate))

    return Product


@pytest.mark.parametrize("default", [..., 7])
@pytest.mark.parametrize("migrate", [copy_old_key, move_old_key, override_with_old_key])
@pytest.mark.parametrize(("change", "expected"), [(Increment(-3), 37), (2, 2)])
@pytest.mark.parametrize("missing", [None, "name", "sold"])
async def test_update_starts_from_renamed_field(db, migrate, default, change, expected, missing):
    stored = {name: field for name, field in {"name": "lamp", "units": 40, "sold": 0}.items() if name != missing}
    changes = {"stock": change, "name": "lamp", "sold": Increment(1)}
    actual = await update_stored(db, create_renamed_model(migrate, default), stored | {"aisle": 4}, changes)
    # The old key stays only where it does not override the new one.
    old_key = {"units": 40} if migrate is copy_old_key else {}
    assert actual == {"name": "lamp", "stock": expected, "sold": 1, "aisle": 4} | old_key


async def test_forbidden_field_is_rejected_instead_of_removed(db):
    class Product(create_renamed_model(move_old_key), extra="forbid"):
        pass

    stored = {"name": "lamp", "units": 40, "sold": 0, "aisle": 4}
    with pytest.raises(InvalidRequestError, match="aisle"):
        await update_stored(db, Product, stored, {"stock": Increment(1)})
    assert await get_stored(db) == stored


async def test_array_transforms_start_from_migrated_type(db):
    class Post(BaseModel):
        tags: Annotated[set[Lowercase], BeforeValidator(lambda tags: tags.split() if type(tags) is str else tags)]

    assert await update_stored(db, Post, {"tags": "Z m"}, {"tags": ArrayUnion("A", "M")}) == {"tags": ["a", "m", "z"]}
    assert await update_stored(db, Post, {"tags": "Z m"}, {"tags": ArrayRemove("z")}) == {"tags": ["m"]}


async def test_before_validator_may_return_renamed_field_under_alias(db):
    class Product(BaseModel, alias_generator=to_camel):
        stock_count: int = 0

        @model_validator(mode="before")
        @classmethod
        def migrate(cls, fields):
            return {"stockCount": fields["units"], **fields} if "units" in fields else fields

    changes = {"stock_count": Increment(1)}
    assert await update_stored(db, Product, {"units": 40}, changes) == {"stock_count": 41, "units": 40}
    assert await update_stored(db, Product, None, changes) == {"stock_count": 42, "units": 40}


# Derived fields


class AfterValidatorSlug(BaseModel):
    title: str
    slug: str = ""

    @model_validator(mode="after")
    def derive_slug(self):
        self.slug = self.title.lower()
        return self


class BeforeValidatorSlug(BaseModel):
    title: str
    slug: str

    @model_validator(mode="before")
    @classmethod
    def derive_slug(cls, fields):
        return {**fields, "slug": fields["title"].lower()}


class FieldValidatorSlug(BaseModel):
    title: str
    slug: str = Field("", validate_default=True)

    @field_validator("slug")
    @classmethod
    def derive_slug(cls, slug, info):
        return info.data["title"].lower()


@dataclasses.dataclass
class DataclassSlug:
    title: str
    slug: str = dataclasses.field(init=False)

    def __post_init__(self):
        self.slug = self.title.lower()


@pytest.mark.parametrize("model", [AfterValidatorSlug, BeforeValidatorSlug, FieldValidatorSlug, DataclassSlug])
async def test_derived_field_is_stored_indexed_and_unique(db, model):
    pages = db.collection("items", model)
    await pages.create_index("slug", unique=True)
    await pages.put("a", model(title="Home"))
    await pages.upsert("b", {"title": "Help"})

    with pytest.raises(UniqueViolationError):
        await pages.update("a", {"title": "HELP"})
    await pages.update("a", {"title": "News"})
    assert await get_stored(db) == {"title": "News", "slug": "news"}
    assert [await pages.count({"slug": slug}) for slug in ("home", "help", "news")] == [0, 1, 1]


async def test_default_of_new_record_depends_on_changes(db):
    class Quota(BaseModel):
        total: int = 0
        left: int = Field(default_factory=lambda fields: fields["total"])

    assert await update_stored(db, Quota, None, {"total": 10, "left": Increment(-1)}) == {"total": 10, "left": 9}


async def test_upsert_increments_required_and_defaulted_fields_together(db):
    class Quota(BaseModel):
        used: int
        left: int = Field(10, ge=0)

    changes = {"used": Increment(1), "left": Increment(-1)}
    assert await update_stored(db, Quota, None, changes) == {"used": 1, "left": 9}


# Validators that use `info`, and validators of the whole input


def normalize_by_field_name(value, info):
    return {"code": str.upper, "tags": str.lower}[info.field_name](value)


class Coupon(BaseModel):
    code: Annotated[str, AfterValidator(normalize_by_field_name)]
    tags: list[Annotated[str, AfterValidator(normalize_by_field_name)]] = []
    cents: int = 0

    @field_validator("cents", mode="before")
    @classmethod
    def parse_amount(cls, value, info):
        return int(Decimal(value) * 100) if info.field_name == "cents" and type(value) is str else value


@pytest.mark.parametrize("amount", ["2", "2.00"])
async def test_field_validators_receive_field_name(db, amount):
    changes = {"code": "spring", "tags": ArrayUnion("SALE", "New"), "cents": amount}
    actual = await update_stored(db, Coupon, {"code": "A", "tags": ["sale"]}, changes)
    assert actual == {"code": "SPRING", "tags": ["sale", "new"], "cents": 200}


async def test_model_before_validator_converts_changes_as_in_constructor(db):
    class Parcel(BaseModel):
        grams: int
        count: int = Field(1, strict=True)

        @model_validator(mode="before")
        @classmethod
        def parse_weight(cls, fields):
            grams = fields["grams"]
            return {**fields, "grams": int(grams.removesuffix(" kg")) * 1000} if type(grams) is str else fields

    assert await update_stored(db, Parcel, {"grams": 1}, {"grams": "2 kg"}) == {"grams": 2000, "count": 1}
    for changes in ({"grams": None}, {"count": "2"}):
        with pytest.raises(InvalidRequestError, match=next(iter(changes))):
            await db.collection("items", Parcel).update("a", changes)


# Aliases


class Limit(BaseModel, alias_generator=to_camel):
    grace_period: timedelta = timedelta(0)
    max_count: int = 0


class Tenant(BaseModel, alias_generator=to_camel):
    display_name: str
    main_limit: Limit = Limit()
    other_limits: list[Limit] = []


CAMEL_TENANT = {
    "displayName": "Acme",
    "mainLimit": {"maxCount": 5, "gracePeriod": Decimal(3)},
    "otherLimits": [{"maxCount": 6, "note": "retained"}],
}


@pytest.mark.parametrize("is_valid", [True, False])
async def test_aliases_are_read_at_any_depth_and_stored_as_names(db, is_valid):
    tenants = db.collection("items", Tenant)
    await db.collection("items").put("a", CAMEL_TENANT)
    assert (await tenants.get("a")).value == Tenant.model_validate(CAMEL_TENANT)

    stored = CAMEL_TENANT if is_valid else CAMEL_TENANT | {"displayName": None}
    changes = {"display_name": "Apex", "main_limit.max_count": Increment(1), "other_limits.0.max_count": Increment(1)}
    assert await update_stored(db, Tenant, stored, changes) == {
        "display_name": "Apex",
        "main_limit": {"grace_period": 3, "max_count": 6},
        "other_limits": [{"grace_period": 0, "max_count": 7, "note": "retained"}],
    }


@pytest.mark.parametrize("extra", ["ignore", "allow", "forbid"])
async def test_name_takes_precedence_over_alias(db, extra):
    class Player(BaseModel, extra=extra):
        score: int = Field(0, validation_alias=AliasChoices("points", "total"))
        rank: int = Field(0, validation_alias=AliasPath("ranks", 0))

    assert await update_stored(db, Player, {"total": 2, "points": 1}, {}) == {"score": 1, "rank": 0}
    actual = await update_stored(db, Player, {"points": 1, "score": 3, "ranks": [4, 5]}, {"rank": Increment(5)})
    assert actual == {"score": 3, "rank": 9, "ranks": [4, 5]}


async def test_alias_that_is_another_name_is_not_used(db):
    class Swapped(BaseModel):
        left: int = Field(0, alias="right")
        right: int = Field(0, alias="left")

    class Aliased(BaseModel):
        size: int = Field(alias="length")

    class Named(BaseModel):
        length: int

    class Holder(BaseModel):
        item: Aliased | Named

    assert await update_stored(db, Swapped, {"left": 1}, {}) == {"left": 1, "right": 0}
    assert await update_stored(db, Holder, {"item": {"length": 1}}, {}) == {"item": {"length": 1}}


class InitLimit(BaseModel):
    max_count: int = Field(0, alias="maxCount")
    rank: int = Field(0, validation_alias=AliasPath("ranks", 0))
    inner: Limit = Limit()

    def __init__(self, **fields):
        super().__init__(**fields)


class NamedInit(BaseModel):
    max_count: int = Field(0, alias="maxCount")

    def __init__(self, max_count=0):
        super().__init__(maxCount=max_count)


async def test_model_with_custom_init_and_aliases_round_trips(db):
    class Holder(BaseModel):
        limits: list[InitLimit]
        named: NamedInit

    limit = InitLimit(maxCount=1, ranks=[2], inner=Limit(maxCount=3))
    stored = {"max_count": 1, "rank": 2, "inner": {"grace_period": 0, "max_count": 3}}
    assert (await db.collection("items", InitLimit).put("a", limit)).value == limit
    assert await update_stored(db, InitLimit, None, {"max_count": 9}) == stored | {"max_count": 9}

    holder = Holder(limits=[limit], named=NamedInit(4))
    assert (await db.collection("items", Holder).put("a", holder)).value == holder
    actual = await update_stored(db, Holder, None, {"limits": ArrayUnion(stored | {"rank": 7})})
    assert actual == {"limits": [stored, stored | {"rank": 7}], "named": {"max_count": 4}}


# Defaults that pydantic does not validate


class Color(Enum):
    RED = "red"


def append_sibling(value, info):
    return value.removesuffix(info.data["name"]) + info.data["name"]


@pytest.mark.parametrize(
    ("annotation", "default", "stored"),
    [
        (Annotated[str | None, AfterValidator(str.lower)], None, {"it": None}),
        (Annotated[str | None, AfterValidator(lambda text: text or "empty")], None, {"it": None}),
        (Annotated[str | None, AfterValidator(append_sibling)], None, {"it": None}),
        (Lowercase, "ABC", {"it": "ABC"}),
        (str, None, {"it": None}),
        (Limit, None, {"it": None}),
        (int, Field(0, ge=1), {"it": 0}),
        (list[int], Field(default_factory=list, min_length=1), {"it": []}),
        (datetime, datetime.min, {}),
        (int | pydantic.MISSING, pydantic.MISSING, {}),
    ],
)
async def test_default_that_does_not_validate_round_trips(db, annotation, default, stored):
    model = create_model("Item", name=(str, ...), it=(annotation, default))
    holder = create_model("Holder", items=(list[model], ...))

    assert (await db.collection("items", model).put("a", model(name="x"))).value == model(name="x")
    assert await update_stored(db, model, None, {"name": "y"}) == {"name": "y", **stored}
    assert (await db.collection("items", model).get("a")).value == model(name="y")
    actual = await update_stored(db, holder, {"items": [{"name": "x"}]}, {"items": ArrayUnion(model(name="y"))})
    assert actual == {"items": [{"name": "x", **stored}, {"name": "y", **stored}]}


@pytest.mark.parametrize(
    ("annotation", "default", "expected"),
    [
        (HttpUrl, "https://example.com", HttpUrl("https://example.com/")),
        (HttpUrl, Field(default_factory=lambda: "https://example.com"), HttpUrl("https://example.com/")),
        (Path, "logs", Path("logs")),
        (Color, "red", Color.RED),
        (timedelta, 5, timedelta(seconds=5)),
        (Limit, {}, Limit()),
    ],
)
async def test_default_of_another_type_is_converted(db, annotation, default, expected):
    model = create_model("Item", it=(annotation, default))
    items = db.collection("items", model)
    await items.put("default", model())
    await items.put("explicit", model(it=expected))
    await items.upsert("upserted", {})
    assert [record.value.it for record in (await items.query({"it": expected})).records] == [expected] * 3


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
async def test_dataclass_defaults_round_trip(db, decorate):
    @decorate
    class Site:
        url: HttpUrl = "https://example.com"
        owner: str = None

    assert (await db.collection("items", Site).put("a", Site())).value == Site(HttpUrl("https://example.com/"))


async def test_changed_field_is_validated_even_if_it_equals_default(db):
    class Seat(BaseModel):
        row: int = Field(0, ge=1)

    class Booking(BaseModel):
        seats: list[Seat]

    bookings = db.collection("items", Booking)
    await bookings.put("a", Booking(seats=[Seat(row=1), Seat()]))
    for change in (0, Increment(-1)):
        with pytest.raises(InvalidRequestError, match="row"):
            await bookings.update("a", {"seats.0.row": change})
    assert await update_stored(db, Booking, None, {"seats.0.row": 2}) == {"seats": [{"row": 2}, {"row": 0}]}
    assert await update_stored(db, Booking, None, {"seats.0.row": Unset()}) == {"seats": [{"row": 0}, {"row": 0}]}


async def test_check_across_fields_applies_to_field_that_equals_default(db):
    class Range(BaseModel):
        low: int = 0
        high: int = 10

        @field_validator("high")
        @classmethod
        def check_order(cls, high, info):
            if high < info.data["low"]:
                raise ValueError("high is below low")
            return high

    ranges = db.collection("items", Range)
    await ranges.put("a", Range())
    with pytest.raises(InvalidRequestError, match="high is below low"):
        await ranges.update("a", {"low": Increment(11)})
    assert (await ranges.put("a", Range(low=11))).value == Range(low=11)


# Nested paths and unknown fields


class Line(BaseModel):
    sku: Lowercase
    quantity: int = 1


class Cart(BaseModel):
    lines: Annotated[list[Line], AfterValidator(lambda lines: sorted(lines, key=lambda line: line.sku))] = []
    saved: dict[str, Limit] = {}
    gift: Line | None = None
    featured: Line = Line(sku="tea", quantity=5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [("b", 1, "B"), ("c", 1, "C")]),
        ({"lines": ArrayUnion(Line(sku="a"), Line(sku="b"))}, [("a", 1, None), ("b", 1, "B"), ("c", 1, "C")]),
        ({"lines": ArrayRemove(Line(sku="b"))}, [("c", 1, "C")]),
        ({"lines.quantity": Increment(2)}, [("b", 3, "B"), ("c", 3, "C")]),
        ({"lines.0.sku": "Z"}, [("c", 1, "C"), ("z", 1, "B")]),
        ({"lines.-1": Line(sku="c")}, [("b", 1, "B"), ("c", 1, None)]),
        ({"lines": [Line(sku="b")]}, [("b", 1, None)]),
    ],
)
async def test_unknown_fields_stay_with_their_list_elements(db, changes, expected):
    stored = {"lines": [{"sku": "c", "note": "C"}, {"sku": "B", "note": "B"}]}
    lines = (await update_stored(db, Cart, stored, changes))["lines"]
    assert [(line["sku"], line["quantity"], line.get("note")) for line in lines] == expected


async def test_unknown_fields_keep_their_order_among_elements_that_become_equal(db):
    stored = {"lines": [{"sku": "A", "note": "first"}, {"sku": "a", "note": "second"}]}
    lines = (await update_stored(db, Cart, stored, {"lines.0.quantity": 7}))["lines"]
    assert [(line["quantity"], line["note"]) for line in lines] == [(7, "first"), (1, "second")]


@pytest.mark.parametrize("changes", [{}, {"address.city": "Bonn"}])
async def test_unknown_fields_move_with_their_renamed_parent(db, changes):
    class Address(BaseModel):
        city: str

    class Customer(BaseModel):
        address: Address

        @model_validator(mode="before")
        @classmethod
        def migrate(cls, fields):
            if "location" in fields:
                fields["address"] = fields.pop("location")
            return fields

    actual = await update_stored(db, Customer, {"location": {"city": "Ulm", "zip": 89073}}, changes)
    assert actual["address"] == {"city": changes.get("address.city", "Ulm"), "zip": 89073}


@pytest.mark.parametrize("stored", [None, {"unknown": 1}])
async def test_nested_change_starts_from_defaults(db, stored):
    changes = {"featured.quantity": Increment(1), "gift.quantity": Increment(1), "gift.sku": "MUG"}
    actual = await update_stored(db, Cart, stored, changes | {("saved", "a.b", "grace_period"): timedelta(seconds=2)})
    assert actual == {
        "lines": [],
        "saved": {"a.b": {"grace_period": 2, "max_count": 0}},
        "gift": {"sku": "mug", "quantity": 2},
        "featured": {"sku": "tea", "quantity": 6},
    } | (stored or {})


async def test_unknown_field_is_preserved_if_default_reads_as_another_number_type(db):
    model = create_model("Item", price=(Decimal, 0), ratio=(float, 1))
    actual = await update_stored(db, model, {"price": Decimal(5), "unknown": 1}, {"price": Unset(), "ratio": Unset()})
    assert actual == {"price": 0, "ratio": 1, "unknown": 1}


async def test_change_to_field_of_another_union_member_is_rejected(db):
    class Card(BaseModel):
        kind: Literal["card"]
        digits: str

    class Cash(BaseModel):
        kind: Literal["cash"]

    class Sale(BaseModel):
        payment: Card | Cash = Field(discriminator="kind")

    with pytest.raises(InvalidRequestError, match="'digits' is not a field"):
        await update_stored(db, Sale, {"payment": {"kind": "cash"}}, {"payment.digits": "1234"})
    actual = await update_stored(db, Sale, None, {"payment.kind": "card", "payment.digits": "1234"})
    assert actual == {"payment": {"kind": "card", "digits": "1234"}}


# Transaction ids


class Tag(BaseModel):
    text: str
    key: UUID = Field(default_factory=uuid4)


class Photo(BaseModel):
    model_config = ConfigDict(extra="forbid")
    cover: Tag | None = None
    tags: list[Tag] = []
    key: UUID = Field(default_factory=uuid4)


async def test_retry_with_generated_defaults_is_duplicate(db):
    photos = db.collection("items", Photo)
    changes = {"cover": {"text": "sea"}, "tags": ArrayUnion({"text": "sky"})}
    first, second = [await photos.upsert("a", changes, transaction_id="once") for _ in range(2)]
    assert first == second == await photos.get("a")


async def test_transact_commits_generated_defaults_that_it_read(db):
    photos = db.collection("items", Photo)

    async def create_photo(tx):
        tx.upsert(photos, "a", {"cover.text": "sea"})
        return (await tx.get(photos, "a")).value

    assert await db.transact(create_photo) == (await photos.get("a")).value


async def test_digest_covers_each_change_as_validated_in_isolation(db):
    """Idempotency records store this digest: field validators apply, with neither `info.field_name` nor `info.data`."""

    class Member(BaseModel):
        name: Lowercase
        code: Annotated[str, AfterValidator(lambda text, info: text.upper() if info.field_name else text.strip())]
        suffixed: Annotated[Lowercase, AfterValidator(append_sibling)]
        trial: timedelta = timedelta(0)

    digested = {"name": "ada", "code": "x", "suffixed": "s", "trial": Increment(Decimal("2.000000"))}
    given = {"name": "ADA", "code": " x", "suffixed": "S", "trial": Increment(timedelta(seconds=2))}
    await db.collection("items").upsert("a", digested, transaction_id="once")
    async with db.transaction("once") as tx:
        tx.upsert(db.collection("items", Member), "a", given)
    assert tx.result.duplicate
    assert await update_stored(db, Member, None, given) == {"name": "ada", "code": " X", "suffixed": "sada", "trial": 4}
