import dataclasses
import re
import subprocess
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag, IntEnum
from fractions import Fraction
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasPath,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    PlainSerializer,
    PlainValidator,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel

from feltdb_async import (
    ArrayRemove,
    ArrayUnion,
    CollectionContract,
    ConditionalConflictError,
    Contract,
    ContractViolationError,
    FieldContract,
    IdempotencyConflictError,
    Increment,
    InvalidRequestError,
    Unset,
    open_db,
)

pytestmark = pytest.mark.anyio

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


@pytest.fixture
def anyio_backend():
    """Models do no I/O. The conformance suite covers every backend and both event loops."""
    return "asyncio"


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        yield db


class Role(Enum):
    ADMIN = "admin"
    GUEST = "guest"


class Level(IntEnum):
    LOW = 1


class Rank(Enum):
    FIRST = 1


class Corner(Enum):
    ORIGIN = (0, 0)


class Access(Flag):
    READ = 1
    WRITE = 2


class Address(BaseModel, frozen=True):
    city: str = Field(alias="City")


class Timer(BaseModel):
    kind: Literal[Role.ADMIN] = Role.ADMIN
    amount: timedelta


class Fee(BaseModel):
    kind: Literal[Role.GUEST] = Role.GUEST
    amount: Decimal


class Box[T](BaseModel):
    item: T


class Point(NamedTuple):
    x: int
    role: Role


class Tree(BaseModel):
    age: timedelta
    children: list[Tree] = []


class Code:
    def __init__(self, text):
        self.text = text


def to_code(given):
    return given if isinstance(given, Code) else Code(given)


def split_csv(given):
    return given.split(",") if isinstance(given, str) else given


class User(BaseModel):
    name: Annotated[str, AfterValidator(str.lower)]
    age: int = Field(30, ge=18)
    role: Role = Role.GUEST
    home: Address | None = None
    roles: set[Role] = set()
    balance: Decimal = Decimal(0)
    seen: datetime = NOON
    quota: timedelta = timedelta(0)
    wakes: time = time(7)
    site: HttpUrl | None = None
    scores: dict[int, timedelta] = {}
    notes: dict[str, Any] = {}
    token: SecretStr = SecretStr("")


HOME = Address(City="Oslo")

# The annotation, the constructor's argument, and the stored form.
FIELDS = [
    (Role, Role.ADMIN, "admin"),
    (Level, Level.LOW, 1),
    (Corner, Corner.ORIGIN, [0, 0]),
    (Access, Access.READ | Access.WRITE, 3),
    (Literal[Role.ADMIN], Role.ADMIN, "admin"),
    (Address | None, HOME, {"city": "Oslo"}),
    (Address | None, None, None),
    (int | str, "1", "1"),
    (UUID | str, UUID(int=1), UUID(int=1)),
    (timedelta | int, 5, 5),
    (Timer | Fee, Fee(amount=1), {"kind": "guest", "amount": 1}),
    (Annotated[Fee | Timer, Field(discriminator="kind")], Timer(amount=1), {"kind": "admin", "amount": 1}),
    (tuple[int, Role, timedelta], (1, Role.ADMIN, timedelta(seconds=2)), [1, "admin", 2]),
    (tuple[int, ...], (1, 2), [1, 2]),
    (Point, Point(1, Role.ADMIN), [1, "admin"]),
    (set[str], {"b", "c", "a"}, ["a", "b", "c"]),
    (frozenset[Address], frozenset([HOME]), [{"city": "Oslo"}]),
    (deque[int], deque([1]), [1]),
    (Sequence[timedelta], [timedelta.max], [Decimal("86399999999999.999999")]),
    (dict[int, str], {-1: "a"}, {"-1": "a"}),
    (dict[Rank, Role], {Rank.FIRST: Role.ADMIN}, {"1": "admin"}),
    (dict[date, bool], {date(2024, 1, 2): True}, {"2024-01-02": True}),
    (dict[UUID, int], {UUID(int=0): 1}, {str(UUID(int=0)): 1}),
    (OrderedDict[str, int], OrderedDict(a=1), {"a": 1}),
    (defaultdict[str, list[int]], defaultdict(list, a=[1]), {"a": [1]}),
    (dict[str, Any], {"a": [1, {"b": NOON}]}, {"a": [1, {"b": NOON}]}),
    (SecretStr, SecretStr("hush"), "hush"),
    (SecretBytes, SecretBytes(b"\xff"), b"\xff"),
    (datetime, NOON, NOON),
    (date, date(2024, 1, 2), date(2024, 1, 2)),
    (time, time(7, 5), "07:05:00.000000"),
    (timedelta, timedelta(microseconds=-1), Decimal("-0.000001")),
    (timedelta, timedelta(days=999_999, microseconds=1), Decimal("86399913600.000001")),
    (Decimal, Decimal("1.50"), Decimal("1.50")),
    (int, 2**70, 2**70),
    (bytes, b"\xff\x00", b"\xff\x00"),
    (HttpUrl, HttpUrl("https://example.com"), "https://example.com/"),
    (Path, Path("a"), "a"),
    (IPv4Address, IPv4Address("192.0.2.1"), "192.0.2.1"),
    (re.Pattern, re.compile("a+"), "a+"),
    (Fraction, Fraction(1, 3), "1/3"),
    (Box[Role], Box[Role](item=Role.ADMIN), {"item": "admin"}),
    (RootModel[list[timedelta]], RootModel[list[timedelta]]([timedelta(seconds=1)]), [1]),
    (Tree, Tree(age=1, children=[Tree(age=2)]), {"age": 1, "children": [{"age": 2, "children": []}]}),
    (Annotated[datetime, PlainSerializer(lambda value: f"{value:%Y}")], NOON, NOON),
    (Annotated[list[str], BeforeValidator(split_csv), PlainSerializer(",".join)], ["a", "b"], "a,b"),
    (Base64Bytes, b"/w==", b"/w=="),
    (Json[list[int]], "[1]", "[1]"),
]


