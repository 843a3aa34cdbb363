"""The remote client's calls, which correspond to the methods of `Store`.

Arguments are untrusted, so `CALLS` parses each before `AuthorizedStore` receives it. Records are returned in their
stored encoding.
"""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Final, Literal

import anyio
from msgspec import Meta

from feltdb_async.core.encoding.field_paths import Descending, SortTerm, parse_terms
from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.values import encode_value, truncate_repr
from feltdb_async.core.query.feed import FeedChange
from feltdb_async.core.query.predicates import parse_where
from feltdb_async.core.query.query import Match, Query, QueryResult
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.keys import split_record_key
from feltdb_async.core.schema.rows import Row
from feltdb_async.errors import InvalidRequestError, JournalCorruptionError
from feltdb_async.http.protocol import results
from feltdb_async.http.protocol.bodies import Unsigned, parse_as
from feltdb_async.http.protocol.codec import SPLIT_PREFERENCE, expose_message, reject_malformed
from feltdb_async.http.protocol.transactions import get_collection_codec, parse_reservation_id
from feltdb_async.http.server import large_reads
from feltdb_async.http.server.authorization import AuthorizedReader, AuthorizedStore
from feltdb_async.http.server.inline_jobs import needs_inline_fields
from feltdb_async.http.server.keys import serialize_key
from feltdb_async.http.server.request_context import RequestContext, wrap_exception
from feltdb_async.http.server.responses import BUFFER_BYTES, DeferredParts, StreamedList
from feltdb_async.limits import MAX_BACKEND_KEY_BYTES, MAX_PAGE_RECORDS, TARGET_READ_BYTES

_MAX_WAIT_SECONDS: Final = 20.0
BATCH_SECONDS = 0.05
SLOW_CALL_SECONDS = 0.025
_CONTROL_BATCH_SECONDS: Final = 10.0
# A client that cancels each long poll must still learn how far its feed has advanced.
_MAX_UNREPORTED_COMMITS: Final = 256
_MAX_RESERVED_RECORDS: Final = 100
_CHANGE_OVERHEAD_BYTES: Final = 200
_MAX_KEYS: Final = 10 * MAX_PAGE_RECORDS
_MAX_COUNTED_IDS: Final = 200_000

# Sent instead of a call's result.
_SEND_AGAIN: Final = None
_SEND_ALONE: Final = False


type _CallKind = Literal["default", "slow_read", "control"]
"""A slow read can take long, and is safe to cancel. A control call has a small result, which a client may not await."""


class _SlowCallError(Exception):
    """The call's result has to be streamed, which would delay the other calls of its batch."""


class CallBatch:
    """Runs the calls of one request in order. Each is `[snapshot or null, name, arguments...]`.

    A call's result is `[value]`, or its error as a map. The batch has a budget of time and bytes. Once that is spent,
    the remaining calls get `_SEND_AGAIN`. If the client allows it, a slow read among other calls is cancelled and
    gets `_SEND_ALONE`, so that no call waits for another or fails with it.
    """

    def __init__(self, context: RequestContext, calls: Any) -> None:
        if type(calls) is not list or len(calls) > MAX_PAGE_RECORDS:
            raise InvalidRequestError(
                f"The body must be a list of at most {MAX_PAGE_RECORDS:,} calls, not {truncate_repr(calls)}."
            )
        self._context = context
        self._calls = calls
        self._may_split = len(calls) > 1 and SPLIT_PREFERENCE in context.request.headers.get("prefer", "")
        self.deferred = DeferredParts()
        self._executor = _CallExecutor(context, self.deferred, may_stream=not self._may_split)
        self.has_slow_reads = any(_get_kind(call) == "slow_read" for call in calls)

    async def run(self) -> list[Any]:
        call_results: list[Any] = []
        started_at = time.monotonic()
        for call in self._calls:
            kind, elapsed = _get_kind(call), time.monotonic() - started_at
            if kind == "control":
                is_over_budget = elapsed > _CONTROL_BATCH_SECONDS
            else:
                is_over_budget = elapsed > BATCH_SECONDS or self._executor.result_bytes > BUFFER_BYTES
            call_results.append(_SEND_AGAIN if call_results and is_over_budget else await self._run_call(kind, call))
        return call_results

    async def _run_call(self, kind: _CallKind, call: Any) -> Any:
        try:
            await self._context.confirm_key()
            if not (self._may_split and kind == "slow_read"):
                return [await self._executor.start(call)]
            with anyio.move_on_after(SLOW_CALL_SECONDS), suppress(_SlowCallError):
                return [await self._executor.start(call)]
            return _SEND_ALONE
        except Exception as error:
            # The client knows which of its calls are reads, and converts the error for those.
            return self._context.describe_error(wrap_exception(error, may_have_written=True))


