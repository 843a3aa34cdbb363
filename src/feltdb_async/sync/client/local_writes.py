"""Converts local writes to mutations.

Invariant: the commit that writes a row also appends its mutations to the outbox and updates its `PENDING` record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Final, cast

from feltdb_async.core.encoding.times import format_timestamp
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.merge import Change, merge_changes, unpack_changes
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.core.transaction.replay import RecordReplay
from feltdb_async.core.transaction.request import MERGE_KINDS, Operation, Request
from feltdb_async.sync.blob_references import list_referenced_blobs
from feltdb_async.sync.client.attachment_links import require_upload, waive_upload
from feltdb_async.sync.client.conditions import add_conditions
from feltdb_async.sync.client.ids import build_mutation
from feltdb_async.sync.client.patches import build_patches, is_exact_patch
from feltdb_async.sync.client.state import (
    OUTBOX,
    STATE,
    WRITER,
    ClientState,
    find_changed_columns,
    get_pending_name,
    get_row_name,
    list_bucket_values,
    load_value,
    make_outbox_id,
    replay_mutations,
)
from feltdb_async.sync.errors import (
    BucketUnsetError,
    LocalSyncError,
    LocalUnsupportedError,
    SoftDeleteViolationError,
    UnknownTableError,
)
from feltdb_async.sync.protocol import (
    HybridTimestamp,
    Mutation,
    format_hybrid_timestamp,
    serialize_transform,
)
from feltdb_async.sync.tables import Table, contradicts_key

if TYPE_CHECKING:
    from feltdb_async.models.changes import ModelMerge

# A stored hybrid timestamp further ahead than this came from an incorrect clock, and is discarded.
_MAX_CLOCK_SKEW_US: Final = 3_600_000_000


def check_writable(table: Table, op: str) -> None:
    if table.pull_only:
        raise LocalUnsupportedError(f"The table {truncate_repr(table.name)} is pull-only.")
    if op == "delete" and table.soft_delete is not None:
        raise SoftDeleteViolationError(
            f"Rows of {truncate_repr(table.name)} cannot be deleted, since the table has "
            f"soft_delete={truncate_repr(table.soft_delete)}. Set that column, or use delete_where."
        )


def check_key(table: Table, mutation: Mutation) -> None:
    touched = {*mutation["columns"], *mutation.get("transforms", ())}
    if contradicts_key(table, mutation["pk"], mutation["columns"]) or (
        mutation["op"] == "update" and not touched.isdisjoint(table.key)
    ):
        raise LocalSyncError(
            f"The id {truncate_repr(mutation['pk'])} of {truncate_repr(table.name)} is derived from the key columns "
            f"{truncate_repr(table.key)}, which must match it and cannot be updated."
        )


def queue_request(
    context: ProcedureContext, request: Request, tables: dict[str, Table], atomic: bool
) -> ReadPlan[None]:
    """Queue the mutations for `request`, whose operations the commit has already applied."""
    ops = [op for op in request.operations if op.collection in tables]
    yield from context.load([STATE, *[(op.collection, op.id) for op in ops]])
    state = ClientState.load(context)
    _check_synced(state, tables, {op.collection for op in request.operations})
    replays: dict[bytes, RecordReplay] = {}
    mutations: list[Mutation] = []
    typed_rows: dict[RecordName, Value | None] = {}
    for op in ops:
        table, name = tables[op.collection], (op.collection, op.id)
        if not (write := context.get_pending_write(name)).is_written:
            continue
        replay = replays.setdefault(op.key, RecordReplay(write.before, context.now_us))
        before = replay.get_value()
        changes = unpack_changes(op.body) if op.kind in MERGE_KINDS else []
        defaults: Value = {}
        if op.merge is not merge_changes and (op.kind in MERGE_KINDS or (op.kind == "put" and before is not None)):
            op, changes, defaults = _remove_model(op, changes, before or {}, context.now_us)
            typed_rows[name] = write.before and write.get_stored_value()
        replay.apply(op)
        for mutation in _build_mutations(op, changes, defaults, table, before, replay.get_value(), context.now_us):
            if mutation["op"] == "insert":
                _fill_bucket(context, table, state.buckets, mutation)
            check_key(table, mutation)
            mutations.append(mutation)
    # What a model only converted is not pushed, so it is not stored either: a later transform would start from it.
    for mutation in mutations:
        if (name := get_row_name(mutation)) in typed_rows:
            typed_rows[name] = replay_mutations(typed_rows[name], False, [mutation])
    for name, value in typed_rows.items():
        context.put(name, value)
    yield from add_conditions(context, request, tables, mutations)
    yield from _enqueue(context, mutations, tables, atomic, state.client_id)


def _remove_model(
    op: Operation, changes: list[Change], before: Value, now_us: int
) -> tuple[Operation, list[Change], Value]:
    """Return the equivalent of a typed `op` that needs no model, its changes, and the defaults that it starts from."""
    model_merge = cast("ModelMerge", op.merge)
    if op.kind == "put":
        body, defaults = model_merge.get_untyped_value(before, op.body)
        return replace(op, body=body), [], defaults
    body, defaults = model_merge.get_untyped_changes(before, now_us)
    op = replace(op, body=body, merge=lambda stored, body, now_us: merge_changes(stored | defaults, body, now_us))
    untyped_changes = unpack_changes(body)
    # If an untyped change assigns the result of a relative change, keep the latter: it determines the precondition.
    assigned = {change.path[0] for change in untyped_changes if not change.is_relative}
    return (
        op,
        untyped_changes + [change for change in changes if change.is_relative and change.path[0] in assigned],
        defaults,
    )


def _check_synced(state: ClientState, tables: dict[str, Table], collections: set[str]) -> None:
    """Reject a write that this client would queue although the store does not sync it, or the reverse."""
    for name in collections:
        if name in state.tables and name not in tables:
            raise UnknownTableError(f"{truncate_repr(name)} is synced, but this client was opened without that table.")
        if name in tables and name not in state.tables:
            raise UnknownTableError(
                f"{truncate_repr(name)} was released by another client. Write it through the database."
            )


def _fill_bucket(context: ProcedureContext, table: Table, buckets: Value, insert: Mutation) -> None:
    """Give a new row that lacks its bucket column the client's value of it."""
    if (column := table.bucket) not in buckets or column in insert["columns"]:
        return
    if len(values := list_bucket_values(buckets[column])) != 1:
        raise BucketUnsetError(
            f"The new row {truncate_repr(insert['pk'])} of {truncate_repr(table.name)} needs a value for "
            f"{truncate_repr(column)}, since the client pulls {len(values)} buckets."
        )
    insert["columns"][column] = values[0]
    if (row := context.get(get_row_name(insert))) is not None and column not in row:
        context.put(get_row_name(insert), {**row, column: values[0]})


