"""The catalog: the index definitions, the contract and the retention of a store.

Invariants:

- The catalog is one entry, and the metadata has its version. Every read and write transaction loads the metadata, and
  so detects a stale cached catalog without another read, whichever process changed it.
- A `Catalog` is immutable.
- An index number is never reused, so the entries of a dropped index can be erased later.
- `Catalog.pack` and `Catalog.unpack` alone define the stored names and field orders.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from feltdb_async.core.encoding.field_paths import ID_PATH, Path, SortTerm, normalize_direction, serialize_term
from feltdb_async.core.encoding.msgpack_codec import pack, unpack
from feltdb_async.core.encoding.times import Duration, to_duration_us
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.query.query import Index
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.contracts import CollectionContract, Contract, find_violation, list_nested_paths
from feltdb_async.core.schema.metadata import StoreMetadata, check_format_version
from feltdb_async.errors import InvalidRequestError, JournalCorruptionError

type IndexKind = Literal["index", "unique", "check", "track", "recheck"]
"""The stored kinds. `track` is a change index, and `check` validates the stored records against a proposed contract."""


@dataclass(frozen=True, slots=True)
class Retention:
    """How long a store retains its change feed and transaction ids.

    It is stored, and applies to every process until it is set again.

    Raises:
        InvalidRequestError: `commits` or `commit_log_bytes` is not a positive integer, or `transaction_ids` is not a
            valid duration.
    """

    commits: int = 100_000
    """The number of most recent commits that the change feed retains."""
    transaction_ids: Duration | None = None
    """How long a transaction id detects duplicates, in seconds or as a `timedelta`. None is indefinitely."""
    commit_log_bytes: int = 256 * 1024 * 1024
    """The size to which the change feed's log is trimmed, even if it then keeps fewer than `commits`."""

    def __post_init__(self) -> None:
        for name, limit in (("commits", self.commits), ("commit_log_bytes", self.commit_log_bytes)):
            if type(limit) is not int or limit < 1:
                raise InvalidRequestError(
                    f"Retention's {name} must be an integer of at least 1, not {truncate_repr(limit)}."
                )
        if self.transaction_ids is not None:
            to_duration_us(self.transaction_ids, "transaction_ids")


@dataclass(frozen=True)
class IndexDefinition:
    """Defines data derived from a collection: an index, unique keys, a change index, or a check of its records.

    Commits maintain it as soon as it is defined. It is `ready` once the build has processed the older records.
    """

    number: int
    kind: IndexKind
    collection: str
    declared_terms: tuple[SortTerm, ...]
    by_contract: bool
    ready: bool = False
    is_rebuilding: bool = False
    """The index was complete in format 2. It still exists for users, but serves no query until it is `ready`."""

    @cached_property
    def terms(self) -> tuple[SortTerm, ...]:
        return normalize_direction(self.declared_terms)

    @cached_property
    def nested_positions(self) -> tuple[int, ...]:
        """The positions of the fields that can reach several values."""
        return tuple(position for position, (path, _) in enumerate(self.declared_terms) if len(path) > 1)

    @cached_property
    def prefix(self) -> bytes:
        return keys.make_index_prefix(self.number)


@dataclass(slots=True)
class Constraints:
    """The constraints and indexes that a commit must maintain for one collection."""

    indexes: list[IndexDefinition] = field(default_factory=list)
    unique_indexes: list[IndexDefinition] = field(default_factory=list)
    contracts: list[tuple[int, CollectionContract]] = field(default_factory=list)
    history: bool = False
    change_index: IndexDefinition | None = None
    fields_read: set[str] = field(default_factory=set)
    """The top-level fields that the indexes and contracts read."""
    indexed_paths: dict[Path, Path] = field(default_factory=lambda: {ID_PATH: ID_PATH})
    index_matches: dict[object, Any] = field(default_factory=dict)
    """The planner's cache of index selections, by query shape."""
    is_exempt: bool = False
    """Whether stored records may violate the constraints on nested paths. See `core/maintenance/recheck.py`."""

    @property
    def nested_unique_indexes(self) -> list[IndexDefinition]:
        return [unique for unique in self.unique_indexes if unique.ready and unique.nested_positions]

    def allows_duplicates(self, unique: IndexDefinition) -> bool:
        return self.is_exempt and unique in self.nested_unique_indexes


