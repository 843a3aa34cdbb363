"""A path or an operand means the same with a model as without one."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, NamedTuple

import pytest
from pydantic import BaseModel, BeforeValidator, HttpUrl, PlainSerializer
from pydantic.alias_generators import to_camel

from feltdb_async import (
    CollectionContract,
    ConditionalConflictError,
    Contract,
    ContractViolationError,
    InvalidRequestError,
    open_db,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Line(BaseModel, alias_generator=to_camel, validate_by_name=True):
    item_code: str
    size: Size = Size.SMALL
    lead_time: timedelta = timedelta(0)
    prices: list[Decimal] = []


class Position(NamedTuple):
    aisle: int
    size: Size


class Order(BaseModel, alias_generator=to_camel, validate_by_name=True):
    order_lines: list[Line] = []
    pallets: list[list[Line]] = []
    package: tuple[Size, timedelta] = (Size.SMALL, timedelta(0))
    position: Position = Position(0, Size.SMALL)
    placed_at: datetime
    due_on: date
    reminders: list[datetime] = []
    note: str | None = None
    site: HttpUrl | None = None
    weight: float = 1.0
    codes: Annotated[
        list[str], BeforeValidator(lambda it: it.split() if type(it) is str else it), PlainSerializer(" ".join)
    ] = []


MARCH_1, MARCH_2 = date(2025, 3, 1), date(2025, 3, 2)
EVENING = datetime(2025, 3, 1, 23, tzinfo=UTC)
LAMP = Line(item_code="lamp", size=Size.LARGE, lead_time=timedelta(days=2), prices=["0.1"])
FIRST_ORDER = Order(
    order_lines=[Line(item_code="mug"), LAMP],
    package=(Size.LARGE, timedelta(hours=1)),
    position=Position(1, Size.LARGE),
    placed_at=EVENING,
    due_on=MARCH_1,
    reminders=[EVENING],
    note="leave at door",
    site="https://example.com/shop",
)
SECOND_ORDER = Order(
    order_lines=[Line(item_code="rug")],
    pallets=[[], [LAMP]],
    placed_at=EVENING + timedelta(hours=2),
    due_on=MARCH_2,
    weight=float("nan"),
)


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        yield db


@pytest.fixture
async def orders(db):
    orders = db.collection("orders", Order)
    await orders.put("a", FIRST_ORDER)
    await orders.put("b", SECOND_ORDER)
    return orders


async def query_ids(collection, where=None, **options):
    return "".join(record.id for record in (await collection.query(where, **options)).records)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (("order_lines.item_code", "==", "lamp"), "a"),
        (("order_lines.size", "!=", Size.LARGE), "b"),
        (("order_lines.lead_time", ">", timedelta(days=1)), "a"),
        (("order_lines.prices", "contains", 0.1), "a"),
        (("order_lines.0.item_code", "in", ["lamp", "rug"]), "b"),
        (("order_lines.-1", "==", LAMP), "a"),
        (("order_lines", "contains", LAMP), "a"),
        (("pallets.size", "==", Size.LARGE), "b"),
        (("pallets.1.0.size", "==", Size.LARGE), "b"),
        (("package.0", "==", Size.LARGE), "a"),
        (("package.-1", ">", timedelta(0)), "a"),
        (("position.1", "==", Size.LARGE), "a"),
        (("placed_at", "==", MARCH_1), "a"),
        (("placed_at", "<=", MARCH_1), "a"),
        (("placed_at", "in", [MARCH_2]), "b"),
        (("due_on", ">", EVENING), "b"),
        (("reminders", "contains", MARCH_1), "a"),
        (("note", "contains", "at d"), "a"),
        (("site", "contains", "/shop"), "a"),
        (("weight", "<", 5), "a"),
    ],
)
async def test_condition_matches_with_and_without_index(orders, condition, expected):
    assert await query_ids(orders, [condition]) == expected
    await orders.create_index(condition[0])
    assert await query_ids(orders, [condition]) == expected


@pytest.mark.parametrize(
    "condition",
    [
        ("order_lines.itemCode", "==", "lamp"),
        ("orderLines.item_code", "==", "lamp"),
        ("order_lines.size", "==", "medium"),
        ("package.2", "exists", True),
        ("position.aisle", "==", 1),
        ("note", "contains", 1),
        ("note", "contains", b"door"),
        ("codes", "contains", "a"),
        ("weight", "<", float("nan")),
    ],
)
async def test_condition_that_cannot_match_is_rejected(orders, condition):
    with pytest.raises(InvalidRequestError, match=condition[0]):
        await orders.query([condition])


async def test_required_fields_follow_paths(db, orders):
    async def require_fields(id):
        async with db.transaction() as tx:
            tx.require(orders, id, fields={"order_lines.lead_time": timedelta(days=2), "placed_at": MARCH_1})

    await require_fields("a")
    with pytest.raises(ConditionalConflictError):
        await require_fields("b")
    with pytest.raises(InvalidRequestError, match="no field"):
        db.transaction().require(orders, "a", fields={"order_lines.leadTime": 0})


async def test_mongodb_operator_is_rejected(orders):
    with pytest.raises(InvalidRequestError, match="MongoDB operator"):
        await orders.query({"weight": {"$gt": 1}})
    with pytest.raises(InvalidRequestError, match=r"no field '\$inc'"):
        await orders.update("a", {"$inc": {"weight": 1}})


async def test_order_follows_list_index(orders):
    assert await query_ids(orders, order_by="-order_lines.0.item_code") == "ba"


async def test_unique_path_through_list_applies_to_typed_update(db, orders):
    contract = CollectionContract.from_model(Order, unique=["order_lines.item_code"])
    await db.apply_contract(Contract(1, {"orders": contract}))
    with pytest.raises(ContractViolationError, match="unique"):
        await orders.update("b", {"order_lines.item_code": "mug"})
