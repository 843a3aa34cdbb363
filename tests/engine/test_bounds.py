"""No input or retained error uses unbounded time or memory, or corrupts a store."""

import gc
import tracemalloc
import weakref
from decimal import Decimal
from uuid import UUID

import pytest

from feltdb_async import CursorExpiredError, Increment, InvalidRequestError, Memory, open_db

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("member", "repeat_count"),
    [(10**4299, 100_000), (Decimal("9" * 1000), 100_000), ([UUID(int=1)] * 1000, 3000)],
    ids=["int", "Decimal", "UUID"],
)
async def test_oversized_value_with_a_repeated_member_is_rejected_before_encoding(member, repeat_count):
    async with open_db(Memory()) as db:
        value = {"many": [member] * repeat_count}
        tracemalloc.start()
        try:
            with pytest.raises(InvalidRequestError, match="over the limit"):
                await db.collection("items").put("1", value)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes < 5_000_000


@pytest.mark.parametrize("swapped", [False, True])
async def test_adding_a_decimal_and_an_integer_with_too_many_digits_is_rejected(swapped):
    # Python would convert the integer first, in a time that grows with the square of its length.
    stored, amount = (Decimal(0), 10**4000) if swapped else (10**4000, Decimal(0))
    async with open_db(Memory()) as db:
        items = db.collection("items")
        await items.put("1", {"n": stored})
        with pytest.raises(InvalidRequestError, match="too many digits"):
            await items.update("1", {"n": Increment(amount)})


async def test_retained_error_does_not_retain_its_view(faulty_backend):
    async with open_db(faulty_backend) as db:
        view = weakref.ref(faulty_backend.view())
        with pytest.raises(CursorExpiredError) as caught:
            async with db.watch(since=99) as feed:
                await anext(feed)
        await db.collection("items").put("1", {})
        gc.collect()
        assert view() is None, caught


@pytest.mark.parametrize("seconds", [1.8e12, 18 * 10**17, -1, float("nan"), float("inf")])
async def test_out_of_range_clock_is_rejected_at_open(seconds):
    with pytest.raises(InvalidRequestError, match="clock"):
        await open_db(Memory(), clock=lambda: seconds)