async def query_ids(collection, where=None, **options):
    return [record.id for record in (await collection.query(where, **options)).records]


async def round_trip(db, value, model=None):
    """Check that `value` round-trips, and return its stored form."""
    collection = db.collection("things", model or type(value))
    assert (await collection.put("a", value)).value == value
    assert (await collection.get("a")).value == value
    return (await db.collection("things").get("a")).value


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("annotation", "given", "stored"), FIELDS, ids=[str(field[0])[:50] for field in FIELDS])
async def test_put_upsert_where_and_contract_use_same_stored_form(db, annotation, given, stored, strict):
    model = create_model("Thing", __config__=ConfigDict(strict=strict), it=(annotation, ...))
    await db.apply_contract(Contract(1, {"things": CollectionContract.from_model(model)}))
    thing, collection = model(it=given), db.collection("things", model)

    assert await round_trip(db, thing) == {"it": stored}
    assert (await collection.upsert("b", {"it": given})).value == thing
    if annotation != Json[list[int]]:
        given = thing.it
    assert await query_ids(collection, {"it": given}) == ["a", "b"]


async def test_values_that_fail_python_equality_round_trip(db):
    class Odd(BaseModel):
        ratio: float
        at: datetime
        codes: list[Annotated[Code, PlainValidator(to_code), PlainSerializer(lambda it: it.text, when_used="json")]]
        _cache: object = pydantic.PrivateAttr(default_factory=object)

    repeated_hour = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))
    odd = (await db.collection("odd", Odd).put("a", Odd(ratio="nan", at=repeated_hour, codes=["x"]))).value
    assert (str(odd.ratio), odd.at.timestamp(), odd.codes[0].text) == ("nan", repeated_hour.timestamp(), "x")


async def test_output_settings_of_model_do_not_affect_stored_form(db):
    class Login(BaseModel, alias_generator=to_camel, serialize_by_alias=True, extra="forbid", use_enum_values=True):
        user_name: str
        first: int = Field(validation_alias=AliasPath("numbers", 0))
        hashed: str = Field(exclude=True)
        role: Role = Field(Role.GUEST, validate_default=True)

        @computed_field
        @cached_property
        def shout(self) -> str:
            return self.user_name.upper()

        @model_serializer
        def as_text(self):
            return self.user_name

        @model_validator(mode="wrap")
        @classmethod
        def pass_through(cls, given, handler):
            return handler(given)

    login = Login.model_validate({"userName": "ada", "numbers": [1], "hashed": "x"}, extra="ignore")
    assert login.shout == "ADA"
    assert await round_trip(db, login) == {"user_name": "ada", "first": 1, "hashed": "x", "role": "guest"}


async def test_field_serializer_with_inverse_validator_receives_instance(db):
    class Tagged(BaseModel):
        separator: str
        tags: list[str]

        _split = field_validator("tags", mode="before")(split_csv)

        @field_serializer("tags")
        def join(self, tags):
            return self.separator.join(tags)

    assert await round_trip(db, Tagged(separator=",", tags=["a", "b"])) == {"separator": ",", "tags": "a,b"}


