"""Unit tests of the commit logic. The integrity check runs after each."""

from dataclasses import replace

import pytest

from feltdb_async import CollectionContract, Contract, Increment, errors
from feltdb_async.core.encoding.identifiers import UnloggedName
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.maintenance import cleanup, index_build
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.read_plan import make_constant_plan
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction import change_index, external_fields
from feltdb_async.core.transaction.replay import RecordReplay
from feltdb_async.core.transaction.request import Condition, Fence, QueryFence
from feltdb_async.core.transaction.wait_queue import DEFERRED, add_reservation
from tests.core.transaction.dict_store import COLLECTION, DictStore, make_key, make_operation, make_request


@pytest.fixture
def store():
    store = DictStore()
    yield store
    store.verify()


def make_put(id, **value):
    return make_operation("put", id, value)


def make_increment(id):
    return make_operation("upsert", id, {"count": Increment(1)})


def create_unique_index(store, field):
    store.run_until_done(index_build.build_index, COLLECTION, (((field,), False),), True)


def reserve_record(store, reservation_id, id):
    return store.run_task(add_reservation, reservation_id, [(COLLECTION, id)], 1000)


def test_each_request_of_a_group_sees_earlier_ones_and_gets_its_own_revision(store):
    outcomes = store.execute_group(*[make_request(make_increment("a")) for _ in range(3)])
    assert [(outcome.state_before, outcome.state_after) for outcome in outcomes] == [(0, 1), (1, 2), (2, 3)]
    assert [decode(outcome.merged)["count"] for outcome in outcomes] == [1, 2, 3]


def test_rejected_request_writes_nothing_and_does_not_affect_its_group(store):
    rejected = make_request(make_put("b"), make_operation("update", "missing", {"n": 1}))
    _, error, last = store.execute_group(make_request(make_put("a")), rejected, make_request(make_put("c")))
    assert isinstance(error, errors.NotFoundError)
    assert last.state_after == 2
    assert [store.get_value(id) for id in "abc"] == [{}, None, {}]


def test_operations_on_one_record_produce_one_version(store):
    assert store.commit(make_increment("a"), make_increment("a")).written == [(COLLECTION, "a", "insert", 1)]
    assert store.get_value("a") == {"count": 2}


def test_request_without_effect_stores_nothing(store):
    entries = store.entries
    assert store.commit(make_operation("delete_if_present", "a")).state_after == 0
    assert store.entries == entries


def test_recreated_record_does_not_reuse_a_version(store):
    for operation in make_put("a"), make_put("a"), make_operation("delete", "a"):
        store.commit(operation)
    assert store.commit(make_put("a")).written == [(COLLECTION, "a", "insert", 3)]


def test_insert_over_an_expired_record_logs_its_expiry(store):
    store.commit(make_operation("put", "a", {}, ttl_us=10))
    store.now_us += 9
    with pytest.raises(errors.ConditionalConflictError):
        store.commit(make_operation("insert", "a", {}))
    store.now_us += 1
    outcome = store.commit(make_operation("insert", "a", {}))
    assert outcome.written == [(COLLECTION, "a", "expire", 1), (COLLECTION, "a", "insert", 2)]


@pytest.mark.parametrize(
    ("id", "options", "expected_predicate"),
    [("a", {"absent": True}, "present"), ("a", {"version": 2}, "version"), ("b", {}, "missing")],
)
def test_failed_condition_reports_its_predicate(store, id, options, expected_predicate):
    store.commit(make_put("a"))
    with pytest.raises(errors.ConditionalConflictError) as caught:
        store.commit(make_put("c"), conditions=[Condition(COLLECTION, id, make_key(id), **options)])
    assert caught.value.failure.predicate == expected_predicate


def test_duplicate_returns_the_original_outcome_and_is_durable_only_in_a_later_batch(store):
    request = make_request(make_increment("a"), transaction_id="t")
    original, duplicate = store.execute_group(request, request)
    assert (original.binding, duplicate.binding, store.durable_indexes) == (None, "verified", set())
    (duplicate,) = store.execute_group(request)
    assert (duplicate.state_after, duplicate.merged, store.durable_indexes) == (1, original.merged, {0})
    assert store.get_value("a") == {"count": 1}


def test_transaction_id_is_bound_to_one_request_for_each_principal(store):
    store.commit(make_put("a"), transaction_id="t")
    with pytest.raises(errors.IdempotencyConflictError):
        store.commit(make_put("b"), transaction_id="t")
    assert store.commit(make_put("b"), transaction_id="t", principal="ada").binding is None


def test_ensure_inserts_once_and_rejects_another_fingerprint(store):
    store.commit(make_operation("ensure", "a", {"fingerprint": 1, "n": 1}))
    assert not store.commit(make_operation("ensure", "a", {"fingerprint": 1, "n": 2})).written
    with pytest.raises(errors.IdempotencyConflictError):
        store.commit(make_operation("ensure", "a", {"fingerprint": 2}))
    assert store.get_value("a") == {"fingerprint": 1, "n": 1}


def test_unique_index_rejects_a_duplicate_but_allows_a_swap(store):
    create_unique_index(store, "n")
    store.commit(make_put("a", n=1), make_put("b", n=2))
    with pytest.raises(errors.UniqueViolationError):
        store.commit(make_put("a", n=2))
    store.commit(make_put("a", n=2), make_put("b", n=1))
    assert store.list_values(COLLECTION) == [{"n": 2}, {"n": 1}]


def test_expired_record_releases_its_unique_key(store):
    create_unique_index(store, "n")
    store.commit(make_operation("put", "a", {"n": 1}, ttl_us=10))
    store.now_us += 10
    store.commit(make_put("b", n=1))
    store.run_until_done(cleanup.reclaim_expired)
    with pytest.raises(errors.UniqueViolationError):
        store.commit(make_put("c", n=1))


