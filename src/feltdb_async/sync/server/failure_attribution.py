"""Finds the mutation that caused a constraint violation, since the engine reports only the violating record."""

from collections.abc import Sequence
from typing import NamedTuple

from feltdb_async.core.encoding.values import Value
from feltdb_async.core.schema.catalog import Catalog, Constraints
from feltdb_async.core.schema.contracts import find_violation
from feltdb_async.core.transaction.procedure import RecordName
from feltdb_async.core.transaction.unique import find_unique_keys


class Change(NamedTuple):
    mutation_id: str
    row: RecordName
    before: Value | None
    after: Value | None


def find_failing_mutation(catalog: Catalog, changes: Sequence[Change], record: RecordName | None) -> str:
    """Return the id of the mutation among `changes` that made `record` violate a contract or a unique index."""
    record_changes = [change for change in changes if change.row == record] or changes
    collection = record_changes[-1].row[0]
    constraints = catalog.constraints[collection]
    candidates = []
    if _violates_contract(constraints, record_changes[-1].after):
        candidates = [change for change in record_changes if not _violates_contract(constraints, change.before)]
    elif not any(contract.append_only for _, contract in constraints.contracts):
        # The reported record may have had the unique key before the push, so examine the whole collection.
        unique_keys = _list_unique_keys(constraints, record_changes[-1].after)
        collection_changes = [change for change in changes if change.row[0] == collection]
        candidates = [
            change
            for change in collection_changes
            if unique_keys
            & (_list_unique_keys(constraints, change.after) - _list_unique_keys(constraints, change.before))
        ]
    return (candidates[-1] if candidates else record_changes[0]).mutation_id


def _violates_contract(constraints: Constraints, row: Value | None) -> bool:
    return row is not None and any(find_violation(contract, row, 0) for _, contract in constraints.contracts)


def _list_unique_keys(constraints: Constraints, row: Value | None) -> set[bytes]:
    return (
        set()
        if row is None
        else {key for index in constraints.unique_indexes for key in find_unique_keys(index, row) or ()}
    )