def _get_name(call: object) -> str | None:
    return call[1] if type(call) is list and len(call) > 1 and type(call[1]) is str else None


def _get_kind(call: object) -> _CallKind:
    definition = CALLS.get(_get_name(call) or "")
    return definition.kind if definition else "default"


class _CallExecutor:
    """Executes the calls of one batch, one at a time. Its handlers receive the arguments that `CALLS` has parsed."""

    def __init__(self, context: RequestContext, deferred: DeferredParts, may_stream: bool) -> None:
        self.store = context.store
        self._service = context.service
        self._deferred = deferred
        self._may_stream = may_stream
        self._inline = needs_inline_fields(context)
        self._reader: AuthorizedReader = context.store
        self._snapshot_id: Any = None
        self.result_bytes = 0.0
        """The estimated size of the results so far."""

    def start(self, call: Any) -> Awaitable[Any]:
        if (name := _get_name(call)) is None:
            raise InvalidRequestError(f"A call must be [snapshot, name, arguments...], not {truncate_repr(call)}.")
        if (definition := CALLS.get(name)) is None:
            raise InvalidRequestError(f"Unknown call {truncate_repr(name)}. The client may be newer than the server.")
        snapshot_id, _, *arguments = call
        if snapshot_id is not None and type(snapshot_id) is not str:
            raise InvalidRequestError(f"snapshot must be a string or null, not {truncate_repr(snapshot_id)}.")
        self._snapshot_id = snapshot_id
        uses_snapshot = snapshot_id is not None and name != "release"
        self._reader = self._service.snapshots.get(self.store, self._snapshot_id) if uses_snapshot else self.store
        return definition.handler(self, *definition.parse_arguments(name, arguments))

    def _add_list[T](
        self,
        items: Sequence[T] | StreamedList[T],
        get_size: Callable[[T], int],
        serialize: Callable[[T], Any] | None = None,
    ) -> Any:
        """Count `items` against the batch's budget. Return them, or their placeholder if they are large."""
        if isinstance(items, StreamedList) and not self._may_stream:
            raise _SlowCallError
        size = math.inf if isinstance(items, StreamedList) else sum(map(get_size, items))
        self.result_bytes += size
        if isinstance(items, StreamedList) or size > TARGET_READ_BYTES:
            return self._deferred.add_list(items, serialize)
        return [*map(serialize, items)] if serialize else items

    async def describe_store(self) -> Any:
        db = self._service.db
        _, now_us = await self.store.get_position()
        return [db.deployment.as_dict() | {"location": ""}, db.capabilities().as_dict(), self.store.principal, now_us]

    async def get_row(self, key: bytes) -> Any:
        row = await large_reads.get_row(self._reader, key, self._inline)
        self.result_bytes += _get_row_size(row)
        return row

    async def get_rows(self, keys: list[bytes]) -> Any:
        return self._add_list(await large_reads.get_rows(self._reader, keys, self._inline), _get_row_size)

    async def find_matches(self, *arguments: Any) -> Any:
        query = _build_query(*arguments)
        if not query.limit or (query.limit > MAX_PAGE_RECORDS + 1 and not query.without_values):
            raise InvalidRequestError(f"The limit of find is {query.limit:,}; it must be 1 to {MAX_PAGE_RECORDS:,}.")
        result = await large_reads.find_matches(self._reader, query, self._inline)
        matches = self._add_list(result.matches, _get_match_size)
        if isinstance(result, QueryResult):
            return [matches, *[get_field(result) for get_field in results.QUERY_SUMMARY_GETTERS]]

        def defer_field(get_field: Callable[[QueryResult], Any]) -> str:
            return self._deferred.add_value(lambda: get_field(result.summary))

        return [matches, *map(defer_field, results.QUERY_SUMMARY_GETTERS)]

    async def count_matches(self, *arguments: Any) -> Any:
        if (query := _build_query(*arguments)).limit > _MAX_COUNTED_IDS:
            raise InvalidRequestError(f"The limit of count is {query.limit:,}; the maximum is {_MAX_COUNTED_IDS:,}.")
        result = await self._reader.count(query)
        return [result.count, self._add_list(result.ids, len), result.first_expiry]

    async def list_collections(self) -> Any:
        return await self._reader.list_collections()

    async def read_history(self, key: bytes) -> Any:
        versions = await large_reads.get_history(self._reader, key)
        return self._add_list(versions, lambda version: len(version.body or b""), results.serialize_version)

    async def list_indexes(self, collection: str) -> Any:
        return [*map(results.serialize_index, await self._reader.list_indexes(collection))]

    async def get_contract(self) -> Any:
        contract = await self._reader.get_contract()
        return contract and contract.as_dict()

    async def find_duplicate_outcome(self, transaction_id: str, digest: bytes) -> Any:
        outcome = await self._reader.find_duplicate_outcome(transaction_id, digest)
        self.result_bytes += len(outcome.result or outcome.merged or b"") if outcome else 0
        return outcome and results.serialize_outcome(outcome)

    async def read_entries(self, start: bytes, stop: bytes, reverse: bool, count: int, client_format: int = 2) -> Any:
        """The client parses the entries itself. `client_format` is the newest engine format that it reads."""
        snapshot = self._service.snapshots.get(self.store, self._snapshot_id)
        snapshot.scopes.require_flag()
        if client_format < (store_format := self._service.db.deployment.format_version):
            raise InvalidRequestError(
                f"The store has engine format {store_format}, and this client reads up to {client_format}. "
                "Upgrade feltdb-async on the client to back up, copy or dump the store, or do that on the server."
            )
        cursor = RangeCursor(start, stop, reverse)
        cursor.batch_size.count = min(max(1, count), MAX_PAGE_RECORDS)
        pairs = await snapshot.read_entries(cursor)
        return [self._add_list(pairs, lambda pair: len(pair[1])), cursor.start, cursor.stop, cursor.batch_size.count]

    async def open_snapshot(self, max_age_us: int, include_epoch: bool = False) -> Any:
        id, snapshot = await self._service.snapshots.open_snapshot(self.store, max_age_us)
        return [id, snapshot.revision, snapshot.now_us, *([snapshot.epoch] if include_epoch else [])]

    async def release_snapshot(self) -> None:
        self._service.snapshots.release(self.store, self._snapshot_id)

    async def read_changes(self, since: int, collections: set[str] | None, wait_seconds: float) -> Any:
        page = await self.store.read_changes(since, collections)
        if wait_seconds and not page.commits and page.revision - since < _MAX_UNREPORTED_COMMITS:
            timeout = min(_MAX_WAIT_SECONDS, wait_seconds)
            page = await self._service.wait_for_changes(self.store, page.revision, collections, timeout)
        self.result_bytes += sum([_get_change_size(change) for commit in page.commits for change in commit.changes])
        return results.serialize_feed_page(page)

    async def cancel_reservation(self, reservation_id: str) -> None:
        self.store.cancel_reservation(reservation_id)

    async def verify_store(self) -> Any:
        try:
            return results.serialize_verification(await self.store.verify())
        except JournalCorruptionError as error:
            raise expose_message(error) from None  # The message is the result that the admin key requested.

    async def compact_store(self) -> None:
        self.store.scopes.require_flag()
        await self._service.create_database(self.store).compact()

    async def create_key(self, principal: str, scopes: list[str]) -> Any:
        self.store.scopes.require_flag()
        return await self._service.keys.create(principal, scopes)

    async def list_keys(self) -> Any:
        self.store.scopes.require_flag()
        return [*map(serialize_key, await self._service.keys.list())]

    async def revoke_key(self, id: str) -> Any:
        self.store.scopes.require_flag()
        return await self._service.keys.revoke(id)


