"""The deduplication log: stores the verdict on each mutation, so that a retry gets the same verdict.

Mutations whose ids have the same prefix share a record, so that a large push reads and writes few records. `SyncClient`
generates such ids. When a shared record is full, each further id gets a record of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, Self

from feltdb_async.api.database import Database
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.sync.protocol import ID_PREFIX_LENGTH, IDS_PER_PREFIX

MUTATION_LOG: Final = SystemName("_felt.sync.ledger")
"""Keyed by id prefix or by full id. Each record maps id suffixes to the stored form of a `MutationResult`."""


class MutationResult(NamedTuple):
    user: str
    reason: str | None = None
    failing_mutation: str | None = None
    """The id of the mutation that aborted this mutation's batch."""

    @classmethod
    def from_stored(cls, stored: str | list[Any]) -> Self:
        if isinstance(stored, str):
            return cls(user=stored)
        user, reason, failing_mutation = stored
        return cls(user=user, reason=reason, failing_mutation=failing_mutation)

    def to_stored(self) -> str | list[Any]:
        """Return the stored form: the user alone if the mutation was applied, and otherwise a list."""
        return [self.user, self.reason, self.failing_mutation] if self.reason else self.user


async def is_recorded(source: Database | Snapshot, mutation_id: str) -> bool:
    """Return whether the mutation log in `source` has a verdict on `mutation_id`."""
    records = await source.collection(MUTATION_LOG).get_many([mutation_id, mutation_id[:ID_PREFIX_LENGTH]])
    return _find_verdict({record.id: record.value for record in records if record}, mutation_id) is not None


def _find_verdict(records: Mapping[str, Value], mutation_id: str) -> MutationResult | None:
    """Return the verdict on `mutation_id` from the log's `records`, which are keyed by record id."""
    record = records.get(mutation_id) or records.get(mutation_id[:ID_PREFIX_LENGTH])
    stored = None if record is None else record.get(mutation_id[ID_PREFIX_LENGTH:])
    return None if stored is None else MutationResult.from_stored(stored)


class MutationLog:
    """The log within one commit: `load` the ids, `get` and `record` their verdicts, then `store`."""

    def __init__(self, context: ProcedureContext, ttl_us: int) -> None:
        self._context = context
        self._ttl_us = ttl_us
        self._stored: dict[str, Value] = {}
        self._new: dict[str, MutationResult] = {}

    def load(self, ids: Sequence[str]) -> ReadPlan[None]:
        yield from self._load({id[:ID_PREFIX_LENGTH] for id in ids})
        if full_prefixes := {prefix for prefix, shared in self._stored.items() if len(shared) >= IDS_PER_PREFIX}:
            yield from self._load({id for id in ids if id[:ID_PREFIX_LENGTH] in full_prefixes})

    def _load(self, names: set[str]) -> ReadPlan[None]:
        yield from self._context.load([(MUTATION_LOG, name) for name in names])
        self._stored |= {name: record for name in names if (record := self._context.get((MUTATION_LOG, name)))}

    def get(self, id: str) -> MutationResult | None:
        return self._new.get(id) or _find_verdict(self._stored, id)

    def record(self, id: str, verdict: MutationResult) -> None:
        self._new[id] = verdict

    def discard_new(self) -> None:
        self._new.clear()

    def store(self) -> None:
        # A full record is rewritten to renew its TTL, since overflow records are found only through it.
        prefixes = {id[:ID_PREFIX_LENGTH] for id in self._new}
        records = {prefix: dict(self._stored.get(prefix, {})) for prefix in prefixes}
        for id, verdict in self._new.items():
            record = records[id[:ID_PREFIX_LENGTH]]
            if len(record) >= IDS_PER_PREFIX:
                record = records[id] = {}
            record[id[ID_PREFIX_LENGTH:]] = verdict.to_stored()
        for name, record in records.items():
            self._context.put((MUTATION_LOG, name), record, self._ttl_us)
