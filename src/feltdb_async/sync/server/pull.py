"""Builds the reply to a pull from one snapshot, by merging the change streams of its buckets in sequence order.

Invariants:

- A page contains only rows and columns that the policy allows the user to read.
- A tombstone is sent only to a user who has received or written its row. The grants for a page are therefore committed
  before the page is sent.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Final

from feltdb_async.api.internal import get_snapshot_reader
from feltdb_async.api.results import Record
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.sort_keys import MICROSECOND, encode_sort_key
from feltdb_async.core.encoding.times import format_timestamp
from feltdb_async.core.encoding.values import Value, decode, encode_value, truncate_repr
from feltdb_async.core.read_plan import AdaptiveBatchSize, ReadPlan
from feltdb_async.core.schema.keys import make_records_prefix
from feltdb_async.core.transaction.change_index import (
    BEFORE_ANY_CHANGE,
    COUNTER,
    ENTRIES,
    EPOCHS,
    OVERWRITES,
    get_entry_number,
    make_entry_id,
)
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.errors import InvalidRequestError
from feltdb_async.sync.errors import BucketRequiredError, HiddenKeyError
from feltdb_async.sync.protocol import (
    DEFAULT_VERDICT_TTL,
    HISTORY_EXPIRED,
    MAX_BUCKETS,
    SERVER_RESTORED,
    Message,
    format_hybrid_timestamp,
)
from feltdb_async.sync.server.cursors import Cursor, format_epoch, is_from_other_store, parse_cursor
from feltdb_async.sync.server.expiry import get_generation
from feltdb_async.sync.server.mutation_log import is_recorded
from feltdb_async.sync.server.policy import filter_visible_columns, list_columns
from feltdb_async.sync.server.state import (
    COLUMN_TIMESTAMPS,
    LOW_WATER_MARK,
    USERS,
    Settings,
    get_row_stream,
    locate_pulled_bit,
    make_grant_name,
    make_pushed_name,
    make_row_metadata_name,
)
from feltdb_async.sync.server.validation import check_last_mutation_id, get_served_table, require_fields
from feltdb_async.sync.tables import Table

_DEFAULT_LIMIT: Final = 500
_PAGE_BYTES: Final = 1024 * 1024


@dataclass(slots=True)
class _Stream:
    table: Table
    filters: list[Value] = field(default_factory=list)
    buffered: deque[Record[Value]] = field(default_factory=deque)
    read_up_to: int | None = 0
    """The number of the last entry read, or None at the end of the stream."""


@dataclass(slots=True)
class _Candidate:
    stream: str
    entry: Record[Value]
    version: int = 0
    size: int = 0
    item: Message | None = None
    """The row or the tombstone to deliver, if any."""


def _get_bits(record: Value | None) -> int:
    return 0 if record is None else int(record.get("bits", 1))


def make_signal_response(request: Message, kind: str, **details: object) -> Message:
    content = {"type": kind} | {field: value for field, value in details.items() if value}
    return {"cursor": request["cursor"], "has_more": False, "signal": content, "rows": [], "tombstones": []}


class PullHandler:
    """Serves one pull request of one user."""

    def __init__(self, settings: Settings, user: str, request: Message) -> None:
        """Raise `InvalidRequestError` if `request` is malformed."""
        self._settings = settings
        self._user = user
        self._request = request
        self._limit = request.get("limit", _DEFAULT_LIMIT)
        if type(self._limit) is not int or self._limit < 1:
            raise InvalidRequestError(f"limit must be a positive integer, not {truncate_repr(self._limit)}.")
        if (bucket_count := len(request["buckets"])) > MAX_BUCKETS:
            raise InvalidRequestError(f"The pull has {bucket_count:,} buckets; the maximum is {MAX_BUCKETS}.")
        check_last_mutation_id(request)
        self._cursor = parse_cursor(request["cursor"], "cursor")
        self._previous_cursor = parse_cursor(request.get("previous_cursor", "0"), "previous_cursor")
        self._high = self._cursor.high
        self._streams: dict[str, _Stream] = {}
        for bucket in request["buckets"]:
            require_fields(bucket, "bucket", params=dict)
            table, params = (
                get_served_table(settings, bucket["table"]),
                decode(encode_value(bucket["params"], "params")),
            )
            if table.bucket is not None and table.bucket not in params:
                raise BucketRequiredError(
                    f"A pull of {truncate_repr(table.name)} needs a value for {truncate_repr(table.bucket)}."
                )
            if not {table.bucket, *table.key}.isdisjoint(
                list_columns(settings.policy.hidden_columns, user, table.name)
            ):
                raise HiddenKeyError(
                    f"The policy hides a key or bucket column of {truncate_repr(table.name)} from this user."
                )
            stream = self._streams.setdefault(get_row_stream(table, params), _Stream(table, read_up_to=self._high))
            stream.filters.append(
                {column: encode_sort_key(value) for column, value in params.items() if column != table.bucket}
            )
        self.new_grants: dict[RecordName, int] = {}
        """The bits to set, with `record_grants`, before the page is sent."""
        self._rows: list[Message] = []
        self._tombstones: list[Message] = []
        self._versions: list[int] = []

    async def build_response(self, snapshot: Snapshot, store_id: str) -> Message:
        if signal_response := await self._check_cursor(snapshot, store_id):
            return signal_response
        last = self._counter["number"]
        stopped_at = await self._fill_page()
        recreated_rows = {(item["table"], item["pk"]) for item in self._rows}
        self._tombstones = [item for item in self._tombstones if (item["table"], item["pk"]) not in recreated_rows]
        records = await self._read_values(list(self.new_grants))
        self.new_grants = {name: bits for name, bits in self.new_grants.items() if bits & ~_get_bits(records[name])}
        # An initial pull needs only the tombstones written after its first page.
        position = last if stopped_at is None else f"{self._cursor.start or last}:{stopped_at}"
        cursor = f"{position}@{self._epoch}-{self._counter['era']}"
        page: Message = {"cursor": cursor, "has_more": stopped_at is not None, "signal": None}
        if self._settings.mutation_log_ttl_us != DEFAULT_VERDICT_TTL // MICROSECOND:
            page["verdict_ttl_us"] = self._settings.mutation_log_ttl_us
        return {**page, "rows": self._rows, "tombstones": self._tombstones, **await self._build_metadata()}

    async def _check_cursor(self, snapshot: Snapshot, store_id: str) -> Message | None:
        """Start reading from `snapshot`. Return the CHECKPOINT_EXPIRED reply if the client must reload."""
        self._snapshot, self._reader, user = snapshot, get_snapshot_reader(snapshot), (USERS, self._user)
        records = await self._read_values([LOW_WATER_MARK, COUNTER, user])
        self._low_water_mark = low_water_mark = records[LOW_WATER_MARK] or {}
        self._counter = records[COUNTER] or BEFORE_ANY_CHANGE
        self._epoch = format_epoch(
            store_id, low_water_mark.get("epoch", 0), get_generation(records[user], low_water_mark)
        )
        reason = (
            await self._detect_lost_changes(self._cursor)
            or await self._detect_lost_changes(self._previous_cursor)
            or await self._detect_lost_mutation()
        )
        if (
            reason
            or 0 < self._cursor.start < low_water_mark.get("reaped", 0)
            or self._cursor.epoch not in (None, self._epoch)
        ):
            is_new_store = is_from_other_store(self._cursor, store_id)
            return make_signal_response(self._request, "CHECKPOINT_EXPIRED", reason=reason, store_changed=is_new_store)
        return None

    async def _detect_lost_changes(self, cursor: Cursor) -> str | None:
        """Return a reason if a client at `cursor` may have pulled changes that are not in this store's history."""
        if cursor.high == 0:
            return None
        end = self._counter["number"]
        if cursor.era is not None and cursor.era != self._counter["era"]:
            if (era := await self._read_value((EPOCHS, cursor.era))) is None:
                return (
                    HISTORY_EXPIRED if cursor.high <= self._low_water_mark.get("expired_eras", 0) else SERVER_RESTORED
                )
            end = era["last"]
        return SERVER_RESTORED if cursor.high > end else None

    async def _detect_lost_mutation(self) -> str | None:
        """Return a reason if the mutation log lacks the last mutation that the client saw applied."""
        mutation_id = self._request.get("last_mutation_id")
        return None if mutation_id is None or await is_recorded(self._snapshot, mutation_id) else SERVER_RESTORED

    def record_grants(self, context: ProcedureContext) -> ReadPlan[None]:
        yield from context.load(self.new_grants)
        for name, bits in self.new_grants.items():
            context.put(name, {"bits": bits | _get_bits(context.get(name))})

    async def has_changes(self, snapshot: Snapshot, store_id: str) -> bool:
        """Return whether a pull would deliver a change or a signal. Undeliverable changes are not examined again."""
        if await self._check_cursor(snapshot, store_id):
            return True
        for stream in self._streams.values():
            stream.read_up_to = self._high
        while candidates := await self._evaluate_next(16):
            if any(candidate.item for candidate in candidates):
                return True
            self._high = get_entry_number(candidates[-1].entry.id)
        return False

    async def _read_value(self, name: RecordName) -> Value | None:
        return (await self._read_values([name]))[name]

    async def _read_values(self, names: Sequence[RecordName]) -> dict[RecordName, Value | None]:
        keys = [make_records_prefix(collection) + id.encode() for collection, id in names]
        stored = await self._reader.get_many(keys) if keys else []
        return {name: row and decode(row[2]) for name, row in zip(names, stored, strict=True)}

    async def _fill_page(self) -> int | None:
        """Collect one page. Return the number after which the next page starts, or None if this is the last."""
        examined = size = 0
        last_examined = last_delivered = self._high
        batch_size = AdaptiveBatchSize()  # Rows may be large, and those beyond the page are read in vain.
        while candidates := await self._evaluate_next(batch_size.count):
            for candidate in candidates:
                if examined >= self._settings.max_pull_scan or size > _PAGE_BYTES:
                    return last_examined
                item = candidate.item
                if item is not None and len(self._rows) + len(self._tombstones) >= self._limit:
                    return last_delivered
                examined, last_examined = examined + 1, get_entry_number(candidate.entry.id)
                if item is None:
                    continue
                last_delivered = last_examined
                if "row" not in item:
                    self._tombstones.append(item)
                    continue
                self._rows.append(item)
                self._versions.append(candidate.version)
                size += candidate.size
                name, bit = locate_pulled_bit(self._user, candidate.entry.value["since"])
                self.new_grants[name] = self.new_grants.get(name, 0) | bit
                self.new_grants[make_grant_name(self._user, candidate.stream)] = 1
            batch_size.adapt(examined, size)
        return None

    async def _evaluate_next(self, max_count: int) -> list[_Candidate]:
        """Read up to `max_count` further changes, and determine what to deliver for each."""
        candidates = [_Candidate(id, entry) for id, entry in await self._read_next_entries(max_count)]
        prefixes = {id: make_records_prefix(stream.table.name) for id, stream in self._streams.items()}
        keys = [prefixes[candidate.stream] + candidate.entry.value["id"].encode() for candidate in candidates]
        rows = await self._reader.get_many(keys) if keys else []
        for candidate, row in zip(candidates, rows, strict=True):
            value = None
            if row is not None:
                candidate.version, _, body = row
                candidate.size, value = len(body), decode(body)
            candidate.item = self._build_item(candidate.stream, candidate.entry, value)
        await self._withhold_tombstones(
            [candidate for candidate in candidates if candidate.item and "row" not in candidate.item]
        )
        return candidates

    async def _withhold_tombstones(self, tombstones: list[_Candidate]) -> None:
        """Drop the tombstones of rows that the user never had, since a tombstone reveals its row's id."""
        tombstones = [candidate for candidate in tombstones if candidate.entry.value["by"] != self._user]
        bits = [locate_pulled_bit(self._user, candidate.entry.value["since"]) for candidate in tombstones]
        pushed_names = [
            make_pushed_name(self._user, candidate.stream, candidate.entry.value["id"]) for candidate in tombstones
        ]
        records = await self._read_values([*{name for name, _ in bits}, *pushed_names])
        for tombstone, (name, bit), pushed_name in zip(tombstones, bits, pushed_names, strict=True):
            if not _get_bits(records[name]) & bit and records[pushed_name] is None:
                tombstone.item = None

    async def _read_next_entries(self, max_count: int) -> list[tuple[str, Record[Value]]]:
        for id, stream in self._streams.items():
            if len(stream.buffered) < max_count and stream.read_up_to is not None:
                where = [("$id", ">", make_entry_id(id, stream.read_up_to)), ("$id", "starts_with", id)]
                page = await self._snapshot.collection(ENTRIES).query(where, limit=max_count)
                stream.buffered += page.records
                stream.read_up_to = None if page.next_cursor is None else get_entry_number(page.records[-1].id)
        buffered = [(id, entry) for id, stream in self._streams.items() for entry in stream.buffered]
        candidates = sorted(buffered, key=lambda candidate: candidate[1].id[len(candidate[0]) :])[:max_count]
        for id, _ in candidates:
            self._streams[id].buffered.popleft()
        return candidates

    def _build_item(self, stream_id: str, entry: Record[Value], row: Value | None) -> Message | None:
        stream, change = self._streams[stream_id], entry.value
        item = {"table": stream.table.name, "pk": change["id"], "seq": str(get_entry_number(entry.id))}
        if "gone_at" in change:
            # Sent even if the row was recreated: it may be deleted again before the page that would contain it.
            return {**item, "deleted_at": format_timestamp(change["gone_at"])}
        if (visible_row := self._select_row(stream, row)) is not None:
            return {**item, "row": visible_row}
        # The client may have an earlier version of a row that it can no longer read.
        if row is not None:
            return {**item, "deleted_at": format_timestamp(self._reader.now_us)}
        return None

    def _select_row(self, stream: _Stream, row: Value | None) -> Value | None:
        """Return the visible columns of `row`, or None if it is hidden or matches no filter of `stream`."""
        visible_row = filter_visible_columns(self._settings.policy, self._user, stream.table.name, row)
        if visible_row is None or not all(stream.filters):
            return visible_row
        is_match = any(
            all(encode_sort_key(visible_row.get(column)) == key for column, key in keys.items())
            for keys in stream.filters
        )
        return visible_row if is_match else None

    async def _build_metadata(self) -> Message:
        """Return the reply's `conflicts` and `hlc` fields for the delivered rows."""
        metadata: Message = {}
        conflicts = []
        policy, user = self._settings.policy, self._user
        for item, version, overwrites in await self._read_row_metadata(OVERWRITES, lambda table: table.journal):
            table = self._settings.tables[item["table"]]
            common_fields = {
                "table": table.name,
                "pk": item["pk"],
                "winner_seq": item["seq"],
                "conflict_mode": table.conflict,
            }
            for winner, columns, before in map(decode, overwrites["lost"] if overwrites["version"] == version else ()):
                visible_row = filter_visible_columns(policy, user, table.name, before) or {}
                conflicts += [
                    {
                        **common_fields,
                        "column_name": column,
                        "loser_value": visible_row[column],
                        "winner_mutation_id": winner,
                    }
                    for column in columns
                    if column in visible_row
                ]
        if conflicts:
            metadata["conflicts"] = sorted(conflicts, key=itemgetter("table", "pk", "column_name"))
        timestamp_records = await self._read_row_metadata(COLUMN_TIMESTAMPS, lambda table: table.conflict == "hlc")
        if timestamps := [
            timestamp
            for item, _, by_column in timestamp_records
            for column, timestamp in by_column.items()
            if column in item["row"]
        ]:
            metadata["hlc"] = format_hybrid_timestamp(max(timestamps))
        return metadata

    async def _read_row_metadata(
        self, collection: SystemName, applies: Callable[[Table], bool]
    ) -> list[tuple[Message, int, Value]]:
        """Return the item, version and `collection` record of each delivered row whose table satisfies `applies`."""
        tables = {name for name, table in self._settings.tables.items() if applies(table)}
        rows = [pair for pair in zip(self._rows, self._versions, strict=True) if pair[0]["table"] in tables]
        ids = [make_row_metadata_name(collection, item["table"], item["pk"])[1] for item, _ in rows]
        records = await self._snapshot.collection(collection).get_many(ids) if ids else []
        return [(item, version, record.value) for (item, version), record in zip(rows, records, strict=True) if record]