def _get_change_size(change: FeedChange) -> int:
    collection, id, _, _, before, after = change
    return _CHANGE_OVERHEAD_BYTES + len(collection) + len(id) + len(before or b"") + len(after or b"")


def _get_row_size(row: Row | None) -> int:
    return len(row[2]) if row else 0


def _get_match_size(match: Match) -> int:
    sort_key, id, row = match
    return len(sort_key) + len(id) + _get_row_size(row)


type _Parser = Callable[[Any], Any]
type _Handler = Callable[..., Awaitable[Any]]


def _make_parser(expected_type: Any) -> _Parser:
    return partial(parse_as, expected_type)


_parse_unsigned = _make_parser(Unsigned)
_parse_backend_key = _make_parser(Annotated[bytes, Meta(max_length=MAX_BACKEND_KEY_BYTES)])


def _parse_name(value: Any) -> str:
    return encode_name(value).decode()


def _parse_collection(value: Any) -> str:
    return get_collection_codec(value).name


def _parse_collections(value: Any) -> set[str] | None:
    return None if value is None else {*map(_parse_collection, parse_as(list, value))}


def _parse_record_key(value: Any) -> bytes:
    """Rebuild the key from its collection and id, so that it cannot address anything but a record."""
    collection, id = split_record_key(parse_as(bytes, value))
    return get_collection_codec(collection).encode_key(id)


