"""Values round-trip exactly or are rejected, whatever the underlying encoders would do with them."""

import builtins
import re
import signal
from collections import OrderedDict, defaultdict, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal, localcontext
from email.message import Message
from enum import Enum, StrEnum
from fractions import Fraction
from ipaddress import ip_address
from uuid import UUID

import anyio
import cbor2
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feltdb_async import Increment, InvalidRequestError, open_db
from feltdb_async.core.encoding import msgpack_codec
from feltdb_async.core.encoding.values import encode_value

offsets = st.integers(-86_399, 86_399).map(lambda seconds: timezone(timedelta(seconds=seconds)))
scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.dates(), st.uuids()),
    st.decimals(allow_nan=False, allow_infinity=False),
    # At a fixed offset, `fold` means nothing.
    st.datetimes(timezones=offsets).map(lambda value: value.replace(fold=0)),
)
items = scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.text(), scalars, max_size=3)


@pytest.fixture
async def collection():
    async with open_db("memory://") as db:
        yield db.collection("things")


async def round_trip(value):
    async with open_db("memory://") as db:
        await db.collection("things").put("1", value, transaction_id="digested")
        await db.collection("things").update("1", {})
        return (await db.collection("things").get("1")).value


@settings(derandomize=True, deadline=None, max_examples=300, report_multiple_bugs=False)
@given(st.text(), items)
def test_any_valid_value_round_trips(field, item):
    value = {field: item}
    assert repr(anyio.run(round_trip, value)) == repr(value)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "item",
    [
        Decimal("1E+999999999"),
        Decimal("1E-999999999"),
        *(2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 2**71, -(2**71)),
        datetime(1900, 1, 1, tzinfo=timezone(timedelta(minutes=19, seconds=32))),
        *(datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), datetime(999, 1, 1, 0, 0, 0, 10, UTC)),
        datetime.min.replace(tzinfo=timezone(timedelta(hours=14))),
        datetime.max.replace(tzinfo=timezone(-timedelta(hours=12))),
    ],
    ids=repr,
)
async def test_extreme_scalar_round_trips(item):
    assert repr(await round_trip({"item": item})) == repr({"item": item})


@pytest.mark.anyio
async def test_container_or_key_subclass_is_stored_as_base_type_in_iteration_order():
    moved = OrderedDict(a=1, b=2)
    moved.move_to_end("a")
    field = StrEnum("Field", {"TITLE": "title"}).TITLE
    value = {field: moved, "counts": defaultdict(int, c=3), "point": namedtuple("Point", "x y")(1, 2)}
    assert repr(await round_trip(value)) == repr({"title": {"b": 2, "a": 1}, "counts": {"c": 3}, "point": [1, 2]})


class Level(str, Enum):  # noqa: UP042
    LOW = "low"


Level.LOW._value_ = 1


