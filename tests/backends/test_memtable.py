import random
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from feltdb_async import InvalidRequestError
from feltdb_async.backends import MemTable, WouldBlock


@pytest.mark.anyio
async def test_each_view_keeps_its_version():
    generator, table, expected, history = random.Random(0), MemTable(), {}, []
    keys = [b"%02d" % index for index in range(30)]
    for version in range(1, 41):
        batch = {key: generator.choice([None, b"", b"%d" % version]) for key in generator.sample(keys, version % 7)}
        table.apply_batch(batch)
        expected = {key: value for key, value in (expected | batch).items() if value is not None}
        history.append((table.open_view(), table.open_async_view(), expected))
        assert (table.version, len(table)) == (version, len(expected))
        assert table.byte_count == sum(len(key) + len(value) for key, value in expected.items())
    for view, async_view, expected in history:
        assert view.get(keys) == await async_view.get(keys) == [expected.get(key) for key in keys]
        for reverse in False, True:
            arguments = b"", b"\xff", 10, reverse
            pairs = sorted(expected.items(), reverse=reverse)[:10]
            assert view.scan(*arguments) == await async_view.scan(*arguments) == pairs


@pytest.mark.parametrize("entry", [{"b": b"2"}, {b"b": memoryview(b"2")}, {b"b": 2}])
def test_a_batch_with_a_wrong_type_is_rejected_whole(entry):
    table = MemTable()
    with pytest.raises(InvalidRequestError, match="bytes to bytes or None, not"):
        table.apply_batch({b"a": b"1", **entry})
    assert (table.version, table.open_view().get([b"a"])) == (0, [None])


def test_concurrent_writers_lose_no_batch():
    table = MemTable()
    batches = [{b"%d %d" % (index, offset): b"v" for offset in range(5000)} for index in range(8)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(table.apply_batch, batches))
    assert (table.version, len(table.open_view().scan(b"", b"\xff", 50_000, False))) == (8, 40_000)


def test_would_block_is_the_exception_of_anyio():
    assert WouldBlock is anyio.WouldBlock
