import json
import random

import pytest

from feltdb_async import InvalidRequestError
from feltdb_async.core.encoding.json_codec import from_json, from_json_compatible, to_json
from tests.formats.sample import VALUES

KEYS = ["$felt.date", "$$felt.date", "$$$felt.", "$felt.", "$felt", "$fe", "lt.x", "x$felt.int", "$", "", "a\u2028"]
LEAVES = [*VALUES.values(), float("-inf"), 1e308, 5e-324, 1.0, -(2**3000), "2020-01-02", "$felt.date", b""]


def make_random_value(rng, depth):
    kind = rng.randrange(4) if depth else 0
    if kind == 0:
        return rng.choice(LEAVES)
    members = [make_random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return members if kind == 1 else {rng.choice(KEYS): member for member in members}


def test_every_value_round_trips_through_strict_json():
    rng = random.Random(7)
    for _ in range(2000):
        value = make_random_value(rng, 3)
        text = to_json(value)
        assert repr(from_json(text)) == repr(value)
        assert repr(from_json_compatible(json.loads(text, parse_constant=pytest.fail))) == repr(value)


@pytest.mark.parametrize(
    "text",
    [
        '{"$felt.nope":"1"}',
        '{"$felt.date":1}',
        '{"$felt.date":"x"}',
        '{"$felt.decimal":"x"}',
        '{"$felt.bytes":"!"}',
        '{"$felt.date":"2020-01-02","a":1}',
        '{"a":1,"a":2}',
        "1e999",
        "{",
        pytest.param("9" * 5000, id="digits"),
        pytest.param("[" * 200_000, id="depth"),
    ],
)
def test_from_json_rejects_invalid_or_inexact_input(text):
    with pytest.raises(InvalidRequestError):
        from_json(text)
