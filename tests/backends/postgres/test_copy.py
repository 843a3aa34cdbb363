import json

import pytest

from feltdb_async import NotFoundError, Postgres, open_db, restore
from tests.api.test_dump import create_full_dump, make_line_stream, read_dump_lines

pytestmark = pytest.mark.anyio


async def test_open_without_create_makes_no_schema(url):
    with pytest.raises(NotFoundError):
        await open_db(url, create=False)
    assert await Postgres(url).is_missing()
    await (await open_db(url)).close()
    await (await open_db(url, create=False)).close()


async def test_restored_dump_is_dumped_with_the_same_items(url):
    # The server has its own clock, by which the session would expire.
    lines = [line for line in await create_full_dump() if '"sessions"' not in line or '"record"' not in line]
    lines.insert(-1, '{"type":"floor","collection":"sessions","version":1}')
    await restore(url, make_line_stream(lines), allow_edits=True)
    async with open_db(url) as db:
        _, *items, end_line = await read_dump_lines(db)
    assert sorted(items) == sorted(lines[1:-1])
    # The edit changes the checksum, but not the item count.
    assert json.loads(end_line)["items"] == json.loads(lines[-1])["items"]