def _parse_record_keys(value: Any) -> list[bytes]:
    if len(keys := parse_as(list, value)) > _MAX_KEYS:
        raise InvalidRequestError(f"get_many received {len(keys):,} keys; the maximum is {_MAX_KEYS:,}.")
    return [*map(_parse_record_key, keys)]


def _parse_sort_terms(value: Any) -> tuple[SortTerm, ...]:
    terms = parse_as(list[tuple[tuple[str, ...], bool]], value)
    return parse_terms([Descending(path) if is_descending else path for path, is_descending in terms])


def _parse_index_terms(value: Any) -> tuple[SortTerm, ...]:
    if not (terms := _parse_sort_terms(value)):
        raise InvalidRequestError("An index must have at least one field.")
    return terms


def _parse_scope(value: Any) -> list[tuple[str, str]]:
    return [(_parse_collection(name), _parse_name(id) if id else "") for name, id in value[:_MAX_RESERVED_RECORDS]]


def _parse_position(value: Any) -> tuple[bytes, bytes] | None:
    if value is None:
        return None
    sort_key, id = parse_as(tuple[bytes, bytes], value)
    return sort_key, encode_name(id.decode())


def _parse_staged_rows(value: Any) -> dict[bytes, Row | None]:
    return {encode_name(id.decode()): None if row is None else _parse_staged_row(*row) for id, row in value}


def _parse_staged_row(version: Any, expires_us: Any, value: Any) -> Row:
    return _parse_unsigned(version), _parse_unsigned(expires_us), encode_value(value, is_stored=True)


def _build_query(*arguments: Any) -> Query:
    collection, where, order, reverse, limit, after, without_values, staged = arguments
    query = Query(collection, where, order, reverse)
    query.limit, query.after, query.without_values, query.staged = limit, after, without_values, staged
    return query


class _Call:
    """The definition of a call. `parsers` are in wire order, and the last `optional_count` arguments may be omitted."""

    def __init__(
        self, handler: _Handler, kind: _CallKind = "default", /, optional_count: int = 0, **parsers: _Parser
    ) -> None:
        self.handler = handler
        self.kind = kind
        self._optional_count = optional_count
        self._parsers = parsers

    def parse_arguments(self, call_name: str, arguments: list[Any]) -> list[Any]:
        if not 0 <= len(self._parsers) - len(arguments) <= self._optional_count:
            raise InvalidRequestError(
                f"The call {call_name} received {len(arguments):,} arguments; it takes ({', '.join(self._parsers)})."
            )
        parsed = []
        for (name, parse), argument in zip(self._parsers.items(), arguments, strict=False):
            with reject_malformed(f"The argument {name} of {call_name}"):
                parsed.append(parse(argument))
        return parsed


