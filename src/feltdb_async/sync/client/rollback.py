"""Journals the values that a restored server has lost, in the commit of the reload that removes them locally.

A client cannot tell a lost value from one that was overwritten after the restore, so it journals every local value
that the reload replaces. Queued writes are not included: they stay in the outbox.
"""

from collections.abc import Iterable, Mapping

from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.bulk_write import Replacement
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.sync.client.events import SyncEvent
from feltdb_async.sync.client.ids import build_mutation
from feltdb_async.sync.client.journals import record_rejection
from feltdb_async.sync.client.state import (
    DISPLACED,
    ClientState,
    find_changed_columns,
    get_pending_name,
    get_server_copy,
    load_value,
    make_outbox_id,
)
from feltdb_async.sync.tables import Table


def journal_lost_values(
    context: ProcedureContext, state: ClientState, tables: Mapping[str, Table], changes: Iterable[Replacement]
) -> ReadPlan[list[SyncEvent]]:
    """Compare the local rows with the reload's `changes`, before those are written. Return the events to emit."""
    reasons = state.rollback_reasons
    bodies = {(table, pk): body for table, pk, body in changes if table in reasons}
    displaced_names = [(DISPLACED, make_outbox_id(number)) for number in range(state.displaced_count)]
    yield from context.load([*bodies, *map(get_pending_name, bodies), *displaced_names])
    displaced: dict[RecordName, list[Value | None]] = {}
    for name in displaced_names:
        record = load_value(context, name)
        if (row := tuple(record["row"]))[0] in reasons:
            displaced.setdefault(row, []).append(record["columns"])

    events = []
    for row in bodies | dict.fromkeys(displaced):
        pending, versions = context.get(get_pending_name(row)) if row in bodies else None, displaced.get(row, [])
        body = bodies.get(row)
        if pending is not None:
            versions.append(get_server_copy(pending))
        elif row in bodies and (local_body := context.get_encoded(row)) not in (None, body):
            versions.append(decode(local_body))
        server_row = None if body is None or not versions else decode(body)
        lost_columns = [find_changed_columns(version, server_row) for version in versions if version is not None]
        for index, columns in enumerate(lost_columns):
            if (columns or server_row is None) and columns not in lost_columns[:index]:
                mutation = build_mutation(row, "insert" if server_row is None else "update", columns)
                event = yield from record_rejection(
                    context, tables, mutation, "ROLLED_BACK", reasons[row[0]], server_row
                )
                events.append(event)
    return events
