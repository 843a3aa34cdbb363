"""Evaluates the mutations of a push.

Invariants:

- One commit writes both the rows and the mutation log, so each mutation is applied at most once.
- A rejected mutation writes no row, and a rejection in an atomic batch discards all of the batch's writes.
- The order of the checks in `_apply` is part of the protocol. See docs/formats/sync.md.
"""

from collections.abc import Sequence
from typing import Final

from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.times import format_timestamp
from feltdb_async.core.encoding.values import Value, has_too_many_digits
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.change_index import LATEST, OVERWRITES, STREAM_CHARACTERS, make_tracked_id
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_VALUE_BYTES
from feltdb_async.sync.protocol import (
    Message,
    Mutation,
    Reason,
    apply_mutation,
    compute_row_digest,
    get_condition_row,
    read_hybrid_timestamp,
)
from feltdb_async.sync.server.failure_attribution import Change, find_failing_mutation
from feltdb_async.sync.server.mutation_log import MutationLog, MutationResult
from feltdb_async.sync.server.policy import filter_visible_columns, is_allowed, list_columns
from feltdb_async.sync.server.state import (
    COLUMN_TIMESTAMPS,
    Settings,
    get_row_stream,
    make_grant_name,
    make_pushed_name,
    make_row_metadata_name,
)
from feltdb_async.sync.tables import Table, contradicts_key

_MAX_CLOCK_SKEW_US: Final = 5_000_000
# Below the protocol's maximum, since clients increment the counters that they pull.
_MAX_COUNTER: Final = 10**12
_MAX_OVERWRITE_BYTES: Final = MAX_VALUE_BYTES // 2


