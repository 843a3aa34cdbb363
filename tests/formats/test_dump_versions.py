"""Each version of the dump format restores, and the current one detects corruption."""

import json
import random
from pathlib import Path

import pytest

from feltdb_async import FeltDBError, Increment, InvalidRequestError, Memory, Unset, open_db, restore
from feltdb_async.core.maintenance.dump_format import DUMP_VERSION
from tests.api.test_dump import make_line_stream

pytestmark = pytest.mark.anyio


def read_dump(version):
    return (Path(__file__).parent / "dumps" / f"version-{version}.jsonl").read_text(encoding="utf-8")


@pytest.mark.parametrize("version", range(1, DUMP_VERSION + 1))
async def test_dump_of_each_version_restores_its_idempotency_record(version):
    text = read_dump(version)
    assert json.loads(text.partition("\n")[0])["version"] == version
    await restore(backend := Memory(), make_line_stream([text]))
    async with open_db(backend) as db:
        pages = db.collection("pages")
        duplicate = await pages.update("home", {"views": Increment(1), "draft": Unset()}, transaction_id="view")
        assert (duplicate.version, duplicate.value) == (2, {"text": "x" * 1100, "title": "Café", "views": 1})
        assert (await pages.get("home")).value["views"] == 5


async def test_dump_with_a_flipped_bit_is_rejected(anyio_backend):
    text = read_dump(DUMP_VERSION)
    generator = random.Random(anyio_backend)
    outside_the_padding = [index for index in range(len(text)) if text[index : index + 2] != "xx"]
    flips = [(index, generator.randrange(7)) for index in generator.sample(outside_the_padding, 100)]
    version_index = text.index('"version":') + len('"version":')
    for index, bit in flips + [(version_index, bit) for bit in range(7)]:
        with pytest.raises(FeltDBError) as caught:
            await restore(
                Memory(), make_line_stream([text[:index] + chr(ord(text[index]) ^ 1 << bit) + text[index + 1 :]])
            )
        assert caught.value.code in ("INVALID_REQUEST", "UNSUPPORTED_FORMAT")


async def test_edited_dump_restores_only_with_allow_edits():
    changed = read_dump(DUMP_VERSION).replace("Café", "Bar").splitlines()
    for lines in (changed, [line for line in changed if '"type":"receipt"' not in line]):
        with pytest.raises(InvalidRequestError, match="allow_edits=True"):
            await restore(backend := Memory(), make_line_stream(lines))
        await restore(backend, make_line_stream(lines), allow_edits=True)
        async with open_db(backend) as db:
            assert (await db.collection("pages").get("home")).value["title"] == "Bar"
    with pytest.raises(InvalidRequestError, match="cut short"):
        await restore(Memory(), make_line_stream(changed[:-1]), allow_edits=True)
