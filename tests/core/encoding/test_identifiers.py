import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feltdb_async import InvalidRequestError, make_id

seeded = settings(derandomize=True, deadline=None, max_examples=200)
texts = st.text("\0\x01 !%-./01:\\a~\xe9", max_size=3)
numbers = st.integers(-11, 11) | st.integers(-(10**30), 10**30)


@seeded
@given(st.lists(st.lists(texts | numbers, min_size=1, max_size=3).map(tuple), unique=True, min_size=10))
def test_make_id_gives_distinct_ids_for_distinct_parts(all_parts):
    assert len({make_id(*parts) for parts in all_parts}) == len(all_parts)


@seeded
@given(st.lists(st.tuples(texts, numbers, texts, texts), min_size=10))
def test_ids_sort_as_their_parts_do(all_parts):
    assert sorted(all_parts, key=lambda parts: make_id(*parts)) == sorted(all_parts)


@pytest.mark.parametrize("parts", [(), (None,), ("a", 1.0), (True,), (b"a",)])
def test_make_id_rejects_parts_other_than_strings_and_integers(parts):
    with pytest.raises(InvalidRequestError):
        make_id(*parts)