class _RejectedError(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


def _is_too_large(value: Value | None) -> bool:
    return value is not None and len(pack(value)) > MAX_VALUE_BYTES


def _has_new_long_integer(mutation: Mutation, before: Value | None) -> bool:
    """Return whether `mutation` holds an integer over the digit limit that the stored row does not already have."""
    for columns in (mutation["columns"], mutation.get("precondition") or {}, mutation.get("defaults") or {}):
        for column, cell in columns.items():
            if type(cell) is not str and has_too_many_digits(cell) and cell != (before or {}).get(column):
                return True
    return has_too_many_digits(mutation.get("transforms"))


def _contradicts_key(table: Table, mutation: Mutation) -> bool:
    try:
        return contradicts_key(table, mutation["pk"], mutation["columns"])
    except ValueError:  # `str` rejects a very long integer, which cannot match any id.
        return True


class PushProcedure:
    """A commit procedure that applies one user's mutations, and leaves the verdicts in `reply`.

    `violating_id` is a mutation to reject, because it violated a constraint in an earlier attempt.
    """

    def __init__(
        self,
        settings: Settings,
        user: str,
        mutations: Sequence[Mutation],
        atomic: bool,
        violating_id: str | None = None,
    ) -> None:
        self._settings = settings
        self._user = user
        self._mutations = mutations
        self._atomic = atomic
        self._violating_id = violating_id
        self._applied = MutationResult(user)
        self.reply: Message = {}

    def __call__(self, context: ProcedureContext) -> ReadPlan[None]:
        self._context = context
        self._mutation_log = mutation_log = MutationLog(context, self._settings.mutation_log_ttl_us)
        self._writes: dict[RecordName, Value | None] = {}
        self._granted_streams: set[str] = set()
        self._unwritable_columns: dict[str, set[str]] = {}
        self._changes: list[tuple[str, RecordName, Value | None, Value | None]] = []
        yield from self._load()
        verdicts = []
        for mutation, row in zip(self._mutations, self._rows, strict=True):
            recorded = mutation_log.get(mutation["mutation_id"])
            verdict = self._build_verdict(mutation, row, recorded or self._evaluate(mutation, row))
            if self._atomic and verdict["verdict"] == "rejected":
                self._abort(mutation, verdict["reason"], recorded)
                break
            verdicts.append(verdict)
        else:
            self.reply = {"verdicts": verdicts}
        mutation_log.store()
        for stream in self._granted_streams:
            context.put(make_grant_name(self._user, stream), {})
        for name, value in self._writes.items():
            context.put(name, value, self._settings.mutation_log_ttl_us if name[0] is OVERWRITES else None)

    def find_failing_mutation(self, record: RecordName | None) -> str:
        """Return the id of the mutation that caused the constraint violation on `record`."""
        return find_failing_mutation(self._context.catalog, [Change(*change) for change in self._changes], record)

    def _load(self) -> ReadPlan[None]:
        context, tables = self._context, self._settings.tables
        self._rows = rows = [(mutation["table"], mutation["pk"]) for mutation in self._mutations]
        latest_names = {row: (LATEST, make_tracked_id(*row)) for row in rows}
        timestamps = [
            (COLUMN_TIMESTAMPS, name[1]) for row, name in latest_names.items() if tables[row[0]].conflict == "hlc"
        ]
        condition_rows = [
            get_condition_row(item, condition) for item in self._mutations for condition in item.get("conditions", ())
        ]
        yield from context.load([*rows, *latest_names.values(), *timestamps, *condition_rows])
        yield from self._mutation_log.load([mutation["mutation_id"] for mutation in self._mutations])
        self._latest = {row: latest for row, name in latest_names.items() if (latest := context.get(name))}
        """The change index's record of each row that exists or has a tombstone."""
        yield from context.load(
            [make_grant_name(self._user, item["entry"][:STREAM_CHARACTERS]) for item in self._latest.values()]
        )

    def _get(self, name: RecordName) -> Value | None:
        return self._writes[name] if name in self._writes else self._context.get(name)

    def _get_visible_row(self, name: RecordName) -> Value | None:
        return filter_visible_columns(self._settings.policy, self._user, name[0], self._get(name))

    def _disclose_row(self, name: RecordName) -> Value | None:
        """Return the `server_row` of a verdict. The client stores it, so grant the user its tombstone."""
        visible_row, row = self._get_visible_row(name), self._get(name)
        if visible_row is not None and row is not None:
            self._grant_row(name, row)
        return visible_row

    def _grant_row(self, name: RecordName, row: Value) -> None:
        stream = get_row_stream(self._settings.tables[name[0]], row)
        self._granted_streams.add(stream)
        # The change index already records the user who added a row to its stream.
        if name in self._latest and self._latest[name].get("by") != self._user:
            self._writes[make_pushed_name(self._user, stream, name[1])] = {"user": self._user}

    def _build_verdict(self, mutation: Mutation, name: RecordName, recorded: MutationResult) -> Message:
        user, reason = recorded.user, recorded.reason
        row = None
        if user != self._user:
            reason = "RLS_DENIED"
        elif reason or mutation.get("transforms"):
            row = self._disclose_row(name)
        if reason is not None:
            return {"mutation_id": mutation["mutation_id"], "verdict": "rejected", "reason": reason, "server_row": row}
        verdict = {"mutation_id": mutation["mutation_id"], "verdict": "applied"}
        return verdict if row is None else {**verdict, "server_row": row}

    def _evaluate(self, mutation: Mutation, name: RecordName) -> MutationResult:
        recorded = self._applied
        try:
            self._apply(mutation, name, self._settings.tables[name[0]])
        except _RejectedError as rejection:
            recorded = MutationResult(self._user, rejection.reason)
        self._mutation_log.record(mutation["mutation_id"], recorded)
        return recorded

    def _abort(self, offender: Mutation, reason: str, recorded: MutationResult | None) -> None:
        """Record every mutation as rejected, so that a delayed duplicate of the batch cannot be applied."""
        self._writes.clear()
        self._granted_streams.clear()
        self._mutation_log.discard_new()
        if recorded is not None and recorded.user == self._user:
            offender = next(
                (item for item in self._mutations if item["mutation_id"] == recorded.failing_mutation), offender
            )
        for mutation in self._mutations:
            if self._mutation_log.get(mutation["mutation_id"]) is None:
                self._mutation_log.record(
                    mutation["mutation_id"], MutationResult(self._user, reason, offender["mutation_id"])
                )
        abort = {"outcome": "aborted", "offender_mutation_id": offender["mutation_id"], "reason": reason}
        self.reply = {"batch": {**abort, "server_row": self._disclose_row((offender["table"], offender["pk"]))}}

    def _apply(self, mutation: Mutation, name: RecordName, table: Table) -> None:
        """Stage the writes of `mutation`, or raise `_RejectedError` without staging any."""
        op, before = mutation["op"], self._get(name)
        if before is None:
            self._reject_if_deleted(name)
        self._check_columns(mutation, table)
        if "defaults" in mutation:
            mutation = {**mutation, "defaults": self._filter_defaults(mutation["defaults"], table)}
        if before is not None or op != "insert":
            self._authorize_stored(table, before)
        if _has_new_long_integer(mutation, before):
            raise _RejectedError("CONSTRAINT")
        after = None
        if op == "insert":
            self._authorize_result(table, after := apply_mutation(before, mutation))
        if op == "delete" and table.soft_delete is not None:
            raise _RejectedError("CONSTRAINT")
        if mutation.get("precondition"):
            self._check_precondition(mutation["precondition"], name, mutation.get("defaults", {}))
        for condition in mutation.get("conditions", ()):
            self._check_condition(condition, get_condition_row(mutation, condition))

        timestamps = None
        if table.conflict == "hlc" and op != "delete":
            mutation, timestamps = self._keep_later_columns(mutation, name, is_new=before is None)
        if op == "update" or timestamps is not None:
            try:
                after = apply_mutation(before, mutation)
            except InvalidRequestError:
                raise _RejectedError("CONSTRAINT") from None
            self._authorize_result(table, after)
        is_merged = before or "defaults" in mutation
        if (
            mutation["mutation_id"] == self._violating_id
            or (is_merged and _is_too_large(after))
            or _is_too_large(timestamps)
        ):
            raise _RejectedError("CONSTRAINT")

        self._writes[name] = after
        self._changes.append((mutation["mutation_id"], name, before, after))
        if table.conflict == "hlc":
            self._writes[make_row_metadata_name(COLUMN_TIMESTAMPS, *name)] = timestamps
        if after is not None:
            # The writer now has the row, and must receive its tombstone even without having pulled it.
            self._grant_row(name, after)
            if table.journal and before is not None:
                self._record_overwrites(mutation, table, before, after)

    def _reject_if_deleted(self, name: RecordName) -> None:
        if name in self._writes:
            raise _RejectedError("DELETE_WINS")
        if name in self._latest:
            stream = self._latest[name]["entry"][:STREAM_CHARACTERS]
            granted = (
                stream in self._granted_streams or self._context.get(make_grant_name(self._user, stream)) is not None
            )
            raise _RejectedError("DELETE_WINS" if granted else "RLS_DENIED")

    def _check_columns(self, mutation: Mutation, table: Table) -> None:
        if (unwritable := self._unwritable_columns.get(table.name)) is None:
            policy, arguments = self._settings.policy, (self._user, table.name)
            unwritable = self._unwritable_columns[table.name] = {
                *list_columns(policy.hidden_columns, *arguments),
                *list_columns(policy.read_only_columns, *arguments),
            }
        is_update, touched = mutation["op"] == "update", mutation["columns"].keys()
        if mutation.get("transforms"):
            touched |= mutation["transforms"].keys()
        if (unwritable and not touched.isdisjoint(unwritable)) or (is_update and not touched.isdisjoint(table.key)):
            raise _RejectedError("COLUMN_DENIED")
        if mutation["op"] == "insert" and _contradicts_key(table, mutation):
            raise _RejectedError("CONSTRAINT")
        if is_update and not touched and not mutation.get("defaults"):
            raise _RejectedError("RLS_DENIED")

    def _filter_defaults(self, defaults: Value, table: Table) -> Value:
        """Return the `defaults` that the user could assign without the checks on keys and attachments."""
        denied = {*self._unwritable_columns[table.name], *table.key}
        denied.update(column for column in table.attachments if defaults.get(column) is not None)
        return {column: cell for column, cell in defaults.items() if column not in denied}

    def _authorize_stored(self, table: Table, row: Value | None) -> None:
        """Reject a missing row and a hidden row with the same reason, so that neither reveals the other."""
        policy, user = self._settings.policy, self._user
        if row is None or not (
            is_allowed(policy.can_write, user, table.name, row) and is_allowed(policy.can_read, user, table.name, row)
        ):
            raise _RejectedError("RLS_DENIED")

    def _authorize_result(self, table: Table, row: Value | None) -> None:
        if row is not None and not is_allowed(self._settings.policy.can_write, self._user, table.name, row):
            raise _RejectedError("RLS_DENIED")

    def _check_precondition(self, expected: Value, name: RecordName, defaults: Value) -> None:
        """A column that the row lacks equals both None and its value in `defaults`."""
        hidden, row = (
            list_columns(self._settings.policy.hidden_columns, self._user, name[0]),
            self._get_visible_row(name) or {},
        )
        for column, cell in expected.items():
            accepted = [row[column]] if column in row else [None, defaults.get(column)]
            if column in hidden or encode_sort_key(cell) not in map(encode_sort_key, accepted):
                raise _RejectedError("PRECONDITION")

    def _check_condition(self, condition: Message, name: RecordName) -> None:
        """Test the row as the user may see it, so that a condition reveals nothing that a pull would not."""
        row = self._get_visible_row(name)
        if (row is None) != condition.get("absent", False):
            raise _RejectedError("PRECONDITION")
        if row is not None and "digest" in condition and condition["digest"] != compute_row_digest(row):
            raise _RejectedError("PRECONDITION")
        if "fields" in condition:
            self._check_precondition(condition["fields"], name, {})

    def _keep_later_columns(self, mutation: Mutation, name: RecordName, is_new: bool) -> tuple[Mutation, Value]:
        """Return `mutation` without the columns that have a later timestamp, and the row's new timestamps."""
        timestamps = {} if is_new else self._get(make_row_metadata_name(COLUMN_TIMESTAMPS, *name)) or {}
        if "hlc" not in mutation:  # It was queued under conflict="arrival", and keeps that meaning.
            return mutation, timestamps
        time, counter, node = read_hybrid_timestamp(mutation["hlc"])
        timestamp = [
            min(time, format_timestamp(self._context.now_us + _MAX_CLOCK_SKEW_US)),
            min(counter, _MAX_COUNTER),
            node,
        ]
        newer_columns = {
            column: cell for column, cell in mutation["columns"].items() if timestamp > timestamps.get(column, [""])
        }
        if mutation["columns"] and not newer_columns and not mutation.get("transforms"):
            raise _RejectedError("SUPERSEDED")
        return {**mutation, "columns": newer_columns}, timestamps | dict.fromkeys(newer_columns, timestamp)

    def _record_overwrites(self, mutation: Mutation, table: Table, before: Value, after: Value) -> None:
        stored = self._context.get_pending_write((table.name, mutation["pk"])).before
        # A patch that sets or unsets a nested field overwrites its column's value, as an assignment does.
        patched = [
            column
            for column, transform in (mutation.get("transforms") or {}).items()
            if transform["op"] == "patch" and any(item["op"] in ("set", "unset") for item in transform["changes"])
        ]
        columns = [
            column
            for column in (*mutation["columns"], *patched)
            if before.get(column) is not None and encode_sort_key(before[column]) != encode_sort_key(after.get(column))
        ]
        if columns and stored is not None:
            name = make_row_metadata_name(OVERWRITES, table.name, mutation["pk"])
            overwrites = self._writes.setdefault(name, {"version": stored[0] + 1, "bytes": 0, "lost": []})
            # Stored as bytes, since `before` may already have the maximum nesting depth.
            entry = pack([mutation["mutation_id"], columns, before])
            if overwrites is not None and overwrites["bytes"] + len(entry) <= _MAX_OVERWRITE_BYTES:
                overwrites["bytes"] += len(entry)
                overwrites["lost"].append(entry)
