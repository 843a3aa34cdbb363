"""Pages that the server encodes incrementally."""

import json

import cbor2
import pytest

from feltdb_async.testing.conformance.database.queries import create_populated_collection
from tests.support.in_process import serve_in_process

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("kind", "read"), [("application/json", json.loads), ("application/cbor", cbor2.loads)])
@pytest.mark.parametrize(("records", "length"), [(0, 0), (1, 0), (2000, 10), (12, 200_000)])
async def test_page_of_any_length_is_one_valid_document(kind, read, records, length):
    values = [{"n": n, "text": '"],é' * (length // 4)} for n in range(records)]
    async with serve_in_process("memory://") as served:
        name = (await create_populated_collection(served.db, values)).name
        path = f"/v1/collections/{name}/records?limit=5000"
        response = await served.send(await served.create_key("admin"), path, None, kind, "GET")
    page = read(response.content)
    assert ([record["value"] for record in page["records"]], page["next_cursor"]) == (values, None)
    assert (int(response.headers["content-length"]), response.headers["content-type"]) == (len(response.content), kind)
