import copy
import random

import pytest

from feltdb_async.backends.sorted_keys import SortedKeySet


@pytest.mark.parametrize("seed", range(5))
def test_key_set_matches_sorted_model_as_it_grows_and_empties(seed):
    rng = random.Random(seed)
    model = {rng.randbytes(2) for _ in range(rng.choice([0, 3000]))}
    key_set = SortedKeySet()
    key_set.add(sorted(model))
    for step in range(120):
        size = rng.choice([1, 5, 700])
        if rng.random() < (0.8 if step < 50 else 0.1):
            start = rng.randrange(60_000)
            run = {number.to_bytes(2) for number in range(start, start + size)}
            keys = rng.choice([run, {rng.randbytes(2) for _ in range(size)}]) - model
            key_set.add(sorted(keys))
            model |= keys
        else:
            first = rng.randrange(len(model) + 1) // rng.choice([1, 100])
            keys = sorted(model)[first : first + size]
            key_set.remove(keys)
            model.difference_update(keys)
        assert key_set.get_range(b"", b"\xff" * 3, 10**6, False) == sorted(model)
        start, stop, limit, reverse = rng.randbytes(2), rng.randbytes(2), rng.randint(1, 900), rng.random() < 0.5
        expected = sorted((key for key in model if start <= key < stop), reverse=reverse)
        assert key_set.get_range(start, stop, limit, reverse) == expected[:limit]


def test_get_range_does_not_modify_the_set():
    key_set = SortedKeySet()
    key_set.add([b"a", b"b", b"c"])
    before = copy.deepcopy(vars(key_set))
    assert key_set.get_range(b"", b"z", 9, False) == [b"a", b"b", b"c"]
    assert vars(key_set) == before
