"""The internal interface: access to the private state of the objects that applications hold.

Databases, collections, transactions and snapshots expose only their documented members. The rest of the package reaches
their other state through these functions, and this is the only module that may use another object's private names.
The parameters are typed by protocols, so that the modules which define those classes can import this one too.
"""

from typing import Any, NamedTuple, Protocol

from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.core.store import SnapshotReader, Store
from feltdb_async.core.transaction.merge import Changes
from feltdb_async.core.transaction.request import Fence, Request


class LeaseRecord(NamedTuple):
    """The record that stores a lease or a job's claim."""

    collection: Any
    """Its `Collection`."""
    id: str
    holder_fields: dict[str, Any]
    """The field values that distinguish this holder from any other."""
    expiry_field: str | None = None
    """The field that holds the lease's expiry time, or None if the record itself expires with the lease."""


class LeaseHolder(Protocol):
    """A `Lease` or a `Job`."""

    def _get_lease_record(self) -> LeaseRecord: ...


class _StoreOwner(Protocol):
    _store: Store


class _Collection[T](Protocol):
    _codec: CollectionCodec[T]


class _Snapshot(Protocol):
    _reader: SnapshotReader


class _ReadBasis(Protocol):
    @property
    def _fence(self) -> Fence: ...


class _Transaction(Protocol):
    _is_closed: bool

    def _ensure(self, collection: Any, id: str | None, changes: Changes) -> str: ...
    def _finish(self) -> Request: ...


def get_store(owner: _StoreOwner) -> Store:
    """Return the store behind a `Database` or a `Collection`."""
    return owner._store


def get_collection_codec[T](collection: _Collection[T]) -> CollectionCodec[T]:
    """Return the codec that builds the keys, queries and operations of a `Collection`."""
    return collection._codec


def get_snapshot_reader(snapshot: _Snapshot) -> SnapshotReader:
    """Return the reader behind a `Snapshot`, which reads raw rows and entries."""
    return snapshot._reader


def get_fence(basis: _ReadBasis) -> Fence:
    """Return the read set of a `ReadBasis`."""
    return basis._fence


def is_lease_holder(candidate: object) -> bool:
    """Return whether `candidate` is a `Lease` or a `Job`."""
    return hasattr(candidate, "_get_lease_record")


def get_lease_record(lease: LeaseHolder) -> LeaseRecord:
    """Return the record behind a `Lease` or a `Job`."""
    return lease._get_lease_record()


def stage_insert_if_absent(tx: _Transaction, collection: _Collection[Any], id: str | None, changes: Changes) -> str:
    """Stage the creation of a record from `changes`, and return its id, which is generated if `id` is None.

    An existing record is left unchanged if its `fingerprint` field is equal. Otherwise the commit is rejected.
    """
    return tx._ensure(collection, id, changes)


def finish_transaction(tx: _Transaction) -> Request:
    """Close `tx`, and return the commit request for what it has staged."""
    return tx._finish()


def close_transaction(tx: _Transaction) -> None:
    """Make every later call on `tx` raise. It may already be closed."""
    tx._is_closed = True
