"""Random records, indexes and queries, drawn from few values so that they collide."""

import math
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

from feltdb_async import Descending
from feltdb_async.core.query.predicates import OPERATORS
from feltdb_async.core.schema.indexes import MAX_KEY_BYTES
from tests.core.query.reference_model import RANGES, split_term

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)
NUMBERS = [
    *(0, -0.0, 1, 1.0, True, False, -1, 0.1, 5e-324, 1.7976931348623157e308, math.nan, math.inf, -math.inf),
    *(sign * n for sign in (1, -1) for n in (2**53, 2.0**53, 2**53 + 1, 2**64, 10**400, 10**2000, 10**2000 + 1)),
    *map(Decimal, ["1.00", "0.1", "-0.1", "0E+5", "1E-400", "-1E-400", "1E+400", "-1E+400", "9007199254740993"]),
    *map(Decimal, ["0.10000000000000000001", "-0.10000000000000000001", "1." + "0" * 990 + "1"]),
]
TEXTS = ["", "a", "a\0", "a\0b", "a\1", "ab", "\0", "é", "\uffff", "\U0010ffff", b"", b"\0", b"a", b"a\0", b"\xff\xff"]
LONG = [
    *("x" * (MAX_KEY_BYTES - margin) + end for margin in (0, 1, 2, 3, 4, 5, 13, 14) for end in ("", "a", "\0")),
    *("x" * (MAX_KEY_BYTES // 2 - margin) for margin in (2, 3, 4)),
    *("x" * 100_000 + end for end in ("", "a", "b")),
    *(b"\xff" * MAX_KEY_BYTES + end for end in (b"", b"\0", b"\xff")),
    *(b"\0" * (MAX_KEY_BYTES // 2 - margin) for margin in (0, 1, 2)),
]
OTHERS = [
    *(date.min, NOON.date(), date.max, UUID(int=0), UUID(int=255), UUID(int=2**128 - 1)),
    *(NOON, NOON.astimezone(timezone(timedelta(hours=-7))), NOON + timedelta(microseconds=1), NOON.replace(year=1)),
    *([], [[]], [None], [1], [1.0], [True], [1, 2], {}, {"": 1}, {"a": 1, "b": 2}, {"b": 2.0, "a": 1}, {"a": None}),
]
MIDNIGHT = NOON.replace(hour=0)
DATES = [
    *(NOON.date() + timedelta(days) for days in (-1, 0, 1)),
    *(MIDNIGHT + timedelta(days, microseconds=offset) for days in (0, 1) for offset in (-1, 0)),
    *(MIDNIGHT.astimezone(timezone(timedelta(hours=-7))), NOON.astimezone(timezone(timedelta(hours=14)))),
]
# After a string of one of these lengths, an index key is truncated within the key of a date or datetime.
DATES_AFTER_LONG = [*DATES, *("x" * (MAX_KEY_BYTES - margin) for margin in (3, 4, 6, 8, 11))]
VALUES = [None, *NUMBERS, *TEXTS, *LONG, *OTHERS, *DATES]
IDS = [*map(str, range(30)), "\0", "1\0", "é", "\U0010ffff", "x" * 1023, "x" * 1024, "x" * 1023 + "y", "é" * 512]
FIELDS = ["a", "b", "c", "n.x", "n.y", "n.0.x", "m.x.y", "a.1", "b.-1", ("n.x",)]


def to_sort_term(field, descending):
    if not descending:
        return field
    return f"-{field}" if isinstance(field, str) else Descending(field)


class SampleGenerator(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        value_group = self.choice(
            [NUMBERS, TEXTS, LONG, LONG, OTHERS, DATES, DATES_AFTER_LONG, [math.nan, -math.inf, -1, 0, 1, 2]]
        )
        self.value_pool = [
            None,
            *self.sample(value_group, self.randint(1, 6)),
            *self.sample(VALUES, self.randint(0, 3)),
        ]
        self.list_probability = self.choice([0, 0.3, 0.7])

    def make_value(self):
        if self.random() < 0.25:
            return self.choices(self.value_pool, k=self.randint(0, 3))
        return self.choice(self.value_pool)

    def create_nested(self, **factories):
        """Return a dict with most of the fields, a list of such values, or rarely any other value."""
        if self.random() < self.list_probability:
            return [self.create_element(**factories) for _ in range(self.randint(0, 3))]
        return self.create_element(**factories)

    def create_element(self, **factories):
        if self.random() < 0.1:
            return self.choice([self.make_value, lambda: self.create_nested(**factories)])()
        return {name: create() for name, create in factories.items() if self.random() < 0.9}

    def make_record(self):
        fields = {name: self.make_value() for name in ("a", "b", "c", "n.x")}
        fields["n"] = self.create_nested(x=self.make_value, y=self.make_value)
        fields["m"] = self.create_nested(x=lambda: self.create_nested(y=self.make_value))
        return {name: value for name, value in fields.items() if self.random() < 0.9}

    def assign_directions(self, names):
        return [to_sort_term(name, self.random() < 0.5) for name in names]

    def make_index(self):
        return self.assign_directions(self.sample(FIELDS, self.randint(1, 3)))

    def make_condition(self, name, operators=OPERATORS):
        op = self.choice([op for op in operators if name != "$id" or op not in ("contains", "exists")])
        options = (
            [*IDS, "", "x" * 3000] if name == "$id" else [*self.value_pool, self.make_value(), self.choice(VALUES)]
        )
        if op == "in":
            return name, op, self.choices(options, k=self.randint(0, 8))
        if op == "exists":
            return name, op, self.random() < 0.7
        if op == "starts_with":
            text = self.choice(["", *(option for option in options if isinstance(option, str | bytes))])
            return name, op, text[: self.choice([1, -1, None, MAX_KEY_BYTES - 2, MAX_KEY_BYTES - 1])]
        if op in RANGES:
            options = [option for option in options if option is not None and option == option] or [0]
        return name, op, self.choice(options)

    def make_query(self, index):
        """Return conditions and an order, which usually match a prefix of `index`."""
        names = [split_term(term)[0] for term in index]
        equality_count = self.randint(0, len(names))
        where = [self.make_condition(name, ["==", "in", "in", "contains"]) for name in names[:equality_count]]
        where += [
            self.make_condition(name)
            for name in names[equality_count : equality_count + 1] * self.choice([0, 0, 1, 1, 2])
        ]
        where += [
            self.make_condition(self.choice([*FIELDS, "$id", "$id"])) for _ in range(self.choice([0, 0, 0, 1, 2]))
        ]
        index_order = index[self.randint(0, equality_count) :][: self.randint(1, 3)]
        reverse_order = [to_sort_term(field, not descending) for field, descending in map(split_term, index_order)]
        any_order = self.assign_directions(self.sample([*FIELDS, "$id"], self.randint(1, 3)))
        return where, self.choice(
            [[], index_order, reverse_order, index_order + self.assign_directions(["$id"]), any_order]
        )
