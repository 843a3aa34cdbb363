"""Checks records that format 2 stored against the constraints on nested paths.

In format 2 a path did not enter a list, so stored records can violate a unique index or a contract that now applies to
the elements. Such a store must open whole, so its violations are kept and logged. A collection is *exempt* while its
recheck runs, and afterwards if that found a violation. In an exempt collection:

- a write may keep a violation of a constraint on a nested path, but cannot add one;
- `verify` logs those violations instead of failing.

The recheck also writes the unique keys of list elements, so the engine delays writes to a collection that needs them.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.values import Value, decode, truncate_repr
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import RangeCursor, ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Constraints
from feltdb_async.core.schema.contracts import find_violation
from feltdb_async.core.schema.rows import unpack_live_row
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.unique import (
    NO_UNIQUE_KEYS,
    describe_duplicate,
    describe_parallel_lists,
    find_conflicting_id,
    find_other_owner,
    find_unique_keys,
    pack_owner,
)

_LOGGED_VIOLATIONS: Final = 10

_log = logging.getLogger("feltdb_async")


def recheck_records(state: BatchState, collection: str, records: Sequence[tuple[bytes, int, Value]]) -> ReadPlan[None]:
    """Write the unique keys of the live `records`, and mark `collection` as exempt if one violates a constraint.

    Each record is an id, an expiry and a value.
    """
    constraints = state.catalog.constraints[collection]
    violations = [message for id, _, value in records for message in _check_record(constraints, collection, id, value)]
    insertions = [
        (unique, id, expires_us, unique_key, values)
        for unique in constraints.nested_unique_indexes
        for id, expires_us, value in records
        for unique_key, values in (find_unique_keys(unique, value) or NO_UNIQUE_KEYS).items()
    ]
    yield from state.load([unique_key for _, _, _, unique_key, _ in insertions])
    for unique, id, expires_us, unique_key, values in insertions:
        owner = pack_owner(id, expires_us)
        if conflicting_id := find_conflicting_id(state.cache[unique_key], id, state.now_us):
            state.write(unique_key + id, owner)
            violations.append(describe_duplicate(unique, id.decode(), conflicting_id, values))
        elif state.cache[unique_key] != owner:
            state.write(unique_key, owner)
    if violations and collection not in state.catalog.exempt_collections:
        state.set_catalog(replace(state.catalog, exempt_collections=(*state.catalog.exempt_collections, collection)))
        _log.warning(
            "Records in %s violate a constraint that now applies to list elements. They are kept, and verify lists "
            "them. The first: %s",
            truncate_repr(collection),
            violations[0],
        )


def log_violations(context: ReadContext, collection: str) -> ReadPlan[None]:
    """Log how many violations an exempt collection has, and the first few."""
    constraints, prefix = (
        context.catalog.constraints.get(collection, Constraints()),
        keys.make_records_prefix(collection),
    )
    cursor, violation_count, examples = RangeCursor(prefix, keys.compute_prefix_end(prefix)), 0, list[str]()
    while pairs := (yield from cursor.read_next()):
        for key, stored in pairs:
            if row := unpack_live_row(stored, context.now_us):
                violations = yield from _find_violations(
                    context, constraints, collection, key[len(prefix) :], decode(row[2])
                )
                violation_count += len(violations)
                examples += violations[: _LOGGED_VIOLATIONS - len(examples)]
    if violation_count:
        _log.warning(
            "%s has %d constraint violations. %s", truncate_repr(collection), violation_count, " ".join(examples)
        )


def _find_violations(
    context: ReadContext, constraints: Constraints, collection: str, id: bytes, value: Value
) -> ReadPlan[list[str]]:
    violations = [*_check_record(constraints, collection, id, value)]
    for unique in constraints.nested_unique_indexes:
        for unique_key, values in (find_unique_keys(unique, value) or NO_UNIQUE_KEYS).items():
            if conflicting_id := (yield from find_other_owner(unique_key, id, context.now_us, {})):
                violations.append(describe_duplicate(unique, id.decode(), conflicting_id, values))
    return violations


def _check_record(constraints: Constraints, collection: str, id: bytes, value: Value) -> Iterator[str]:
    """Describe the violations that do not depend on other records."""
    for version, contract in constraints.contracts:
        if violation := find_violation(contract, value, 0):
            name = format_record_name(collection, id.decode())
            yield f"The record {name} violates version {version} of the contract: {violation}."
    for unique in constraints.nested_unique_indexes:
        if len(unique.terms) > 1 and find_unique_keys(unique, value) is None:
            yield describe_parallel_lists(unique, id.decode())
