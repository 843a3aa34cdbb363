"""A scan, an index and plain Python give the same records in the same order."""

import itertools

import pytest

from feltdb_async import open_db
from feltdb_async.core.encoding.sort_keys import encode_sort_key, get_key_length
from feltdb_async.limits import MAX_BACKEND_KEY_BYTES
from feltdb_async.testing.conformance.database.queries import collect_paged_ids
from tests.core.query import reference_model
from tests.core.query.samples import IDS, VALUES, SampleGenerator
from tests.support.backends import AsyncBackendAdapter, AsyncViewAdapter, FaultInjectingBackend
from tests.support.stores import ALL_KINDS, make_store_spec

pytestmark = pytest.mark.anyio


def test_sort_keys_preserve_order_and_are_prefix_free():
    keyed = [
        (encode_sort_key(value), reference_model.make_sort_key(value))
        for value in VALUES + [[value] for value in VALUES]
    ]
    for (key, expected), (other_key, other_expected) in itertools.product(keyed, repeat=2):
        assert (key < other_key) == (expected < other_expected)
        assert key.startswith(other_key) == (expected == other_expected)


def test_key_length_is_found_within_joined_keys():
    for value in [*VALUES, VALUES, {"a": VALUES}]:
        assert get_key_length(encode_sort_key(value) + b"\x00\xff" * 20) == len(encode_sort_key(value))


async def check_agreement(target, seed, **options):
    """Return the number of queries that used an index and had a match."""
    samples, now, records, indexed_query_count = SampleGenerator(seed), [1e9], {}, 0
    async with open_db(target, clock=lambda: now[0], **options) as db:
        now[0] = (await db.now()).timestamp()  # An earlier seed may have advanced store time.
        scanned, indexed = collections = [db.collection(f"{seed}{name}".ljust(255, "x")) for name in "si"]

        async def write_records(count):
            async with db.transaction() as tx:
                for id in samples.sample(IDS, count):
                    action, value = (
                        samples.choice(["put"] * 6 + ["long_ttl", "short_ttl", "delete"]),
                        samples.make_record(),
                    )
                    for collection in collections:
                        if action == "delete":
                            tx.delete(collection, id, missing_ok=True)
                        else:
                            tx.put(collection, id, value, ttl={"long_ttl": 1e6, "short_ttl": 1}.get(action))
                    records[id] = value
                    if action in ("short_ttl", "delete"):
                        del records[id]
            now[0] += 2

        indexes = [samples.make_index() for _ in range(3)]
        for index, count in zip(indexes, [len(IDS), 15, 5], strict=True):
            await indexed.create_index(*index)
            await write_records(count)

        for _ in range(20):
            where, order_by = samples.make_query(samples.choice(indexes))
            expected = reference_model.select_ids(records, where, order_by)
            for collection in collections:
                page = await collection.query(where, order_by=order_by)
                assert [record.id for record in page.records] == expected
                assert [reference_model.make_sort_key(it.value) for it in page.records] == [
                    reference_model.make_sort_key(records[id]) for id in expected
                ]
                assert (
                    await collect_paged_ids(collection, where, order_by, samples.choice([1, 2, 3, 7, 33])) == expected
                )
                assert [record.id async for record in collection.iterate(where, order_by=order_by)] == expected
                assert await collection.count(where) == len(expected)
                indexed_query_count += bool(page.plan.index and expected)

        where = [samples.make_condition(reference_model.split_term(indexes[0][0])[0])]
        deleted_ids = reference_model.select_ids(records, where, [])
        for collection in (scanned, indexed):
            assert await collection.delete_where(where) == len(deleted_ids)
            remaining_ids = await collect_paged_ids(collection, None, indexes[0], 100)
            assert remaining_ids == [
                id for id in reference_model.select_ids(records, [], indexes[0]) if id not in deleted_ids
            ]
        await db.verify()
    return indexed_query_count


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_random_queries_agree_by_scan_by_index_and_in_plain_python(kind, tmp_path, anyio_backend):
    store = make_store_spec(kind, tmp_path)
    seeds = [f"{kind} {anyio_backend} {n}" for n in range(10 if kind == "memory" else 2)]
    assert sum([await check_agreement(store.target, seed, access=store.access) for seed in seeds]) > len(seeds)


async def test_written_and_scanned_keys_are_within_backend_limit(monkeypatch):
    scan_key_lengths, scan = [], AsyncViewAdapter.scan

    async def record_scan(view, start, stop, limit, reverse):
        scan_key_lengths.extend([len(start), len(stop)])
        return await scan(view, start, stop, limit, reverse)

    monkeypatch.setattr(AsyncViewAdapter, "scan", record_scan)
    backend = AsyncBackendAdapter(FaultInjectingBackend())
    for seed in range(3):
        await check_agreement(backend, seed)
    assert 1900 < max(len(key) for batch in backend.inner.batches for key in batch) <= MAX_BACKEND_KEY_BYTES
    assert 1024 < max(scan_key_lengths) <= MAX_BACKEND_KEY_BYTES
