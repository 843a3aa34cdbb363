"""Builds indexes and checks contracts while the store is in use.

Each step is one short write transaction, which the caller repeats until it is done. Other commits run between steps.
Invariants:

- Commits maintain an index as soon as it is defined, so the build visits each record once.
- No query uses an index before it is `ready`.
- The build's position is stored with each step, so any process can resume it after a crash.
- A caller stores a heartbeat with the position. Background maintenance resumes only builds without a recent one, so
  that a violation is reported to the caller who requested the build.
"""

from dataclasses import replace
from typing import Final

from feltdb_async.core.encoding.field_paths import SortTerm
from feltdb_async.core.encoding.msgpack_codec import pack, unpack
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.maintenance.recheck import recheck_records
from feltdb_async.core.read_plan import RangeCursor, ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog, IndexDefinition, IndexKind
from feltdb_async.core.schema.contracts import Contract, find_violation
from feltdb_async.core.schema.indexes import build_index_entries
from feltdb_async.core.schema.rows import unpack_row
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.change_index import update_change_index
from feltdb_async.core.transaction.constraints import make_contract_error
from feltdb_async.core.transaction.unique import (
    NO_UNIQUE_KEYS,
    find_conflicting_id,
    find_unique_keys,
    make_duplicate_error,
    make_parallel_lists_error,
    pack_owner,
)
from feltdb_async.errors import FeltDBError

type Progress = bool | FeltDBError
"""True if done, False if not, or the error that aborted the build. It is not raised, since the abort must commit."""

_RECORDS_PER_BATCH: Final = 400
_BYTES_PER_BATCH: Final = 1024 * 1024
# A build whose heartbeat is older than this has no caller.
_STALLED_US: Final = 3_000_000
_NO_HEARTBEAT: Final = 0


def build_index(
    state: BatchState, collection: str, declared_terms: tuple[SortTerm, ...], unique: bool
) -> ReadPlan[Progress]:
    catalog = state.catalog.with_definition("unique", collection, declared_terms) if unique else state.catalog
    state.set_catalog(catalog := catalog.with_definition("index", collection, declared_terms))
    # The unique keys are built first, so that a unique index is never ready without them. Only a caller that requested
    # them builds them. Otherwise another caller could receive the violation, and this one would restart indefinitely.
    constraint = catalog.find_definition("unique", collection, declared_terms) if unique else None
    for definition in (constraint, catalog.find_definition("index", collection, declared_terms)):
        if definition is not None and not definition.ready:
            return (yield from _advance_build(state, definition, state.now_us)) or False
    return True


def build_change_index(state: BatchState, collection: str, partition: str | None) -> ReadPlan[bool]:
    """Advance the build of a change index. A new `partition` replaces the old, and moves records between streams."""
    declared_terms: tuple[SortTerm, ...] = () if partition is None else (((partition,), False),)
    replaced = [
        other
        for other in state.catalog.definitions
        if (other.kind, other.collection) == ("track", collection) and other.declared_terms != declared_terms
    ]
    state.set_catalog(state.catalog.without_definitions(replaced).with_definition("track", collection, declared_terms))
    definition = state.catalog.find_definition("track", collection, declared_terms)
    if definition is None or definition.ready:
        return True
    yield from _advance_build(state, definition, state.now_us)
    return False


def drop_index(state: BatchState, collection: str, declared_terms: tuple[SortTerm, ...]) -> bool:
    catalog = state.catalog
    kinds: tuple[IndexKind, ...] = ("index", "unique")
    found = [definition for kind in kinds if (definition := catalog.find_definition(kind, collection, declared_terms))]
    if found:
        state.set_catalog(catalog.without_definitions(found))
    return bool(found)


def apply_contract(state: BatchState, contract: Contract) -> ReadPlan[Progress]:
    catalog = state.catalog
    if catalog.contract is not None and catalog.contract.version >= contract.version:
        return True
    if catalog.proposed is None:
        state.set_catalog(propose_contract(catalog, contract))
    # A contract that another caller has proposed is completed first.
    is_own_proposal = state.catalog.proposed == contract
    error = yield from _advance_contract(state, state.now_us)
    if error and not is_own_proposal:
        # The proposal is restored so that its own caller receives the error, instead of proposing it again. If that
        # caller is gone, background maintenance aborts it.
        state.set_catalog(catalog)
    return error if error and is_own_proposal else False


def has_stalled_build(catalog: Catalog, now_us: int) -> ReadPlan[bool]:
    """Return True if a build is unfinished and no caller is advancing it."""
    unready = [definition for definition in catalog.definitions if not definition.ready]
    if not unready:
        return catalog.proposed is not None
    progress_entries = yield [keys.make_build_progress_key(definition.number) for definition in unready]
    return all(abs(now_us - unpack(progress)[1]) > _STALLED_US for progress in progress_entries if progress)


def resume_builds(state: BatchState) -> ReadPlan[bool]:
    """Advance a stalled build. Return True if there is none."""
    if not (yield from has_stalled_build(state.catalog, state.now_us)):
        return True
    if state.catalog.rechecked_collections:
        yield from finish_rechecks(state)
    elif state.catalog.proposed is not None:
        yield from _advance_contract(state, _NO_HEARTBEAT)
    else:
        unready = [definition for definition in state.catalog.definitions if not definition.ready]
        yield from _advance_build(
            state, min(unready, key=lambda definition: definition.kind != "unique"), _NO_HEARTBEAT
        )
    return False


