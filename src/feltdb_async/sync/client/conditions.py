"""Translates the conditions of a local commit into conditions that the server tests again.

Versions are local to each store. The server's equivalent of "still at this version" is "still has the value that it
had here", which a digest of the row expresses. Conditions refer to the rows as they were before the commit, so each
goes on the first mutation of its row, or on the first of the batch if its row is not written.
"""

from collections.abc import Collection, Sequence

from feltdb_async.core.encoding.field_paths import ID_PATH
from feltdb_async.core.encoding.values import Value, decode, truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.core.transaction.request import Request
from feltdb_async.sync.client.state import get_row_name
from feltdb_async.sync.errors import LocalUnsupportedError
from feltdb_async.sync.protocol import Message, Mutation, compute_row_digest


def add_conditions(
    context: ProcedureContext, request: Request, tables: Collection[str], mutations: Sequence[Mutation]
) -> ReadPlan[None]:
    """Add to `mutations` the conditions that `request`, which has passed them locally, puts on rows of `tables`."""
    if not (conditions := (yield from _collect_conditions(context, request, tables))):
        return
    if not mutations:
        if any(op.collection not in tables for op in request.operations):
            raise LocalUnsupportedError(
                f"The server cannot test the condition on {truncate_repr(next(iter(conditions))[0])}, "
                "since the transaction changes no synced row. Nothing was written."
            )
        return
    first_mutations = {get_row_name(mutation): mutation for mutation in reversed(mutations)}
    for row, condition in conditions.items():
        if (mutation := first_mutations.get(row)) is None:
            mutations[0].setdefault("conditions", []).append({"table": row[0], "pk": row[1], **condition})
            continue
        if fields := condition.pop("fields", None):
            mutation["precondition"] = mutation.get("precondition", {}) | fields
        if condition:  # An update or a delete already requires that its row exists.
            mutation.setdefault("conditions", []).append(condition)


def _collect_conditions(
    context: ProcedureContext, request: Request, tables: Collection[str]
) -> ReadPlan[dict[RecordName, Message]]:
    conditions: dict[RecordName, Message] = {}
    unchanged_rows = _list_unchanged_rows(request, tables)
    for required in request.conditions:
        if required.collection in tables:
            condition = conditions.setdefault(row := (required.collection, required.id), {})
            if required.absent or required.version is not None:
                unchanged_rows.append(row)
            if required.fields is not None:
                # The server compares whole columns exactly, so it gets the values that passed the local test.
                columns = [*decode(required.fields)]
                if required.nested_fields is not None:
                    columns += [path[0] for path, _ in decode(required.nested_fields)]
                yield from context.load([row])
                stored = context.get_pending_write(row).get_stored_value()
                condition["fields"] = condition.get("fields", {}) | {column: stored.get(column) for column in columns}
    yield from context.load(unchanged_rows)
    for row in unchanged_rows:
        write = context.get_pending_write(row)
        test = {"absent": True} if write.before is None else {"digest": compute_row_digest(write.get_stored_value())}
        conditions[row] = conditions.get(row, {}) | test
    for op in request.operations:
        # `delete_where` tests each row again in its commit, so the columns that it tested must not have changed.
        if (
            op.where
            and op.collection in tables
            and (write := context.get_pending_write((op.collection, op.id))).is_written
        ):
            tested = {test.path[0] for test in op.where if test.path != ID_PATH}
            fields: Value = {column: write.get_stored_value().get(column) for column in sorted(tested)}
            conditions[op.collection, op.id] = {"fields": fields}
    return conditions


def _list_unchanged_rows(request: Request, tables: Collection[str]) -> list[RecordName]:
    """Return the rows that an operation or a fence requires to be exactly as they are, which may be absent."""
    rows = [(op.collection, op.id) for op in request.operations if op.expected_version or op.kind == "insert"]
    for fence in request.fences:
        rows += [(collection, id) for collection, id in fence.records]
        for query in fence.queries:
            if query.collection in tables:
                raise LocalUnsupportedError(
                    f"The server cannot test a fence on a query of {truncate_repr(query.collection)}. Fence or require "
                    "single rows instead. Nothing was written."
                )
    return [row for row in rows if row[0] in tables]