async def test_allowed_extra_fields_are_stored_and_queryable(db):
    class Open(BaseModel, extra="allow"):
        name: str

    assert await round_trip(db, Open(name="a", size=2)) == {"name": "a", "size": 2}
    collection = db.collection("things", Open)
    await collection.update("a", {"more": {"depth": 1}})
    assert await query_ids(collection, {"size": 2, "more.depth": 1}) == ["a"]


class Leaf[T](TypedDict, total=False):
    item: T


class Branch(TypedDict):
    role: Role
    leaves: list[Leaf[timedelta]]
    next: NotRequired[Branch]


@dataclasses.dataclass(frozen=True, slots=True)
class Trunk:
    branch: Branch
    home: Address


@pydantic.dataclasses.dataclass(config=ConfigDict(strict=True))
class Checked:
    roles: set[Role] = Field(alias="Roles")


async def test_dataclasses_and_typed_dicts_round_trip(db):
    branch = Branch(
        role=Role.ADMIN, leaves=[{}, {"item": timedelta(seconds=1)}], next={"role": Role.GUEST, "leaves": []}
    )
    stored = {"role": "admin", "leaves": [{}, {"item": 1}], "next": {"role": "guest", "leaves": []}}
    assert await round_trip(db, branch, Branch) == stored
    assert await round_trip(db, Trunk(branch, HOME)) == {"branch": stored, "home": {"city": "Oslo"}}
    assert await query_ids(db.collection("things", Trunk), {"branch.next.role": Role.GUEST}) == ["a"]
    assert await round_trip(db, Checked(Roles={Role.ADMIN})) == {"roles": ["admin"]}


async def test_derived_dataclass_field_is_queryable(db):
    @dataclasses.dataclass
    class Square:
        side: int
        area: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.area = self.side**2

    assert await round_trip(db, Square(3)) == {"side": 3, "area": 9}
    assert await query_ids(db.collection("things", Square), {"area": 9}) == ["a"]


class Staff(User):
    desk: int = 1


class Twin(Address):
    pass


class Doubling(BaseModel):
    count: Annotated[int, AfterValidator(lambda count: count * 2)]


def copy_user_with(**fields):
    return User(name="ada").model_copy(update=fields)


def make_cyclic_user():
    user = User(name="ada")
    user.notes["me"] = user.notes
    return user


@pytest.mark.parametrize(
    ("model", "value", "reason"),
    [
        (User, copy_user_with(age=3), "'age': Input should be greater"),
        (User, copy_user_with(age="40"), "'age' is str, but would come back as int"),
        (User, copy_user_with(name="ADA"), "'name' would be changed"),
        (User, copy_user_with(seen=datetime(2024, 1, 1)), r"\['seen'\] is a naive datetime"),
        (User, copy_user_with(notes={"a": {1}}), "'notes.a' is set"),
        (User, copy_user_with(notes={"a": {1: 2}}), "'notes.a.1' would be lost"),
        (User, copy_user_with(notes={"a": object()}), "no stored form"),
        (User, copy_user_with(home=Twin(City="Oslo")), "'home' is Twin"),
        (User, make_cyclic_user(), "contains itself"),
        (User, User.model_construct(), "'name': Field required"),
        (User, Staff(name="ada"), "'desk' would be lost"),
        (User, {"name": "ada"}, "is dict, but would come back as User"),
        (User, None, "valid dictionary"),
        (Doubling, Doubling(count=1), "'count' would be changed"),
        (Branch, {"role": Role.ADMIN, "leaves": [], "typo": 1}, "'typo' would be lost"),
        (Trunk, Trunk(5, HOME), "'branch'"),
    ],
)
async def test_put_rejects_value_that_does_not_round_trip(db, model, value, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        await db.collection("things", model).put("a", value)
    assert await db.revision() == 0


@pytest.mark.parametrize("model", [int, list[User], Code, "User", User(name="ada"), RootModel[list[int]]])
async def test_collection_rejects_invalid_model(db, model):
    with pytest.raises(InvalidRequestError, match="model"):
        db.collection("things", model)


async def test_model_mismatch_error_names_record_and_omits_values(db):
    await db.collection("users").put("u7", {"token": "hush"})
    users = db.collection("users", User)
    for read in (users.get("u7"), users.get_many(["u7"]), users.query(), anext(users.iterate())):
        with pytest.raises(ContractViolationError, match=r"u7.*User.*'name'") as exc_info:
            await read
        assert "hush" not in str(exc_info.value)
        assert exc_info.value.status == 500
    assert (await users.update("u7", {"name": "ada"})).value.name == "ada"


@pytest.fixture
async def users(db):
    users = db.collection("users", User)
    await users.put("a", User(name="ada", age=20, quota=timedelta(seconds=9), scores={1: 5}, token="hush"))
    bob = User(name="bob", role=Role.ADMIN, roles={Role.ADMIN}, home=HOME, balance="0.1", site="https://example.com")
    later = {"seen": NOON + timedelta(hours=1), "quota": timedelta(seconds=10), "wakes": time(7, 0, 0, 1)}
    await users.put("b", bob.model_copy(update=later))
    return users


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        (("role", "==", Role.ADMIN), "b"),
        (("role", "!=", "admin"), "a"),
        (("role", "in", {Role.ADMIN, Role.GUEST}), "ab"),
        (("roles", "contains", Role.ADMIN), "b"),
        (("age", ">", 0), "ab"),
        (("age", "<", 20.5), "a"),
        (("name", ">", "B"), "ab"),
        (("name", "starts_with", "a"), "a"),
        (("home", "==", None), "a"),
        (("home", "==", HOME), "b"),
        (("home.city", "==", "Oslo"), "b"),
        (("home.city", "exists", False), "a"),
        (("balance", "==", 0.1), "b"),
        (("seen", ">", "2024-05-01T14:30:00+02:00"), "b"),
        (("quota", ">", timedelta(seconds=9, microseconds=1)), "b"),
        (("wakes", ">", time(7)), "b"),
        (("site", "==", "https://example.com"), "b"),
        (("site", "starts_with", "https:"), "b"),
        (("scores.1", "==", timedelta(seconds=5)), "a"),
        (("token", "==", SecretStr("hush")), "a"),
        (("notes.any.depth", "==", None), "ab"),
    ],
)
async def test_operand_is_converted_to_stored_form_of_field(users, condition, expected_ids):
    assert await query_ids(users, [condition]) == list(expected_ids)
    await users.create_index(condition[0])
    assert await query_ids(users, [condition]) == list(expected_ids)