@dataclass(frozen=True)
class Catalog:
    definitions: tuple[IndexDefinition, ...] = ()
    next_number: int = 1
    dropped: tuple[int, ...] = ()
    """The numbers of dropped definitions whose entries have not yet been erased."""
    contract: Contract | None = None
    proposed: Contract | None = None
    """A contract that is already enforced on writes, while the stored records are checked against it."""
    retained_commit_count: int = Retention().commits
    idempotency_retention_us: int | None = None
    commit_log_bytes: int = Retention().commit_log_bytes
    protected_collections: dict[str, str] = field(default_factory=dict)
    """The write-protected collections, which only a request with a procedure may write.

    Each maps to the name of the call to use instead, for the error message.
    """
    version_floor: int = 0
    """A version high-water mark for all collections. Salvage sets it, since lost commits may have written to any."""
    exempt_collections: tuple[str, ...] = ()
    """The collections in which a recheck has found a violation."""

    @cached_property
    def constraints(self) -> dict[str, Constraints]:
        constraints: defaultdict[str, Constraints] = defaultdict(Constraints)
        for definition in self.definitions:
            constraints[definition.collection].fields_read.update(path[0] for path, _ in definition.declared_terms)
            if definition.kind == "index":
                constraints[definition.collection].indexes.append(definition)
                constraints[definition.collection].indexed_paths.update(
                    (path, path) for path, _ in definition.declared_terms
                )
            elif definition.kind == "track":
                constraints[definition.collection].change_index = definition
            elif definition.kind == "unique":
                constraints[definition.collection].unique_indexes.append(definition)
        for contract in filter(None, (self.contract, self.proposed)):
            for name, collection_contract in contract.collections.items():
                constraints[name].contracts.append((contract.version, collection_contract))
                constraints[name].fields_read.update(path[0] for path in collection_contract.by_path)
                constraints[name].history |= collection_contract.history and contract is self.contract
        for name in (*self.exempt_collections, *self.rechecked_collections):
            constraints[name].is_exempt = True
        return dict(constraints)

    @property
    def rechecked_collections(self) -> list[str]:
        """The collections whose recheck has not finished."""
        return [definition.collection for definition in self.definitions if definition.kind == "recheck"]

    @property
    def is_building(self) -> bool:
        return self.proposed is not None or not all(definition.ready for definition in self.definitions)

    def check_stored_record(self, collection: str, value: Value, expires_us: int) -> str | None:
        """Describe how a stored record violates the contract, other than where its collection is exempt."""
        if self.contract is None or (collection_contract := self.contract.collections.get(collection)) is None:
            return None
        return find_violation(
            collection_contract,
            value,
            expires_us,
            list_nested_paths(collection_contract) if self.constraints[collection].is_exempt else (),
        )

    def keeps_history(self, collection: str) -> bool:
        return collection in self.constraints and self.constraints[collection].history

    def list_ready_indexes(self, collection: str) -> Sequence[IndexDefinition]:
        constraints = self.constraints.get(collection)
        return [index for index in constraints.indexes if index.ready] if constraints else ()

    def find_definition(
        self, kind: IndexKind, collection: str, declared_terms: tuple[SortTerm, ...], by_contract: bool = False
    ) -> IndexDefinition | None:
        requested = (kind, collection, declared_terms, by_contract)
        return next(
            (
                definition
                for definition in self.definitions
                if (definition.kind, definition.collection, definition.declared_terms, definition.by_contract)
                == requested
            ),
            None,
        )

    def list_indexes(self, collection: str) -> list[Index]:
        return [self.describe(index) for index in self.created_indexes if index.collection == collection]

    @property
    def created_indexes(self) -> list[IndexDefinition]:
        """The indexes whose creation has completed, including those that are being rebuilt."""
        return [
            definition
            for definition in self.definitions
            if definition.kind == "index" and (definition.ready or definition.is_rebuilding)
        ]

    def describe(self, index: IndexDefinition) -> Index:
        return self._descriptions[index.number]

    @cached_property
    def _descriptions(self) -> dict[int, Index]:
        unique = {
            (definition.collection, definition.declared_terms)
            for definition in self.definitions
            if definition.kind == "unique" and definition.ready and not definition.by_contract
        }
        return {
            definition.number: Index(
                tuple(map(serialize_term, definition.declared_terms)),
                (definition.collection, definition.declared_terms) in unique,
            )
            for definition in self.definitions
        }

    def with_retention(self, retention: Retention) -> Catalog:
        duration = retention.transaction_ids
        idempotency_retention_us = None if duration is None else to_duration_us(duration, "transaction_ids")
        return replace(
            self,
            retained_commit_count=retention.commits,
            idempotency_retention_us=idempotency_retention_us,
            commit_log_bytes=retention.commit_log_bytes,
        )

    def with_definition(
        self, kind: IndexKind, collection: str, declared_terms: tuple[SortTerm, ...], by_contract: bool = False
    ) -> Catalog:
        if self.find_definition(kind, collection, declared_terms, by_contract):
            return self
        definition = IndexDefinition(self.next_number, kind, collection, declared_terms, by_contract)
        return replace(self, definitions=(*self.definitions, definition), next_number=self.next_number + 1)

    def without_definitions(self, removed: Sequence[IndexDefinition]) -> Catalog:
        remaining = tuple(definition for definition in self.definitions if definition not in removed)
        return replace(
            self, definitions=remaining, dropped=(*self.dropped, *(definition.number for definition in removed))
        )

    def add_rechecks(self, collections: Iterable[str]) -> Catalog:
        """Return a catalog that rechecks those of `collections` that have a constraint on a nested path."""
        catalog = self
        for name in collections:
            constraints = self.constraints.get(name)
            if constraints and (
                constraints.nested_unique_indexes
                or any(list_nested_paths(contract) for _, contract in constraints.contracts)
            ):
                catalog = catalog.with_definition("recheck", name, ())
        return catalog

    def _upgrade_from_format_2(self) -> Catalog:
        """Return the equivalent of a catalog whose indexes were built with paths that did not enter lists.

        An index on a nested path starts again under a new number. A complete unique constraint keeps its keys, which
        are still valid, and the recheck adds the missing ones.
        """
        definitions, dropped, number = list(self.definitions), list(self.dropped), self.next_number
        for position, old in enumerate(self.definitions):
            if old.nested_positions and not (old.kind == "unique" and old.ready):
                definitions[position] = replace(old, number=number, ready=False, is_rebuilding=old.ready)
                dropped.append(old.number)
                number += 1
        catalog = replace(self, definitions=tuple(definitions), dropped=tuple(dropped), next_number=number)
        return catalog.add_rechecks(self.constraints)

    def pack(self) -> bytes:
        return pack(
            {
                # A format 2 build fails on this key, which stops its open handles from writing.
                "format": keys.FORMAT_VERSION,
                "structures": [_serialize_definition(definition) for definition in self.definitions],
                "next_number": self.next_number,
                "dropped": self.dropped,
                "contract": self.contract and self.contract.as_dict(),
                "proposed": self.proposed and self.proposed.as_dict(),
                "reserved": self.protected_collections,
                "exempt_collections": self.exempt_collections,
                "commits_kept": self.retained_commit_count,
                "receipts_kept_us": self.idempotency_retention_us,
                "commit_log_bytes": self.commit_log_bytes,
                **({"version_floor": self.version_floor} if self.version_floor else {}),
            }
        )

    @classmethod
    def unpack(cls, stored: bytes) -> Catalog:
        fields: dict[str, Any] = unpack(stored)
        check_format_version(format_version := fields.get("format", 2))
        default = cls()
        catalog = cls(
            definitions=tuple(_unpack_definition(*definition) for definition in fields["structures"]),
            next_number=fields["next_number"],
            dropped=tuple(fields["dropped"]),
            contract=fields["contract"] and Contract.from_dict(fields["contract"]),
            proposed=fields["proposed"] and Contract.from_dict(fields["proposed"]),
            protected_collections=fields.get("reserved", {}),
            exempt_collections=tuple(fields.get("exempt_collections", ())),
            retained_commit_count=fields["commits_kept"],
            idempotency_retention_us=fields["receipts_kept_us"],
            commit_log_bytes=fields.get("commit_log_bytes", default.commit_log_bytes),
            version_floor=fields.get("version_floor", 0),
        )
        return catalog._upgrade_from_format_2() if format_version == 2 else catalog


