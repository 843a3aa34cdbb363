"""Runs the commit logic against a dict, without a backend or an event loop."""

from feltdb_async.core.encoding.values import decode, encode_value
from feltdb_async.core.maintenance.verify import verify_store
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import READ_TIME, Scan, run_plan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import CatalogCache
from feltdb_async.core.schema.metadata import build_initial_batch
from feltdb_async.core.schema.rows import unpack_live_row
from feltdb_async.core.transaction.batch_state import begin_batch
from feltdb_async.core.transaction.digest import compute_request_digest
from feltdb_async.core.transaction.execution import execute_requests
from feltdb_async.core.transaction.merge import encode_changes
from feltdb_async.core.transaction.prefetch import PrefetchSize
from feltdb_async.core.transaction.recent_changes import RecentChanges
from feltdb_async.core.transaction.request import MERGE_KINDS, Operation, Request

COLLECTION = "items"


def make_key(id, collection=COLLECTION):
    return keys.make_records_prefix(collection) + id.encode()


def make_operation(kind, id, content=None, collection=COLLECTION, **options):
    body = b"" if content is None else encode_changes(content) if kind in MERGE_KINDS else encode_value(content)
    return Operation(kind, collection, id, make_key(id, collection), body, **options)


def make_request(*operations, **options):
    request = Request(operations, sum(len(operation.body) for operation in operations), **options)
    request.digest = compute_request_digest(request)
    return request


class DictStore:
    def __init__(self):
        self.entries = build_initial_batch("store")
        self.now_us = 1_000_000
        self.durable_indexes = set()
        self._catalogs = CatalogCache(lambda: 0)
        self._recent_changes = RecentChanges()

    def execute_group(self, *requests):
        """Execute `requests` as one batch, store it, and return each one's outcome or error."""
        results, self.durable_indexes = [], set()
        plan = execute_requests(
            self._catalogs, PrefetchSize(), self._recent_changes, requests, results, self.durable_indexes
        )
        self._store_batch(self._run_plan(plan))
        return results

    def commit(self, *operations, **options):
        (result,) = self.execute_group(make_request(*operations, **options))
        if isinstance(result, Exception):
            raise result
        return result

    def run_task(self, task, *arguments):
        """Run the read plan `task(state, *arguments)` as one write transaction, and return its result."""
        state = self.begin_batch()
        result = self._run_plan(task(state, *arguments))
        self._store_batch(state)
        return result

    def run_until_done(self, task, *arguments):
        while not (result := self.run_task(task, *arguments)):
            pass
        assert result is True

    def begin_batch(self):
        return self._run_plan(begin_batch(self._catalogs, []))

    def get_value(self, id, collection=COLLECTION):
        row = unpack_live_row(self.entries.get(make_key(id, collection)), self.now_us)
        return row and decode(row[2])

    def list_values(self, collection):
        prefix = keys.make_records_prefix(collection)
        ids = [key.removeprefix(prefix).decode() for key in sorted(self.entries) if key.startswith(prefix)]
        return [self.get_value(id, collection) for id in ids]

    def verify(self):
        state = self.begin_batch()
        self._run_plan(verify_store(ReadContext(state.metadata, state.catalog, self.now_us)))

    def _store_batch(self, state):
        self.entries = {key: value for key, value in (self.entries | state.finish()).items() if value is not None}

    def _run_plan(self, plan):
        return run_plan(plan, self._execute_step)

    def _execute_step(self, step):
        if step is READ_TIME:
            return lambda metadata: (self.now_us, None)
        if isinstance(step, Scan):
            pairs = [(key, value) for key, value in self.entries.items() if step.start <= key < step.stop]
            return sorted(pairs, reverse=step.reverse)[: step.limit]
        return [self.entries.get(key) for key in step]