@pytest.mark.parametrize(
    "condition",
    [
        ("role", "==", "root"),
        ("age", ">", "old"),
        ("age", "contains", 1),
        ("age", "starts_with", "1"),
        ("seen", ">", datetime(2024, 1, 1)),
        ("home", "==", {"city": "Oslo", "zip": 1}),
    ],
)
async def test_operand_of_wrong_type_is_rejected(users, condition):
    with pytest.raises(InvalidRequestError, match=condition[0]):
        await users.query([condition])


@pytest.mark.parametrize("field", ["nmae", "home.City", "age.years", "roles.0"])
async def test_unknown_field_is_rejected_in_every_call(db, users, field):
    for call in (
        users.query({field: 1}),
        users.query(order_by=field),
        users.delete_where([(field, "exists", False)]),
        users.create_index(field),
        users.update("a", {field: 1}),
        users.upsert("a", {field: Unset()}),
    ):
        with pytest.raises(InvalidRequestError, match=f"no field.*{field}"):
            await call
    with pytest.raises(InvalidRequestError, match="no field"):
        db.transaction().require(users, "a", fields={field: 1})
    with pytest.raises(InvalidRequestError, match="no field"):
        CollectionContract.from_model(User, unique=[field])


async def test_changes_are_validated_and_converted_to_stored_form(db, users):
    await users.update(
        "b",
        {
            "name": "BOBBY",
            "age": Increment(-2),
            "balance": Increment(0.2),
            "quota": Increment(timedelta(microseconds=1)),
            "roles": ArrayUnion(Role.GUEST, Role.ADMIN),
            "home": {"city": "Bergen"},
            "role": Unset(),
        },
    )
    assert await query_ids(users, {"name": "bobby", "age": 28, "balance": Decimal("0.3"), "home.city": "Bergen"}) == [
        "b"
    ]
    bob = (await users.update("b", {"roles": ArrayRemove(Role.ADMIN)})).value
    assert (bob.quota, bob.roles, bob.role) == (timedelta(seconds=10, microseconds=1), {Role.GUEST}, Role.GUEST)


@pytest.mark.parametrize(
    "changes",
    [
        {"age": 3},
        {"age": Increment(-3)},
        {"age": Increment(0.5)},
        {"name": Unset()},
        {"name": None},
        {"roles": ArrayUnion("root")},
        {"home": {"city": "Oslo", "zip": 1}},
        {"notes": {"a": {1}}},
        {"seen": datetime(2024, 1, 1)},
    ],
)
async def test_invalid_update_writes_nothing(users, changes):
    with pytest.raises(InvalidRequestError, match=next(iter(changes))):
        await users.update("a", changes)
    assert (await users.get("a")).version == 1


