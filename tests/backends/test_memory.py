"""Memory's views, compared with copies of a dict."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from feltdb_async.backends.memory import Memory

KEYS = sorted({bytes([a, b][:length]) for a in range(0, 256, 5) for b in range(0, 256, 17) for length in (1, 2)})
STATE_NUMBER_KEY = b"\xff\xff\xff"


def generate_history(rng, length):
    """Return random batches and the state after each. A state stores its index under `STATE_NUMBER_KEY`."""
    batches, states = [], [{}]
    for number in range(1, length + 1):
        delete_probability = rng.random()
        batch = {
            key: None if rng.random() < delete_probability else rng.randbytes(rng.randrange(3))
            for key in rng.sample(KEYS, rng.choice([1, 5, 50, 700]))
        }
        batches.append(batch | {STATE_NUMBER_KEY: b"%d" % number})
        states.append({key: value for key, value in (states[-1] | batches[-1]).items() if value is not None})
    return batches, states


def get_state_number(view):
    return int(view.get([STATE_NUMBER_KEY])[0] or 0)


def assert_view_matches(view, state, rng):
    keys = rng.choices(KEYS, k=20)
    assert view.get(keys) == [state.get(key) for key in keys]
    start, stop = rng.choice([(b"", STATE_NUMBER_KEY), sorted(keys[:2]), keys[:2]])
    limit, reverse = rng.choice([1, 7, 300, 5000]), rng.random() < 0.5
    pairs = sorted((pair for pair in state.items() if start <= pair[0] < stop), reverse=reverse)
    assert view.scan(start, stop, limit, reverse) == pairs[:limit]


def write_batch(memory, batch):
    memory.turn(lambda view: batch)


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("seed", range(3))
def test_view_keeps_its_state_through_any_later_batches(seed):
    rng, memory, views = random.Random(seed), Memory(), []
    batches, states = generate_history(rng, 80)
    for batch, state in zip(batches, states[1:], strict=True):
        write_batch(memory, batch)
        views = [*rng.sample(views, min(len(views), 4)), (memory.view(), state)]
        for view, expected_state in views:
            assert_view_matches(view, expected_state, rng)
        assert memory.size() == sum(len(key) + len(value) for key, value in state.items())


@pytest.mark.parametrize("seed", range(3))
def test_a_view_never_shows_part_of_a_batch_that_is_being_written(seed, frequent_thread_switches):
    rng, memory, views = random.Random(seed), Memory(), []
    batches, states = generate_history(rng, 200)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [write_batch(memory, batch) for batch in batches])
        while not writing.done():
            view = memory.view()
            views = [*rng.sample(views, min(len(views), 2)), (view, states[get_state_number(view)])]
            for view, state in views:
                assert_view_matches(view, state, rng)
        writing.result()
    assert_view_matches(memory.view(), states[-1], rng)