def test_contract_validates_the_final_value_of_a_request(store):
    store.run_until_done(index_build.apply_contract, Contract(1, {COLLECTION: CollectionContract({"count": int})}))
    with pytest.raises(errors.ContractViolationError):
        store.commit(make_put("a"))
    assert store.commit(make_put("a"), make_increment("a")).written


@pytest.mark.parametrize("is_same_group", [False, True])
@pytest.mark.parametrize(
    ("concurrent_write", "is_conflict"),
    [(make_put("read"), True), (make_put("new", n=1), True), (make_put("new", n=2), False)],
    ids=["read record", "matching record", "unrelated record"],
)
def test_fence_conflicts_only_with_writes_that_change_its_reads(store, concurrent_write, is_conflict, is_same_group):
    query = QueryFence(COLLECTION, [QueryPredicate(("n",), "==", 1)], set())
    fenced = make_request(make_put("result"), fences=[Fence(0, [(COLLECTION, "read")], [query])])
    if is_same_group:
        _, result = store.execute_group(make_request(concurrent_write), fenced)
    else:
        store.commit(concurrent_write)
        (result,) = store.execute_group(fenced)
    assert isinstance(result, errors.ConditionalConflictError) == is_conflict
    assert (store.get_value("result") is None) == is_conflict


def test_overlapping_reservation_is_granted_after_the_earlier_one_expires(store):
    assert [reserve_record(store, *pair) for pair in [("1", "a"), ("2", "a"), ("3", "b")]] == [True, False, True]
    store.now_us += 1000
    assert reserve_record(store, "2", "a")


def test_reservation_defers_plain_writes_only_after_its_owner_has_conflicted(store):
    reserve_record(store, "owner", "a")
    store.commit(make_put("a"))
    with pytest.raises(errors.ConditionalConflictError):
        store.commit(make_put("a"), reservation_id="owner", fences=[Fence(0, [(COLLECTION, "a")], [])])
    with pytest.raises(errors.ConditionalConflictError) as caught:
        store.commit(make_put("a"))
    assert caught.value.failure.predicate == DEFERRED
    store.commit(make_put("a"), reservation_id="owner", fences=[Fence(1, [(COLLECTION, "a")], [])])
    assert store.commit(make_put("a")).state_after == 3


def test_procedure_sees_the_operations_and_commits_with_them(store):
    unlogged = UnloggedName("_felt.copies")

    def copy_record(context):
        yield from context.load([(COLLECTION, "a")])
        for collection in "copies", unlogged:
            context.put((collection, "a"), context.get((COLLECTION, "a")))

    outcome = store.commit(make_increment("a"), procedure=copy_record)
    assert (outcome.state_after, outcome.written) == (1, [(COLLECTION, "a", "insert", 1)])
    assert store.get_value("a", "copies") == store.get_value("a", unlogged) == {"count": 1}


def test_failing_procedure_rejects_only_its_request(store):
    def raise_error(context):
        yield from context.load([])
        raise ZeroDivisionError

    error, _ = store.execute_group(make_request(make_put("a"), procedure=raise_error), make_request(make_put("b")))
    assert isinstance(error, errors.ServiceUnavailableError)
    assert [store.get_value(id) for id in "ab"] == [None, {}]


def test_write_protected_collection_accepts_only_a_request_with_a_procedure(store):
    store.run_task(
        lambda state: make_constant_plan(
            state.set_catalog(replace(state.catalog, protected_collections={COLLECTION: "owner.put"}))
        )
    )
    with pytest.raises(errors.InvalidRequestError, match=r"owner\.put"):
        store.commit(make_put("a"))
    assert store.commit(make_put("a"), procedure=lambda context: context.load([])).written


def test_change_index_keeps_one_entry_per_record_and_a_tombstone_in_its_old_partition(store):
    store.run_until_done(index_build.build_change_index, COLLECTION, "owner")
    for owner in "ada", "ada", "bob":
        store.commit(make_put("a", owner=owner))
    entries = sorted(store.list_values(change_index.ENTRIES), key=lambda entry: entry["since"])
    assert entries == [
        {"id": "a", "since": 1, "by": None, "gone_at": store.now_us},
        {"id": "a", "since": 4, "by": None},
    ]


def test_external_field_survives_an_update_and_is_deleted_with_its_record(store):
    collection, large_value = external_fields.QUEUE_PREFIX + "name", {"payload": "x" * 10_000}
    external_collection = external_fields.get_external_collection(collection, "payload")
    store.commit(make_operation("put", "a", large_value, collection))
    store.commit(make_operation("update", "a", {"n": 1}, collection))
    assert store.get_value("a", collection) == {"n": 1, "external_fields": ["payload"]}
    assert store.list_values(external_collection) == [large_value]
    store.commit(make_operation("delete", "a", collection=collection))
    assert store.list_values(external_collection) == []


def test_replay_predicts_the_commit_and_is_unchanged_by_a_rejected_call(store):
    store.commit(make_put("a", count=1))
    replay = RecordReplay(unpack_row(store.entries[make_key("a")]), store.now_us)
    with pytest.raises(errors.ConditionalConflictError):
        replay.apply(make_increment("a"), make_operation("insert", "a", {}))
    operations = make_increment("a"), make_operation("update", "a", {"n": 1}, ttl_us=10, expected_version=1)
    replay.apply(*operations)
    store.commit(*operations)
    _, expires_us, body = unpack_row(store.entries[make_key("a")])
    assert replay.get_row() == (1, expires_us, body)
    assert replay.get_value() == {"count": 2, "n": 1}