def _serialize_definition(definition: IndexDefinition) -> list[Any]:
    return [
        definition.number,
        definition.kind,
        definition.collection,
        definition.declared_terms,
        definition.by_contract,
        definition.ready,
        definition.is_rebuilding,
    ]


def _unpack_definition(
    number: int,
    kind: IndexKind,
    collection: str,
    terms: list[Any],
    by_contract: bool,
    ready: bool,
    is_rebuilding: bool = False,
) -> IndexDefinition:
    """The parameters are in their stored order. Format 2 lacks the last."""
    return IndexDefinition(
        number=number,
        kind=kind,
        collection=collection,
        declared_terms=tuple((tuple(path), is_descending) for path, is_descending in terms),
        by_contract=by_contract,
        ready=ready,
        is_rebuilding=is_rebuilding,
    )


class CatalogCache:
    """The newest catalog that was read from storage. Threads share it without a lock.

    A catalog version identifies a catalog only within one epoch of the backend, since a failover can undo commits.
    """

    def __init__(self, get_epoch: Callable[[], int]) -> None:
        self._get_epoch = get_epoch
        self._reset(0)

    def _reset(self, epoch: int) -> None:
        self.epoch = epoch
        self._newest = 0, Catalog()
        self.session_id = os.urandom(6).hex()
        """Identifies the period in which this handle has seen one unbroken history of the store."""

    def get_cached(self, metadata: StoreMetadata) -> Catalog | None:
        if (epoch := self._get_epoch()) != self.epoch:
            self._reset(epoch)
        version, catalog = self._newest
        return catalog if version == metadata.catalog_version else None

    def load(self, metadata: StoreMetadata) -> ReadPlan[Catalog]:
        epoch = self.epoch
        (stored,) = yield [keys.CATALOG]
        if stored is None and metadata.catalog_version:
            raise JournalCorruptionError("The store's catalog entry is missing. Restore it from a backup.")
        catalog = Catalog() if stored is None else Catalog.unpack(stored)
        if metadata.catalog_version > self._newest[0] and epoch == self.epoch:
            self._newest = metadata.catalog_version, catalog
        return catalog