def finish_rechecks(state: BatchState) -> ReadPlan[bool]:
    """Advance a recheck, and return whether none was left."""
    for definition in state.catalog.definitions:
        if definition.kind == "recheck":
            yield from _advance_build(state, definition, _NO_HEARTBEAT)
            return False
    return True


def _list_unique_fields(contract: Contract | None) -> list[tuple[str, tuple[SortTerm, ...]]]:
    parts = contract.collections.items() if contract else ()
    return [
        (name, ((path, False),))
        for name, collection_contract in parts
        for path, rule in collection_contract.by_path.items()
        if rule.unique
    ]


def propose_contract(catalog: Catalog, contract: Contract) -> Catalog:
    current = catalog.contract.collections if catalog.contract else {}
    catalog = replace(catalog, proposed=contract)
    for name, collection_contract in contract.collections.items():
        if (collection_contract.fields or collection_contract.append_only) and collection_contract != current.get(name):
            catalog = catalog.with_definition("check", name, (), by_contract=True)
    for name, declared_terms in _list_unique_fields(contract):
        catalog = catalog.with_definition("unique", name, declared_terms, by_contract=True)
    return catalog


def activate_contract(catalog: Catalog, contract: Contract | None) -> Catalog:
    unique_fields = _list_unique_fields(contract)
    unused = [
        other
        for other in catalog.definitions
        if other.by_contract and (other.collection, other.declared_terms) not in unique_fields
    ]
    return replace(catalog.without_definitions(unused), contract=contract, proposed=None)


def _advance_contract(state: BatchState, heartbeat_us: int) -> ReadPlan[FeltDBError | None]:
    for definition in state.catalog.definitions:
        if definition.by_contract and not definition.ready:
            return (yield from _advance_build(state, definition, heartbeat_us))
    state.set_catalog(activate_contract(state.catalog, state.catalog.proposed))
    return None


def _advance_build(state: BatchState, definition: IndexDefinition, heartbeat_us: int) -> ReadPlan[FeltDBError | None]:
    """Process the next records for `definition`. On a violation, abort the build and return the error."""
    progress_key, prefix = (
        keys.make_build_progress_key(definition.number),
        keys.make_records_prefix(definition.collection),
    )
    (progress,) = yield [progress_key]
    cursor = RangeCursor(unpack(progress)[0] if progress else prefix, keys.compute_prefix_end(prefix))
    record_count = byte_count = 0
    while not cursor.is_finished and record_count < _RECORDS_PER_BATCH and byte_count < _BYTES_PER_BATCH:
        pairs = yield from cursor.read_next()
        if error := (yield from _index_records(state, definition, [(key[len(prefix) :], row) for key, row in pairs])):
            state.set_catalog(_abort_build(state.catalog, definition))
            return error
        record_count += len(pairs)
        byte_count += sum(len(row) for _, row in pairs)
    state.write(progress_key, None if cursor.is_finished else pack([cursor.start, heartbeat_us]))
    if cursor.is_finished:
        built = replace(definition, ready=True, is_rebuilding=False)
        definitions = tuple(built if other == definition else other for other in state.catalog.definitions)
        if definition.kind == "recheck":
            definitions = tuple(other for other in definitions if other != built)
        state.set_catalog(replace(state.catalog, definitions=definitions))
    return None


def _abort_build(catalog: Catalog, definition: IndexDefinition) -> Catalog:
    if definition.by_contract:
        return activate_contract(catalog, catalog.contract)
    index = catalog.find_definition("index", definition.collection, definition.declared_terms)
    return catalog.without_definitions(
        [definition, index] if index and index not in catalog.created_indexes else [definition]
    )


def _index_records(
    state: BatchState, definition: IndexDefinition, stored: list[tuple[bytes, bytes]]
) -> ReadPlan[FeltDBError | None]:
    rows = [(id, unpack_row(row)) for id, row in stored]
    records = [(id, expires_us, decode(body)) for id, (_, expires_us, body) in rows]
    if definition.kind == "track":
        yield from update_change_index(
            state, [(definition, id.decode(), value) for id, _, value in records], only_untracked=True
        )
        return None
    if definition.kind == "index":
        for id, expires_us, value in records:
            state.batch.update(build_index_entries(definition, id, value, expires_us))
        return None

    live = [record for record in records if not 0 < record[1] <= state.now_us]
    if definition.kind == "recheck":
        yield from recheck_records(state, definition.collection, live)
        return None
    if definition.kind == "check":
        contract, name = state.catalog.proposed, definition.collection
        assert contract is not None
        for id, expires_us, value in live:
            if violation := find_violation(contract.collections[name], value, expires_us):
                return make_contract_error(contract.version, name, id.decode(), violation)
        return None

    keys_by_record = [find_unique_keys(definition, value) for _, _, value in live]
    yield from state.load(
        [unique_key for unique_keys in keys_by_record for unique_key in unique_keys or NO_UNIQUE_KEYS]
    )
    for (id, expires_us, _), unique_keys in zip(live, keys_by_record, strict=True):
        if unique_keys is None:
            return make_parallel_lists_error(definition, id.decode())
        for unique_key, values in unique_keys.items():
            if conflicting_id := find_conflicting_id(state.cache[unique_key], id, state.now_us):
                return make_duplicate_error(definition, id.decode(), conflicting_id, values)
            state.write(unique_key, pack_owner(id, expires_us))
    return None
