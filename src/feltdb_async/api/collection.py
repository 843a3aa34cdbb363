"""Collections: single-record writes, index management and live queries."""

from typing import Any

from feltdb_async.api.collection_codec import (
    OMITTED,
    CollectionCodec,
    Ttl,
    Version,
    bind_transaction_id,
    validate_transaction_id,
)
from feltdb_async.api.internal import get_collection_codec, get_store
from feltdb_async.api.live_query import LiveQuery
from feltdb_async.api.pagination import RowCursor, build_page_query
from feltdb_async.api.reader import CollectionReader, OrderBy
from feltdb_async.api.results import Record, WriteResult
from feltdb_async.core.encoding.field_paths import ID_PATH, SortField, SortTerm, parse_terms, serialize_term
from feltdb_async.core.encoding.identifiers import format_record_name, generate_id
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.predicates import Where
from feltdb_async.core.query.query import Index
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.merge import Changes
from feltdb_async.core.transaction.request import Operation, Outcome, Request
from feltdb_async.core.transaction.write_set import make_not_found_error
from feltdb_async.errors import (
    ConditionalConflictError,
    IdempotencyUnverifiableError,
    InvalidRequestError,
    get_conflicting_row,
)


class Collection[T](CollectionReader[T]):
    """Versioned records under text ids. Get one from `Database.collection`.

    A write returns once it is durable. A cancelled write is committed completely or not at all, before any later write
    returns. The write methods share these parameters:

    * `ttl`: The time until the record expires, in seconds or as a `timedelta`. None clears the expiry, and the default
      keeps it.
    * `expected_version`: Write only if the record has this version, or else raise `ConditionalConflictError`.
    * `transaction_id`: An idempotency key. A duplicate request applies nothing and returns the first result. A
      different request with the same id raises `IdempotencyConflictError`.

    Any write can raise `InvalidRequestError` for an invalid argument, `ContractViolationError`, or
    `UniqueViolationError`.
    """

    def __init__(self, store: Store, codec: CollectionCodec[T]) -> None:
        super().__init__(store, codec)
        self._store = store

    async def add(self, value: T, *, ttl: Ttl = OMITTED, transaction_id: str | None = None) -> Record[T]:
        """Create a record with `value` under a new id, and return it.

        The id is time-ordered, or derived from `transaction_id` if that is given.
        """
        id = generate_id(validate_transaction_id(transaction_id), 0, self._store.principal)
        return await self.insert(id, value, ttl=ttl, transaction_id=transaction_id)

    async def insert(self, id: str, value: T, *, ttl: Ttl = OMITTED, transaction_id: str | None = None) -> Record[T]:
        """Create the record `id` with `value`, and return it.

        Raises:
            ConditionalConflictError: The record already exists.
        """
        return await self._write(self._codec.build_operation("insert", id, value, OMITTED, ttl), transaction_id)

    async def put(
        self,
        id: str,
        value: T,
        *,
        expected_version: Version = OMITTED,
        ttl: Ttl = OMITTED,
        transaction_id: str | None = None,
    ) -> Record[T]:
        """Create the record `id` or replace its whole value, and return the new record.

        Raises:
            ConditionalConflictError: The record does not have `expected_version`.
        """
        return await self._write(self._codec.build_operation("put", id, value, expected_version, ttl), transaction_id)

    async def update(
        self,
        id: str,
        changes: Changes,
        *,
        expected_version: Version = OMITTED,
        ttl: Ttl = OMITTED,
        transaction_id: str | None = None,
    ) -> Record[T]:
        """Change some fields of an existing record, atomically inside the commit.

        Args:
            id: The record's id.
            changes: Maps each field path, as in `where`, to a new value or to a transform such as `Increment`.

        Returns:
            The record after the change.

        Raises:
            NotFoundError: The record does not exist.
            ConditionalConflictError: The record does not have `expected_version`.
        """
        op = self._codec.build_operation("update", id, changes, expected_version, ttl)
        try:
            return await self._write(op, transaction_id)
        except ConditionalConflictError as conflict:
            self._raise_if_missing(conflict)
            raise

    async def upsert(
        self, id: str, changes: Changes, *, ttl: Ttl = OMITTED, transaction_id: str | None = None
    ) -> Record[T]:
        """Apply `changes` as `update` does, to an empty value if the record does not exist. Return the new record."""
        return await self._write(self._codec.build_operation("upsert", id, changes, OMITTED, ttl), transaction_id)

    async def delete(
        self,
        id: str,
        missing_ok: bool = False,
        *,
        expected_version: Version = OMITTED,
        transaction_id: str | None = None,
    ) -> bool:
        """Delete the record `id`, and return whether it existed.

        Raises:
            NotFoundError: The record does not exist, and `missing_ok` is False.
            ConditionalConflictError: The record does not have `expected_version`.
        """
        op = self._codec.build_deletion(id, missing_ok, expected_version)
        try:
            outcome = await self._store.commit(build_single_request(op, transaction_id))
        except ConditionalConflictError as conflict:
            if not missing_ok:
                self._raise_if_missing(conflict)
            raise
        return bool(outcome.written)

    async def put_if_absent(
        self, id: str, value: T, *, ttl: Ttl = OMITTED, transaction_id: str | None = None
    ) -> WriteResult[T]:
        """Create the record as `insert` does, but report an existing record in the result instead of raising.

        Returns:
            A truthy result with the new record, or a falsy one with the existing record.
        """
        try:
            record = await self.insert(id, value, ttl=ttl, transaction_id=transaction_id)
        except ConditionalConflictError as conflict:
            return self._make_conflict_result(conflict)
        return WriteResult(True, record, record.version)

    async def update_if_version(
        self,
        id: str,
        version: int,
        changes: Changes,
        *,
        ttl: Ttl = OMITTED,
        transaction_id: str | None = None,
    ) -> WriteResult[T]:
        """Apply `changes` as `update` does if the record has `version`, and report a mismatch in the result.

        Returns:
            A truthy result with the new record, or a falsy one with the current record.

        Raises:
            NotFoundError: The record does not exist.
        """
        try:
            record = await self.update(id, changes, expected_version=version, ttl=ttl, transaction_id=transaction_id)
        except ConditionalConflictError as conflict:
            return self._make_conflict_result(conflict)
        return WriteResult(True, record, record.version)

    async def delete_where(self, where: Where) -> int:
        """Delete the records that match `where`, and return their number.

        The deletion commits in batches, so it is not atomic. `where` is evaluated again for each record inside its
        commit.

        Raises:
            InvalidRequestError: `where` has no condition.
        """
        query = self._codec.build_query(where)
        if not query.where:
            raise InvalidRequestError('delete_where needs a condition. To delete all, pass [("$id", ">=", "")].')
        rows, deleted_count = RowCursor(self._store, self._codec, query), 0
        while batch := await rows.read_next():
            prefix = self._codec.prefix
            ops = [
                Operation("delete_if_present", self.name, id.decode(), prefix + id, b"", where=query.where)
                for id, _ in batch
            ]
            deleted_count += len((await self._store.commit(Request(ops, sum(len(op.key) for op in ops)))).written)
        return deleted_count

    async def purge(self, id: str) -> None:
        """Delete the record `id`, if it exists, and erase its history. Repeat the call if it was interrupted."""
        await self._store.purge(self._codec.encode_key(id))

    async def create_index(self, *fields: SortField, unique: bool = False) -> Index:
        """Create an index unless it exists, and wait until it is complete and enforced.

        Other commits continue meanwhile. If the call is cancelled, the build finishes in the background.

        Args:
            *fields: The indexed fields, in sort order.
            unique: Reject two records with equal values in `fields`. A record in which one of them is missing or None
                is exempt.

        Returns:
            The index.
        """
        if type(unique) is not bool:
            raise InvalidRequestError(f"unique must be True or False, not {truncate_repr(unique)}.")
        terms = _parse_index_terms(fields)
        for path, _ in terms:
            self._codec.check_path(path)
        await self._store.create_index(self.name, terms, unique)
        requested = Index(tuple(map(serialize_term, terms)), unique)
        return next((index for index in await self.indexes() if index.fields == requested.fields), requested)

    async def drop_index(self, *fields: SortField) -> bool:
        """Drop the index on exactly `fields`, and return whether it existed."""
        # The paths are not validated against the model, which may no longer have these fields.
        return await self._store.drop_index(self.name, _parse_index_terms(fields))

    def live(
        self,
        where: Where | None = None,
        *,
        order_by: OrderBy | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> LiveQuery[T]:
        """Return a live query, which yields the current page and then each changed page.

        Use it in `async with`, and iterate over it. The parameters are those of `query`.
        """
        query = build_page_query(self._codec.build_query(where, order_by), limit, cursor)
        return LiveQuery(self._store, self._codec, query, limit)

    async def _write(self, op: Operation, transaction_id: str | None) -> Record[T]:
        outcome: Outcome = await self._store.commit(build_single_request(op, transaction_id))
        if outcome.binding == "legacy-unverified":
            return await self._get_unverified_record(op.id)
        _, _, _, version = outcome.written[-1]
        row = version, outcome.expires_us, outcome.merged or op.body
        return self._codec.decode_record(op.id, row)

    async def _get_unverified_record(self, id: str) -> Record[T]:
        """Return the current record, because an imported idempotency record does not contain the first result."""
        record = await self.get(id)
        if record is None:
            raise IdempotencyUnverifiableError(
                f"The transaction id was imported without its request, and there is no record "
                f"{format_record_name(self.name, id)}. Nothing was applied now."
            )
        return record

    def _make_conflict_result(self, conflict: ConditionalConflictError) -> WriteResult[T]:
        if (row := get_conflicting_row(conflict)) is None:  # A unique index rejected the write.
            raise conflict
        record = self._codec.decode_record(conflict.failure.id, row)
        return WriteResult(False, record, record.version)

    def _raise_if_missing(self, conflict: ConditionalConflictError) -> None:
        if conflict.failure.predicate == "missing":
            raise make_not_found_error(self.name, conflict.failure.id) from None


def create_collection_codec[T](name: str, model: type[T] | None) -> CollectionCodec[Any]:
    """Return the codec for the collection `name`, whose values are instances of `model` or else dicts."""
    if model is None:
        return CollectionCodec(name)
    from feltdb_async.api.typed import create_model_codec  # Imported lazily: pydantic is optional.

    return create_model_codec(name, model)


def resolve_collection_codec[T](store: Store, collection: Collection[T] | str) -> CollectionCodec[T]:
    """Return the codec of `collection`, which is a name or a `Collection` of `store`."""
    if not isinstance(collection, Collection):
        return CollectionCodec(collection)
    if get_store(collection) is not store:
        raise InvalidRequestError(f"{collection!r} belongs to another database handle.")
    return get_collection_codec(collection)


def _parse_index_terms(fields: tuple[SortField, ...]) -> tuple[SortTerm, ...]:
    if any(isinstance(field, list) for field in fields):
        raise InvalidRequestError(
            'Pass each index field as a separate argument, as in create_index("a", "b"), not as a list.'
        )
    terms = parse_terms(fields)
    if not terms or any(path == ID_PATH for path, _ in terms):
        raise InvalidRequestError(
            'fields must name at least one field and omit "$id", which every index ends with, not '
            f"{truncate_repr(fields)}."
        )
    return terms


def build_single_request(op: Operation, transaction_id: str | None) -> Request:
    request = Request((op,), len(op.key) + len(op.body))
    if transaction_id is not None:
        bind_transaction_id(request, transaction_id)
    return request
