"""Transactions: writes and conditions that commit atomically."""

import warnings
from typing import TYPE_CHECKING, Any, Self

from feltdb_async.api.collection import Collection, resolve_collection_codec
from feltdb_async.api.collection_codec import (
    OMITTED,
    CollectionCodec,
    Ttl,
    Version,
    bind_transaction_id,
    validate_transaction_id,
)
from feltdb_async.api.internal import LeaseHolder, get_fence, get_lease_record, is_lease_holder
from feltdb_async.api.read_basis import ReadBasis
from feltdb_async.api.results import CommitResult, make_commit_result
from feltdb_async.core.encoding.identifiers import format_record_name, generate_id
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.merge import Changes
from feltdb_async.core.transaction.request import Condition, Fence, Operation, Request
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPERATIONS


class TransactionBuilder:
    """Stages the writes and conditions of a transaction.

    Each method takes a collection or its name, validates and copies its input immediately, and does no I/O. The
    parameters are those of the `Collection` method of the same name. An invalid argument, an exceeded transaction limit
    or a finished transaction raises `InvalidRequestError`. Conflicts are raised by the commit.
    """

    def __init__(self, store: Store, store_id: str, transaction_id: str | None) -> None:
        self._store_id = store_id
        self._store = store
        self.transaction_id = validate_transaction_id(transaction_id)
        self._operations: list[Operation] = []
        self._conditions: list[Condition] = []
        self._fences: list[Fence] = []
        self._written_keys: set[bytes] = set()
        self._codecs: dict[str, CollectionCodec[Any]] = {}
        self._entry_count = 0
        self._byte_count = 0
        self._generated_id_count = 0
        self._is_closed = False

    def add[T](self, collection: Collection[T] | str, value: T, *, ttl: Ttl = OMITTED) -> str:
        """Stage the creation of a record under a new id, and return the id."""
        id = self._generate_next_id()
        self.insert(collection, id, value, ttl=ttl)
        self._generated_id_count += 1
        return id

    def insert[T](self, collection: Collection[T] | str, id: str, value: T, *, ttl: Ttl = OMITTED) -> None:
        """Stage the creation of a record. The commit fails if the record exists."""
        op = self._resolve_codec(collection).build_operation("insert", id, value, OMITTED, ttl)
        if op.key in self._written_keys:
            raise InvalidRequestError(
                f"This transaction has already written {format_record_name(op.collection, id)}. Use put."
            )
        self._stage(op)

    def put[T](
        self,
        collection: Collection[T] | str,
        id: str,
        value: T,
        *,
        expected_version: Version = OMITTED,
        ttl: Ttl = OMITTED,
    ) -> None:
        """Stage the creation of a record, or the replacement of its whole value."""
        self._stage(self._resolve_codec(collection).build_operation("put", id, value, expected_version, ttl))

    def update(
        self,
        collection: Collection[Any] | str,
        id: str,
        changes: Changes,
        *,
        expected_version: Version = OMITTED,
        ttl: Ttl = OMITTED,
    ) -> None:
        """Stage changes to the fields of a record. The commit fails if the record does not exist."""
        self._stage(self._resolve_codec(collection).build_operation("update", id, changes, expected_version, ttl))

    def upsert(self, collection: Collection[Any] | str, id: str, changes: Changes, *, ttl: Ttl = OMITTED) -> None:
        """Stage changes to the fields of a record, or to an empty value if it does not exist."""
        self._stage(self._resolve_codec(collection).build_operation("upsert", id, changes, OMITTED, ttl))

    def delete(
        self,
        collection: Collection[Any] | str,
        id: str,
        missing_ok: bool = False,
        *,
        expected_version: Version = OMITTED,
    ) -> None:
        """Stage the deletion of a record. Without `missing_ok`, the commit fails if the record does not exist."""
        self._stage(self._resolve_codec(collection).build_deletion(id, missing_ok, expected_version))

    def require(
        self,
        collection: Collection[Any] | str,
        id: str,
        *,
        version: Version = OMITTED,
        absent: bool = False,
        fields: dict[Any, Any] | None = None,
    ) -> None:
        """Commit only if the record exists. Otherwise the commit raises `ConditionalConflictError`.

        Args:
            collection: The record's collection, or its name.
            id: The record's id.
            version: Also require this version.
            absent: Require instead that the record does not exist. It excludes `version` and `fields`.
            fields: Also require these field values, as a dict does in `where`.
        """
        condition = self._resolve_codec(collection).build_condition(id, version, absent, fields)
        self._account_for_entry(condition.size)
        self._conditions.append(condition)

    def require_lease(self, lease: LeaseHolder) -> None:
        """Commit only if `lease` is still held at the store time of the commit, which else raises `LeaseLostError`.

        Args:
            lease: A `Lease`, or a claimed `Job`.
        """
        if not is_lease_holder(lease):
            raise InvalidRequestError(f"lease must be a Lease or a Job, not {truncate_repr(lease)}.")
        record = get_lease_record(lease)
        self.require(record.collection, record.id, fields=record.holder_fields)
        self._conditions[-1].is_lease, self._conditions[-1].until = True, record.expiry_field

    def fence(self, basis: ReadBasis) -> None:
        """Commit only if no record or query result in `basis` has changed.

        Otherwise the commit raises `ConditionalConflictError`.

        Args:
            basis: The result of `Database.read_basis` on the same store.
        """
        self._check_open()
        if not isinstance(basis, ReadBasis) or basis.store_id != self._store_id:
            raise InvalidRequestError(
                f"basis must be the result of `await db.read_basis(...)` on the same store, not {truncate_repr(basis)}."
            )
        self._account_for_entry(sum(len(collection) + len(id) for collection, id in get_fence(basis).records))
        self._fences.append(get_fence(basis))

    def _ensure(self, collection: Collection[Any], id: str | None, changes: Changes) -> str:
        """See `internal.stage_insert_if_absent`."""
        op = self._resolve_codec(collection).build_operation("ensure", id or self._generate_next_id(), changes)
        self._stage(op)
        self._generated_id_count += id is None
        return op.id

    def _resolve_codec[T](self, collection: Collection[T] | str) -> CollectionCodec[T]:
        if self._is_closed:
            self._check_open()
        if type(collection) is not str:
            return resolve_collection_codec(self._store, collection)
        if collection not in self._codecs:
            self._codecs[collection] = CollectionCodec(collection)
        return self._codecs[collection]

    def _generate_next_id(self) -> str:
        return generate_id(self.transaction_id, self._generated_id_count, self._store.principal)

    def _check_open(self) -> None:
        if self._is_closed:
            raise InvalidRequestError(
                "This transaction is over: it was already committed or discarded. Start a new one."
            )

    def _stage(self, op: Operation) -> None:
        self._account_for_entry(len(op.key) + len(op.body))
        self._operations.append(op)
        self._written_keys.add(op.key)

    def _account_for_entry(self, size: int) -> None:
        if self._entry_count >= MAX_TRANSACTION_OPERATIONS or self._byte_count + size > MAX_TRANSACTION_BYTES:
            raise InvalidRequestError(
                f"The transaction would have {self._entry_count + 1:,} operations and {self._byte_count + size:,} "
                f"bytes; the maximum is {MAX_TRANSACTION_OPERATIONS:,} operations and {MAX_TRANSACTION_BYTES:,} "
                "bytes. Split it into several transactions."
            )
        self._entry_count += 1
        self._byte_count += size

    def _finish(self) -> Request:
        self._check_open()
        self._is_closed = True
        return Request(self._operations, self._byte_count, self._conditions, self._fences)


