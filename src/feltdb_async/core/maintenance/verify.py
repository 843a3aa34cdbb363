"""Checks that a store's entries are consistent with each other, in memory that does not grow with the store.

Every derived entry is recomputed from its record and looked up. The derived entries are then counted, which detects any
that belong to no record.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.msgpack_codec import unpack, unpack_all
from feltdb_async.core.maintenance.recheck import log_violations
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import RangeCursor, ReadPlan, visit_values
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Constraints
from feltdb_async.core.schema.indexes import build_index_entries
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction.commit_log import number_commits
from feltdb_async.core.transaction.history import unpack_version
from feltdb_async.core.transaction.idempotency import IdempotencyRecord
from feltdb_async.core.transaction.unique import NO_UNIQUE_KEYS, find_unique_keys, pack_owner
from feltdb_async.errors import FeltDBError, JournalCorruptionError

_NO_CONSTRAINTS: Final = Constraints()
_WRITES_PER_STEP: Final = 2000


@dataclass(frozen=True, slots=True)
class Verification:
    """The revision at which `Database.verify` found the store valid, and how many entries of each kind it checked."""

    revision: int
    records: int
    index_entries: int
    logged_commits: int
    receipts: int
    """The number of idempotency records for transaction ids that callers chose."""


def verify_store(context: ReadContext) -> ReadPlan[Verification]:
    expected: Counter[bytes] = Counter()
    records = yield from _verify_records(context, expected)
    entries = yield from _verify_derived(context, expected)
    commits = yield from _verify_log(context)
    idempotency_count = yield from _verify_idempotency_records(context)
    yield from _verify_history(context)
    for collection in context.catalog.exempt_collections:
        yield from log_violations(context, collection)
    return Verification(context.metadata.revision, records, entries, commits, idempotency_count)


def _make_corruption_error(problem: str) -> JournalCorruptionError:
    return JournalCorruptionError(f"The store is inconsistent: {problem}. Restore a backup, or salvage the records.")


@contextmanager
def _translate_decode_errors(describe_entry: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except FeltDBError:
        raise
    except Exception as error:
        raise _make_corruption_error(f"{describe_entry()} cannot be decoded ({error!r})") from error


def _open_cursor(prefix: bytes) -> RangeCursor:
    return RangeCursor(prefix, keys.compute_prefix_end(prefix))


def _verify_records(context: ReadContext, expected: Counter[bytes]) -> ReadPlan[int]:
    """Return the number of records, and count their derived entries in `expected`, by key prefix."""
    cursor, records = _open_cursor(keys.RECORDS), 0
    while pairs := (yield from cursor.read_next()):
        records += len(pairs)
        derived_entries: list[tuple[bytes, bytes, bytes, bytes, bool]] = []
        with _translate_decode_errors(lambda: f"the record under {key!r:.200}"):  # noqa: B023 (it needs the key that failed)
            for key, stored in pairs:
                for entry in compute_derived_entries(context, key, stored):
                    derived_entries.append((key, *entry))
        for start in range(0, len(derived_entries), 256):
            chunk = derived_entries[start : start + 256]
            found = yield [entry_key for _, _, entry_key, _, _ in chunk]
            for (key, prefix, _, value, required), actual in zip(chunk, found, strict=True):
                if actual == value:
                    expected[prefix] += 1
                elif required:
                    raise _make_corruption_error(
                        f"an index does not hold the record {format_record_name(*keys.split_record_key(key))}"
                    )
    return records


def compute_derived_entries(
    context: ReadContext, key: bytes, stored: bytes
) -> Iterator[tuple[bytes, bytes, bytes, bool]]:
    """Yield the prefix, key and value of each entry derived from a record, and whether the entry must exist."""
    collection, id = keys.split_record_key(key)
    version, expires_us, body = unpack_row(stored)
    (value,), constraints = unpack_all([body]), context.catalog.constraints.get(collection, _NO_CONSTRAINTS)
    if type(value) is not dict or not version:
        raise _make_corruption_error(f"{format_record_name(collection, id)} is not a record")
    is_live = not 0 < expires_us <= context.now_us
    if is_live and (violation := context.catalog.check_stored_record(collection, value, expires_us)):
        raise _make_corruption_error(
            f"the record {format_record_name(collection, id)} violates the contract: {violation}"
        )
    if expires_us:
        yield keys.EXPIRIES, keys.make_expiry_key(expires_us, key), b"", True
    for index in constraints.indexes:
        for entry_key, payload in build_index_entries(index, id.encode(), value, expires_us).items():
            yield index.prefix, entry_key, payload, index.ready
    for unique in constraints.unique_indexes:
        owner, allows_duplicates = pack_owner(id.encode(), expires_us), constraints.allows_duplicates(unique)
        for unique_key in find_unique_keys(unique, value) or NO_UNIQUE_KEYS:
            yield unique.prefix, unique_key, owner, unique.ready and is_live and not allows_duplicates
            if allows_duplicates:
                yield unique.prefix, unique_key + id.encode(), owner, False


def _verify_derived(context: ReadContext, expected: Counter[bytes]) -> ReadPlan[int]:
    found: Counter[bytes] = Counter()
    for prefix, length in (keys.INDEXES, len(keys.make_index_prefix(0))), (keys.EXPIRIES, 1):
        cursor = _open_cursor(prefix)
        while pairs := (yield from cursor.read_next()):
            found.update([key[:length] for key, _ in pairs])
    for number in context.catalog.dropped:
        del found[keys.make_index_prefix(number)]
    if orphan_count := (found - expected).total():
        raise _make_corruption_error(f"{orphan_count:,} index entries belong to no record")
    return found.total()


def _verify_log(context: ReadContext) -> ReadPlan[int]:
    """Check that the log ends at the current revision, has no gap, and names no version above the stored one."""
    cursor, expected_revision, found = _open_cursor(keys.LOG), context.metadata.revision, False
    while pairs := (yield from cursor.read_next()):
        written: dict[tuple[str, str], int] = {}
        for key, entry in pairs:
            with _translate_decode_errors(lambda: "a log entry"):
                last_revision, at_us, logged = unpack(entry)
                commits, found = number_commits(last_revision, at_us, logged), True
                if key != keys.make_log_key(expected_revision) or last_revision != expected_revision:
                    raise _make_corruption_error(f"the log does not hold revision {expected_revision}")
                expected_revision -= len(commits)
                for _, _, (_, _, changes) in reversed(commits):
                    for collection, id, _, version in reversed(changes):
                        written.setdefault((collection, id), version)
            if len(written) > _WRITES_PER_STEP:
                yield from _verify_logged_versions(written)
                written = {}
        yield from _verify_logged_versions(written)
    if context.metadata.revision and not found:
        raise _make_corruption_error(f"the log does not hold revision {expected_revision}")
    return context.metadata.revision - expected_revision


def _verify_logged_versions(written: dict[tuple[str, str], int]) -> ReadPlan[None]:
    names = list({collection for collection, _ in written})
    high_water_marks = dict(zip(names, (yield [keys.make_high_water_mark_key(name) for name in names]), strict=True))
    prefixes = {name: keys.make_records_prefix(name) for name in names}

    def check_version(name: tuple[str, str], stored: bytes | None) -> None:
        stored_version = unpack_row(stored)[0] if stored else int.from_bytes(high_water_marks[name[0]] or b"")
        if stored_version < written[name]:
            raise _make_corruption_error(f"version {written[name]} of {format_record_name(*name)} is logged, but lost")

    yield from visit_values(written, lambda name: prefixes[name[0]] + name[1].encode(), check_version)


def _verify_idempotency_records(context: ReadContext) -> ReadPlan[int]:
    cursor, count = _open_cursor(keys.IDEMPOTENCY_RECORDS), 0
    while pairs := (yield from cursor.read_next()):
        count += len(pairs)
        with _translate_decode_errors(lambda: "an idempotency record"):
            unpacked = [IdempotencyRecord.unpack(stored) for _, stored in pairs]
            # An imported idempotency record has no digest, and its revisions may come from another system.
            if any(record.digest and record.outcome.state_after > context.metadata.revision for record in unpacked):
                raise _make_corruption_error("an idempotency record names a commit that the store does not have")
    return count


def _verify_history(context: ReadContext) -> ReadPlan[None]:
    cursor = _open_cursor(keys.HISTORY)
    while pairs := (yield from cursor.read_next()):
        with _translate_decode_errors(lambda: "a history entry"):
            if any((unpack_version(entry).revision or 0) > context.metadata.revision for _, entry in pairs):
                raise _make_corruption_error("a history names a commit that the store does not have")