@pytest.mark.anyio
async def test_string_enum_is_its_string_in_keys_and_ids(collection):
    await collection.put(Level.LOW, {"by": [{Level.LOW: 1}]})
    await collection.update("low", {Level.LOW: Increment(2)})
    assert repr((await collection.get("low")).value) == repr({"by": [{"low": 1}], "low": 2})


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, SystemExit, TimeoutError, ValueError, TypeError])
@pytest.mark.parametrize(
    "function", [msgpack_codec.pack, msgpack_codec.unpack, encode_value], ids=["pack", "unpack", "encode"]
)
def test_signal_handler_exception_propagates_from_the_codec_unchanged(function, exception_type):
    def raise_exception(signal_number, frame):
        raise exception_type("from the handler")

    value = {"times": [datetime.now(UTC)] * 5000}
    argument = msgpack_codec.pack(value) if function is msgpack_codec.unpack else value
    previous_handler = signal.signal(signal.SIGALRM, raise_exception)
    try:
        for _ in range(10):
            with pytest.raises(exception_type, match="from the handler"):
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    function(argument)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (2**64 - 1, b"\xcf" + b"\xff" * 8),
        (2**64, b"\xc7\x09\x00\x01" + bytes(8)),
        (-(2**63), b"\xd3\x80" + bytes(7)),
        (datetime(2024, 2, 29, 1, 2, 3, 4000, UTC), b"\xc7\x20\x012024-02-29T01:02:03.004000+00:00"),
        (datetime(999, 1, 1, tzinfo=UTC), b"\xc7\x19\x010999-01-01T00:00:00+00:00"),
        (date(999, 2, 28), b"\xc7\x0a\x020999-02-28"),
        (Decimal("12.50"), b"\xd7\x031.250E+1"),
        (UUID(int=1), b"\xd8\x04" + bytes(15) + b"\x01"),
    ],
    ids=repr,
)
def test_both_encoders_write_the_documented_bytes_without_modifying_their_input(item, expected):
    value = {"a": [({"b": item},)]}
    assert encode_value(value) == msgpack_codec.pack(value) == b"\x81\xa1a\x91\x91\x81\xa1b" + expected
    assert value["a"][0][0]["b"] is item


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="frozendict is new in Python 3.15")
@pytest.mark.anyio
async def test_frozendict_is_stored_as_a_dict(collection):
    frozen = builtins.frozendict(day=date(2024, 2, 29))
    await collection.put("1", builtins.frozendict(nested=frozen))
    await collection.update("1", builtins.frozendict(count=Increment(1)))
    (record,) = (await collection.query(builtins.frozendict(nested=frozen))).records
    assert repr(record.value) == repr({"nested": {"day": date(2024, 2, 29)}, "count": 1})


@pytest.mark.anyio
async def test_datetime_subclass_with_nanoseconds_is_rejected(collection):
    class NanosecondDatetime(datetime):
        def __ne__(self, other):
            return not isinstance(other, NanosecondDatetime)

    with pytest.raises(InvalidRequestError, match=r"\['at'\].*microseconds"):
        await collection.put("1", {"at": NanosecondDatetime(2024, 1, 1, tzinfo=UTC)})


@pytest.mark.anyio
async def test_error_names_an_unsupported_type_with_its_module(collection):
    with pytest.raises(InvalidRequestError, match=r"of type numpy\.bool, .*tolist"):
        await collection.put("1", {"flag": type("bool", (), {"__module__": "numpy"})()})


@pytest.mark.anyio
async def test_negative_decimal_zero_keeps_scale_and_loses_sign():
    # CBOR's decimal has an integer for its digits, and integers have one zero.
    assert repr(await round_trip({"item": Decimal("-0.00")})) == repr({"item": Decimal("0.00")})


@pytest.mark.anyio
async def test_encoder_specific_types_are_rejected(collection):
    for item in (
        *(re.compile("a"), Message(), Fraction(1, 3), ip_address("192.0.2.1"), cbor2.undefined),
        *(cbor2.CBORTag(35, "a+"), cbor2.CBORTag(28, []), cbor2.CBORSimpleValue(7)),
        *(msgspec.msgpack.Ext(0, b"1"), msgspec.Raw(b"\x01"), time(12), bytearray(b"a"), memoryview(b"a")),
    ):
        with pytest.raises(InvalidRequestError, match="item"):
            await collection.put("1", {"item": item})


@pytest.mark.anyio
async def test_value_with_exponential_encoded_size_is_rejected(collection):
    doubled = ["x" * 1000]
    for _ in range(90):
        doubled = [doubled, doubled]
    with pytest.raises(InvalidRequestError):
        await collection.put("1", {"item": doubled})


@pytest.mark.anyio
async def test_increment_ignores_decimal_context_of_caller(collection):
    with localcontext(prec=2, capitals=0):
        await collection.put("1", {"n": Decimal("1234.56")})
        await collection.update("1", {"n": Increment(Decimal("0.01"))})
        assert (await collection.get("1")).value == {"n": Decimal("1234.57")}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("start", "amount"),
    [(10**400, 1.0), (Decimal(1), 0.5), (Decimal("1E+999999999"), 1)],
    ids=["int past float", "Decimal and float", "a billion digits"],
)
async def test_unrepresentable_sum_is_rejected_and_store_stays_writable(collection, start, amount):
    await collection.put("1", {"total": start})
    with pytest.raises(InvalidRequestError, match="total"):
        await collection.update("1", {"total": Increment(amount)})
    assert (await collection.update("1", {})).version == 2
