"""Entity tags, conditional requests and idempotency keys."""

import shutil
from contextlib import asynccontextmanager
from urllib.parse import urljoin

import pytest

from feltdb_async.api.collection_codec import CollectionCodec, bind_transaction_id
from feltdb_async.api.internal import get_store
from feltdb_async.core.transaction.request import Request
from feltdb_async.work import Content
from tests.support.in_process import serve_in_process

pytestmark = pytest.mark.anyio

RECORDS = "/v1/collections/orders/records"
ORDER = f"{RECORDS}/1"


@asynccontextmanager
async def serve_with_admin_key(target):
    async with serve_in_process(target) as served:
        served.http.headers["authorization"] = f"Bearer {await served.create_key('admin')}"
        yield served


@pytest.fixture
async def served():
    async with serve_with_admin_key("memory://") as served:
        yield served


@pytest.fixture
def http(served):
    return served.http


async def put_order(http, total, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return await http.put(ORDER, json={"total": total}, headers=headers)


async def test_put_is_201_only_when_it_creates_and_a_duplicate_repeats_its_status(http):
    statuses = [(await put_order(http, 1, idempotency_key=key)).status_code for key in "abab"]
    assert statuses == [201, 200, 201, 200]


async def test_location_of_an_added_record_can_be_read(http):
    for url in (RECORDS, "/v1/collections/-/records?collection=a%2Fb"):
        added = await http.post(url, json={"total": 1})
        record = await http.get(urljoin(url, added.headers["location"]))
        assert (record.json()["id"], record.headers["etag"]) == (added.json()["id"], added.headers["etag"])


@pytest.mark.parametrize("template", ["{}", "W/{}", '"other", {}'])
async def test_if_match_accepts_the_current_tag_once_and_repeats_under_a_key(http, template):
    if_match = template.format((await put_order(http, 1)).headers["etag"])
    responses = [await put_order(http, 2, if_match=if_match, idempotency_key=key) for key in "aab"]
    assert [response.status_code for response in responses] == [200, 200, 412]
    assert responses[1].headers["etag"] == responses[0].headers["etag"] == (await http.get(ORDER)).headers["etag"]


async def test_if_match_star_requires_an_existing_record(http):
    assert (await put_order(http, 1, if_match="*")).status_code == 412
    await put_order(http, 1)
    assert (await put_order(http, 2, if_match="*")).status_code == 200
    assert (await http.get(ORDER, headers={"if-match": "*"})).json()["value"] == {"total": 2}


async def test_duplicate_patch_of_a_large_record_has_the_current_tag(http):
    await http.put(ORDER, json={"text": "x" * 5000})
    responses = [await http.patch(ORDER, json={"total": 1}, headers={"idempotency-key": "k"}) for _ in range(2)]
    assert {response.headers["etag"] for response in responses} == {(await http.get(ORDER)).headers["etag"]}


async def test_tag_does_not_match_other_data_after_a_restore_of_the_files(tmp_path):
    store, backup = tmp_path / "store", tmp_path / "backup"
    async with serve_with_admin_key(store) as served:
        await put_order(served.http, 1)
    shutil.copytree(store, backup)
    async with serve_with_admin_key(store) as served:
        lost_write = await put_order(served.http, 2)
    async with serve_with_admin_key(backup) as served:
        assert (await put_order(served.http, 3)).json()["version"] == lost_write.json()["version"]
        etag = lost_write.headers["etag"]
        for method in ("PUT", "PATCH", "DELETE", "GET"):
            assert (await served.http.request(method, ORDER, json={}, headers={"if-match": etag})).status_code == 412
        assert (await served.http.get(ORDER, headers={"if-none-match": etag})).json()["value"] == {"total": 3}


async def test_json_and_cbor_have_distinct_tags_and_either_allows_a_write(http):
    await put_order(http, 1)
    as_json, as_cbor = await http.get(ORDER), await http.get(ORDER, headers={"accept": "application/cbor"})
    statuses = []
    for response in as_json, as_cbor:
        revalidated = await http.get(ORDER, headers={"if-none-match": response.headers["etag"]})
        assert response.headers["vary"] == revalidated.headers["vary"] == "Accept"
        statuses.append(revalidated.status_code)
    assert statuses == [304, 200]
    assert (await put_order(http, 2, if_match=as_cbor.headers["etag"])).status_code == 200


async def test_quoted_and_bare_idempotency_keys_are_one_id(served, http):
    for key in ('"a\\"b"', 'a"b'):
        assert (await http.post(RECORDS, json={}, headers={"idempotency-key": key})).status_code == 201
    assert await served.db.collection("orders").count() == 1


async def test_retry_of_an_id_that_was_stored_with_its_quotes_is_a_duplicate(served, http):
    request = Request([CollectionCodec("orders").build_operation("put", "1", {"total": 1})], 0, principal="ada")
    bind_transaction_id(request, '"k"')
    await get_store(served.db).commit(request)
    assert (await put_order(http, 1, idempotency_key='"k"')).json()["version"] == 1


async def test_blob_supports_conditional_requests(served, http):
    path = f"/v1/content/{(await Content(served.db).put(b'bytes')).hash}"
    etag = (await http.head(path)).headers["etag"]
    expected_statuses = {
        ("if-none-match", etag): 304,
        ("if-none-match", f'"other", W/{etag}'): 304,
        ("if-none-match", '"other"'): 200,
        ("if-match", etag): 200,
        ("if-match", '"other"'): 412,
    }
    assert {it: (await http.get(path, headers=[it])).status_code for it in expected_statuses} == expected_statuses


async def test_openapi_server_url_resolves_behind_any_prefix(http):
    (server,) = (await http.get("/v1/openapi.json")).json()["servers"]
    for base_url in ("https://example.com/", "https://example.com/proxy/db/"):
        assert urljoin(f"{base_url}v1/openapi.json", server["url"]) == base_url
