"""Enforces the constraints of a commit's collections, and maintains their indexes and change indexes."""

from collections.abc import Iterable

from feltdb_async.core.encoding.field_paths import Path, find_keys
from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.catalog import Catalog, Constraints
from feltdb_async.core.schema.contracts import (
    CollectionContract,
    find_field_violation,
    find_violation,
    list_nested_paths,
)
from feltdb_async.core.schema.indexes import ListEntryBudget, build_index_entries
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction.batch_state import BatchState, Writes
from feltdb_async.core.transaction.change_index import TrackedChange, update_change_index
from feltdb_async.core.transaction.unique import (
    NO_UNIQUE_KEYS,
    UniqueKeyChange,
    find_unique_keys,
    make_parallel_lists_error,
    update_unique_keys,
)
from feltdb_async.core.transaction.write_set import PendingWrite
from feltdb_async.errors import (
    ContractViolationError,
    InvalidRequestError,
)


def enforce_constraints(
    state: BatchState, writes: Iterable[PendingWrite], principal: str | None = None, has_new_values: bool = True
) -> ReadPlan[None]:
    """Raise if `writes` violate a constraint, and otherwise add their derived entries to the batch.

    The change index records `principal`. If `has_new_values` is False, neither contracts nor the limit on index entries
    apply.
    """
    budget = ListEntryBudget() if has_new_values else None
    constraints_by_collection = state.catalog.constraints
    entries: Writes = {}
    unique_changes: list[UniqueKeyChange] = []
    tracked_changes: list[TrackedChange] = []
    for write in writes:
        constraints = constraints_by_collection.get(write.collection)
        if constraints is None:
            continue
        value = write.get_partial_value(constraints.fields_read)
        if constraints.contracts and has_new_values:
            _check_contracts(constraints, write, value)
        # An expired row still has its entries, until it is reclaimed or replaced.
        old_value, old_expiry = None, 0
        if write.stored is not None and (constraints.indexes or constraints.unique_indexes):
            old_value, old_expiry = write.get_stored_value(), (write.before or unpack_row(write.stored))[1]
        for index in constraints.indexes:
            id = write.id.encode()
            new_entries = {} if value is None else build_index_entries(index, id, value, write.expires_us, budget)
            if old_value is not None:
                for key, payload in build_index_entries(index, id, old_value, old_expiry).items():
                    if key not in new_entries:
                        entries[key] = None
                    elif new_entries[key] == payload:
                        del new_entries[key]
            entries.update(new_entries)
        if constraints.change_index is not None:
            tracked_changes.append((constraints.change_index, write.id, value))
        for unique in constraints.unique_indexes:
            old_keys = NO_UNIQUE_KEYS if old_value is None else find_unique_keys(unique, old_value) or NO_UNIQUE_KEYS
            new_keys = NO_UNIQUE_KEYS if value is None else find_unique_keys(unique, value)
            if new_keys is None:
                raise make_parallel_lists_error(unique, write.id)
            id, was_live = write.id.encode(), write.before is not None
            has_duplicates = constraints.allows_duplicates(unique)
            unique_changes.append(
                UniqueKeyChange(unique, id, write.expires_us, old_keys, new_keys, was_live, has_duplicates)
            )

    if unique_changes:
        state.write_all((yield from update_unique_keys(state, unique_changes)))
    if tracked_changes:
        yield from update_change_index(state, tracked_changes, principal)
    # No write transaction reads an index entry, so they bypass the cache.
    state.batch.update(entries)
    if budget is not None:
        state.record_bytes += budget.byte_count


def reject_protected_writes(catalog: Catalog, writes: Iterable[PendingWrite]) -> None:
    """Raise if one of `writes` is to a write-protected collection, which only a request with a procedure may write."""
    for write in writes:
        if write_method := catalog.protected_collections.get(write.collection):
            raise InvalidRequestError(
                f"The collection {truncate_repr(write.collection)} is write-protected. Write it through {write_method}."
            )


def _check_contracts(constraints: Constraints, write: PendingWrite, value: Value | None) -> None:
    for version, contract in constraints.contracts:
        violation = None if value is None else find_violation(contract, value, write.expires_us)
        if violation and constraints.is_exempt and value is not None and write.before is not None:
            violation = find_violation(
                contract, value, write.expires_us, _find_unchanged_violations(contract, write.get_stored_value(), value)
            )
        if contract.append_only and write.before is not None:
            violation = "the collection is append-only"
        if violation:
            raise make_contract_error(version, write.collection, write.id, violation)


def _find_unchanged_violations(contract: CollectionContract, old_value: Value, value: Value) -> list[Path]:
    """Return the nested paths at which `old_value` violates `contract`, and whose values have not changed."""
    return [
        path
        for path in list_nested_paths(contract)
        if find_field_violation(contract.by_path[path], old_value, path)
        and find_keys(old_value, path) == find_keys(value, path)
    ]


def make_contract_error(version: int, collection: str, id: str, violation: str) -> ContractViolationError:
    error = ContractViolationError(
        f"The record {format_record_name(collection, id)} violates version {version} of the contract: {violation}. "
        "Nothing was changed."
    )
    error.record = collection, id
    return error