def _forward_to(store_method: _Handler) -> _Handler:
    """Return a handler for a method of `AuthorizedStore` whose result is sent unchanged."""
    return lambda executor, *arguments: store_method(executor.store, *arguments)


_QUERY_PARSERS: Final[dict[str, Any]] = {
    "collection": _parse_collection,
    "where": parse_where,
    "order": _parse_sort_terms,
    "reverse": bool,
    "limit": _parse_unsigned,
    "after": _parse_position,
    "without_values": bool,
    "staged": _parse_staged_rows,
}

CALLS: Final = {
    "hello": _Call(_CallExecutor.describe_store),
    "position": _Call(_forward_to(AuthorizedStore.get_position), "control"),
    "get": _Call(_CallExecutor.get_row, key=_parse_record_key),
    "get_many": _Call(_CallExecutor.get_rows, "slow_read", keys=_parse_record_keys),
    "find": _Call(_CallExecutor.find_matches, "slow_read", **_QUERY_PARSERS),
    "count": _Call(_CallExecutor.count_matches, "slow_read", **_QUERY_PARSERS),
    "collections": _Call(_CallExecutor.list_collections),
    "history": _Call(_CallExecutor.read_history, "slow_read", key=_parse_record_key),
    "indexes": _Call(_CallExecutor.list_indexes, collection=_parse_collection),
    "contract": _Call(_CallExecutor.get_contract),
    "repeat": _Call(_CallExecutor.find_duplicate_outcome, transaction_id=_parse_name, digest=_make_parser(bytes)),
    "entries": _Call(
        _CallExecutor.read_entries,
        optional_count=1,
        start=_parse_backend_key,
        stop=_parse_backend_key,
        reverse=bool,
        count=_parse_unsigned,
        client_format=_parse_unsigned,
    ),
    "snapshot": _Call(
        _CallExecutor.open_snapshot, "control", optional_count=1, max_age_us=_parse_unsigned, include_epoch=bool
    ),
    "release": _Call(_CallExecutor.release_snapshot, "control"),
    "changes": _Call(
        _CallExecutor.read_changes,
        "slow_read",
        since=_parse_unsigned,
        collections=_parse_collections,
        wait_seconds=_make_parser(float | None),
    ),
    "claim": _Call(
        _forward_to(AuthorizedStore.add_reservation),
        "control",
        reservation_id=parse_reservation_id,
        scope=_parse_scope,
        lease_us=_parse_unsigned,
    ),
    "withdraw": _Call(_CallExecutor.cancel_reservation, "control", reservation_id=parse_reservation_id),
    "create_index": _Call(
        _forward_to(AuthorizedStore.create_index),
        collection=_parse_collection,
        terms=_parse_index_terms,
        unique=_make_parser(bool),
    ),
    "drop_index": _Call(_forward_to(AuthorizedStore.drop_index), collection=_parse_collection, terms=_parse_sort_terms),
    "apply_contract": _Call(_forward_to(AuthorizedStore.apply_contract), contract=Contract.from_dict),
    "purge": _Call(_forward_to(AuthorizedStore.purge), key=_parse_record_key),
    "verify": _Call(_CallExecutor.verify_store),
    "compact": _Call(_CallExecutor.compact_store),
    "reset_time": _Call(_forward_to(AuthorizedStore.reset_time)),
    "size": _Call(_forward_to(AuthorizedStore.get_size)),
    "create_key": _Call(_CallExecutor.create_key, principal=_make_parser(str), scopes=_make_parser(list)),
    "list_keys": _Call(_CallExecutor.list_keys),
    "revoke_key": _Call(_CallExecutor.revoke_key, id=_make_parser(str)),
}
"""The wire protocol: each call's name, handler and arguments. Released clients depend on the names and the order."""