async def test_non_idempotent_validator_is_rejected(db):
    for change in (1, Increment(1)):
        with pytest.raises(InvalidRequestError, match="would be changed"):
            await db.collection("things", Doubling).upsert("a", {"count": change})


async def test_cross_field_validator_checks_merged_record(db):
    class Span(BaseModel):
        start: int
        end: int

        @field_validator("end")
        @classmethod
        def after_start(cls, end, info):
            if end < info.data["start"]:
                raise LookupError("ends too early")
            return end

    spans = db.collection("spans", Span)
    await spans.put("a", Span(start=1, end=2))
    assert (await spans.update("a", {"end": 5})).value.end == 5
    with pytest.raises(InvalidRequestError, match="ends too early"):
        await spans.update("a", {"start": 6})


async def test_upsert_stores_generated_default(db):
    class Ticket(BaseModel):
        title: str
        key: UUID = Field(default_factory=uuid4)

    tickets = db.collection("tickets", Ticket)
    ticket = (await tickets.upsert("a", {"title": "x"})).value
    assert (await tickets.get("a")).value.key == ticket.key
    assert (await tickets.upsert("a", {"title": "y"})).value.key == ticket.key


async def test_merge_starts_from_defaults_and_stores_them(db):
    class Stock(BaseModel):
        name: str
        left: int = Field(30, ge=0)
        location: str = "top"

    stock, plain = db.collection("stock", Stock), db.collection("stock")
    await stock.upsert("new", {"name": "kettle"})
    await plain.put("old", {"name": "lamp", "unknown": 1})
    assert (await stock.update("old", {"left": Increment(-1)})).value.left == 29
    await stock.update("new", {"location": Unset()})

    assert (await plain.get("old")).value == {"name": "lamp", "unknown": 1, "left": 29, "location": "top"}
    assert [record.id for record in (await stock.query({"left": 30, "location": "top"})).records] == ["new"]


async def test_require_compares_fields_in_their_stored_form(db, users):
    async with db.transaction() as tx:
        tx.require(users, "b", fields={"role": Role.ADMIN, "quota": timedelta(seconds=10)})
    with pytest.raises(ConditionalConflictError):
        async with db.transaction() as tx:
            tx.require(users, "a", fields={"role": Role.ADMIN})


async def test_transact_digests_model_payload_and_stores_typed_result(db, users):
    async def delete_and_list_users(tx):
        tx.delete(users, "a")
        return [record.value async for record in tx.iterate(users)]

    def send(*members, returns=list[User]):
        return db.transact(delete_and_list_users, transaction_id="t", payload=[HOME, set(members)], returns=returns)

    with pytest.raises(InvalidRequestError, match="result would not read back"):
        await send(0, 8, returns=list[Address])
    first = await send(0, 8)
    assert first == [(await users.get("b")).value]
    assert list({0, 8}) != list({8, 0})
    assert await send(8, 0) == first
    with pytest.raises(IdempotencyConflictError):
        await send(0, 9)
    with pytest.raises(ContractViolationError, match="is committed"):
        await send(0, 8, returns=int)
    with pytest.raises(InvalidRequestError, match="payload"):
        await send(object())


async def test_contract_from_model_applies_to_untyped_writes(db, users):
    part = CollectionContract.from_model(User, unique=["name"], history=True)
    assert part.fields["name"] == FieldContract(str, unique=True)
    assert part.fields["home"] == FieldContract(dict, required=False, nullable=True)
    assert part.fields["home.city"] == FieldContract(str)
    await db.apply_contract(Contract(1, {"users": part}))
    for value in ({}, {"name": "ada"}, {"name": "eve", "role": 1}, {"name": "eve", "home": {}}):
        with pytest.raises(ContractViolationError):
            await db.collection("users").put("c", value)
    await users.update("a", {"role": Role.ADMIN})
    assert [entry.value.role for entry in await users.history("a")] == [Role.GUEST, Role.ADMIN]


WITHOUT_PYDANTIC = """
import sys, anyio, feltdb_async

async def main():
    async with feltdb_async.open_db("memory://") as db:
        await db.collection("a").put("a", {})
        assert "pydantic" not in sys.modules
        sys.modules["pydantic"] = None
        for use in (lambda: db.collection("a", dict), lambda: feltdb_async.CollectionContract.from_model(dict)):
            try:
                use()
            except feltdb_async.ContractUnsupportedError as error:
                print(error)

anyio.run(main)
"""


def test_pydantic_is_imported_lazily_and_error_names_missing_extra():
    run = subprocess.run([sys.executable, "-c", WITHOUT_PYDANTIC], capture_output=True, text=True, check=True)
    assert run.stdout.count("feltdb-async[models]") == 2