def _build_mutations(
    op: Operation,
    changes: list[Change],
    defaults: Value,
    table: Table,
    before: Value | None,
    after: Value | None,
    now_us: int,
) -> Iterator[Mutation]:
    """Yield the mutations that have the effect of `op`, which changed its row from `before` to `after`."""

    def build(kind: str, columns: Value, **optional_fields: Value) -> Mutation:
        mutation = build_mutation((table.name, op.id), kind, columns)
        return mutation | {field: content for field, content in optional_fields.items() if content}

    if after is None:
        if before is not None:
            yield build("delete", {})
        return
    base_row = (before or {}) | defaults
    transforms = {
        path[0]: serialize_transform(verb, operand)
        for path, verb, operand, _ in changes
        if len(path) == 1 and verb not in (None, "commit_time")
    }
    # A transform that is sent as its result must not overwrite another device's transform.
    precondition = {
        path[0]: base_row.get(path[0]) for path, verb, _, _ in changes if verb is None and path[0] in transforms
    }
    transforms = {column: transform for column, transform in transforms.items() if column not in precondition}
    for column, patch in build_patches(table, changes, now_us).items():
        if is_exact_patch(column, patch, base_row, after):
            transforms[column] = patch
        else:  # The whole column is sent, so it must not overwrite another device's change to a different field.
            precondition[column] = base_row.get(column)
    assigned = _list_assigned_columns(op, table, changes, base_row, after)
    # A key column that keeps its value is no change.
    columns = {
        column: cell
        for column, cell in after.items()
        if column in assigned
        and column not in transforms
        and not (before is not None and column in table.key and not contradicts_key(table, op.id, {column: cell}))
    }
    transforms |= {
        column: serialize_transform("unset", None)
        for column in base_row
        if column not in after and column not in table.key
    }
    defaults = {column: cell for column, cell in defaults.items() if column not in columns or column in precondition}
    if before is None:
        # The server may have the row, so a transform stays one.
        start_values = {column: defaults.pop(column) for column in transforms if column in defaults}
        yield build("insert", columns, defaults=defaults, precondition=precondition)
        columns, defaults, precondition = {}, start_values, {}
    if columns or transforms or defaults:
        yield build("update", columns, transforms=transforms, defaults=defaults, precondition=precondition)