def validate_transaction(tx: TransactionBuilder) -> TransactionBuilder:
    if not isinstance(tx, TransactionBuilder):
        raise InvalidRequestError(
            "The first argument must be a transaction, as from `async with db.transaction() as tx`, not "
            f"{truncate_repr(tx)}."
        )
    return tx


def _make_unsupported_method(message: str) -> property:
    """Return a property that raises `AttributeError(message)`. A `__getattr__` would slow every attribute access."""

    def raise_error(self: object) -> None:
        raise AttributeError(message)

    return property(raise_error)


class Transaction(TransactionBuilder):
    """Writes that commit atomically. Get one from `Database.transaction`.

    An `async with` block commits on a normal exit, and discards the writes if it raises.
    """

    _result: CommitResult | None = None
    _in_block = False

    # Hidden from type checkers, so that they still report these attributes as missing.
    if not TYPE_CHECKING:
        get = get_many = query = count = iterate = _make_unsupported_method(
            "This transaction only stages writes. To read and write together, use `await db.transact(fn)`."
        )
        rollback = _make_unsupported_method(
            "There is no rollback. Raise out of the `async with` block, and nothing is written."
        )

    def __del__(self) -> None:
        # There are no operations if __init__ raised.
        if not self._in_block and getattr(self, "_operations", None) and not self._is_closed:
            warnings.warn(
                "A transaction was never committed, so nothing that it staged was written. "
                "Use `async with db.transaction() as tx:`, or `await tx.commit()`.",
                RuntimeWarning,
                stacklevel=2,
            )

    @property
    def result(self) -> CommitResult:
        """The result of the commit. Reading it before a successful commit raises `InvalidRequestError`."""
        if self._result is None:
            raise InvalidRequestError("This transaction has not committed. Read its result after the block.")
        return self._result

    async def commit(self) -> CommitResult:
        """Commit the staged writes, and return the result once they are durable.

        If the call is cancelled, commit the same writes under the same transaction id to learn the outcome.

        Raises:
            ConditionalConflictError: A condition, an expected version, a fence or a unique index failed.
            NotFoundError: A record to update or delete does not exist.
            ContractViolationError: A write violates the contract.
            IdempotencyConflictError: The transaction id was already used for a different request.
        """
        request = self._finish()
        if self.transaction_id is not None:
            bind_transaction_id(request, self.transaction_id)
        self._result = make_commit_result(self.transaction_id, await self._store.commit(request))
        return self._result

    async def __aenter__(self) -> Self:
        self._check_open()
        self._in_block = True
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None and not self._is_closed:
            await self.commit()
        self._is_closed = True