def _list_assigned_columns(op: Operation, table: Table, changes: list[Change], before: Value, after: Value) -> set[str]:
    """Return the columns that `op` writes. Any other that it pushed could overwrite a newer value with a stale one."""
    if op.kind not in MERGE_KINDS:
        return set(find_changed_columns(after, before))
    columns = {change.path[0] for change in changes}
    if len(columns) > 1:
        # An update that repeats a row's hash beside other columns is a read-modify-write, not a new attachment.
        columns -= {column for column in table.attachments if column in before and before[column] == after.get(column)}
    return columns


def queue_mutations(
    context: ProcedureContext, mutations: Sequence[Mutation], tables: dict[str, Table], atomic: bool
) -> ReadPlan[None]:
    """Apply and queue `mutations`, which are already in the protocol's format."""
    yield from context.load([STATE, *map(get_row_name, mutations)])
    state = ClientState.load(context)
    _check_synced(state, tables, {mutation["table"] for mutation in mutations})
    for mutation in mutations:
        row = get_row_name(mutation)
        if mutation["op"] == "insert" and context.get(row) is not None:
            raise LocalSyncError(f"The row {truncate_repr(row[1])} of {truncate_repr(row[0])} already exists.")
        context.put(row, replay_mutations(context.get(row), False, [mutation]))
    yield from _enqueue(context, [dict(mutation) for mutation in mutations], tables, atomic, state.client_id)


def _enqueue(
    context: ProcedureContext, mutations: list[Mutation], tables: dict[str, Table], atomic: bool, client_id: str
) -> ReadPlan[None]:
    if not mutations:
        return
    yield from context.load([WRITER, *[get_pending_name(get_row_name(mutation)) for mutation in mutations]])
    writer = dict(load_value(context, WRITER))
    for members in [mutations] if atomic else [[mutation] for mutation in mutations]:
        writer["last"] += 1
        for mutation in members:
            if tables[mutation["table"]].conflict != "hlc":
                mutation.pop("hlc", None)
            elif "hlc" not in mutation:
                writer["hlc"] = _advance_clock(writer["hlc"], context.now_us, client_id)
                mutation["hlc"] = format_hybrid_timestamp(writer["hlc"])
        previous = [_record_pending(context, get_row_name(mutation), writer["last"]) for mutation in members]
        context.put(
            (OUTBOX, make_outbox_id(writer["last"])), {"mutations": members, "atomic": atomic, "previous": previous}
        )
    context.put(WRITER, {**writer, "depth": writer["depth"] + len(mutations)})
    for mutation in mutations:
        if (table := tables[mutation["table"]]).attachments:
            yield from _annotate_blobs(context, table, mutation)


def _annotate_blobs(context: ProcedureContext, table: Table, mutation: Mutation) -> ReadPlan[None]:
    """Record which blobs `mutation` makes necessary to upload, and which its commit has removed from the row."""
    write, after = context.get_pending_write(get_row_name(mutation)), context.get(get_row_name(mutation)) or {}
    for cell, hash in list_referenced_blobs(table, mutation["pk"], mutation["columns"]):
        if after.get(cell.column) == hash:
            yield from require_upload(context, cell, hash)
    for cell, hash in list_referenced_blobs(table, mutation["pk"], write.get_stored_value() if write.before else {}):
        if after.get(cell.column) != hash:
            yield from waive_upload(context, cell, hash)


def _record_pending(context: ProcedureContext, row: RecordName, number: int) -> int | None:
    """Record that the outbox entry `number` writes `row`. Return the number of the previous such entry, if any."""
    write = context.get_pending_write(row)
    pending = context.get(get_pending_name(row)) or {
        "base": write.before and write.get_stored_value(),
        "count": 0,
        "last": None,
    }
    context.put(get_pending_name(row), {**pending, "count": pending["count"] + 1, "last": number})
    previous: int | None = pending["last"]
    return previous


def _advance_clock(last: Sequence[object] | None, now_us: int, node: str) -> HybridTimestamp:
    """Return the next hybrid timestamp after `last`."""
    now = format_timestamp(now_us)
    if last is None or not now <= str(last[0]) <= format_timestamp(now_us + _MAX_CLOCK_SKEW_US):
        return now, 0, node
    return str(last[0]), int(str(last[1])) + 1, node
