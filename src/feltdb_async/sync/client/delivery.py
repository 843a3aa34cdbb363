"""Records which outbox entries the server may have applied without the client receiving their verdicts.

Invariant: before a request is sent, a commit marks its entries as having an unknown outcome. The mark is withdrawn only
if that request provably applied nothing, and is removed when its entries are reconciled. An entry without a mark was
never applied.

Marks are counted, since several clients on one store may send the same entries.
"""

from dataclasses import dataclass
from typing import Final, Self

from feltdb_async.api.database import Database
from feltdb_async.core.encoding.identifiers import UnloggedName
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.errors import AuthenticationRequiredError, ForbiddenError
from feltdb_async.sync.errors import IdentityChangedError, RefusedRequestError, RemoteError

DELIVERY: Final[RecordName] = (UnloggedName("_felt.sync.delivery"), "state")

_NOT_APPLIED: Final = (
    AuthenticationRequiredError,
    ConnectionRefusedError,
    ForbiddenError,
    IdentityChangedError,
    RefusedRequestError,
)


def is_known_unapplied(error: Exception) -> bool:
    """Return whether a push that raised `error` cannot have applied anything."""
    return isinstance(error, _NOT_APPLIED) or (isinstance(error, RemoteError) and error.is_unsent)


@dataclass(slots=True)
class Delivery:
    """A mutable copy of the `DELIVERY` record."""

    unknown_outcome_ranges: dict[str, tuple[int, int]]
    """By the last entry id of a request: the time of the first such request, and how many have no verdicts."""
    failure_count: int
    """How many times the server has rejected a request that held only the first entry."""

    @classmethod
    def from_value(cls, value: Value | None) -> Self:
        if value is None:
            return cls({}, 0)
        marks = {entry_id: (sent_us, count) for entry_id, (sent_us, count) in value["in_doubt"].items()}
        return cls(marks, value["failure_count"])

    @classmethod
    async def read(cls, db: Database) -> Self:
        record = await db.collection(DELIVERY[0]).get(DELIVERY[1])
        return cls.from_value(None if record is None else record.value)

    def store(self, context: ProcedureContext) -> None:
        context.put(DELIVERY, {"in_doubt": self.unknown_outcome_ranges, "failure_count": self.failure_count})

    def add_request(self, last_entry_id: str, now_us: int) -> None:
        sent_us, count = self.unknown_outcome_ranges.get(last_entry_id, (now_us, 0))
        self.unknown_outcome_ranges[last_entry_id] = sent_us, count + 1

    def withdraw_request(self, last_entry_id: str) -> None:
        sent_us, count = self.unknown_outcome_ranges.pop(last_entry_id, (0, 0))
        if count > 1:
            self.unknown_outcome_ranges[last_entry_id] = sent_us, count - 1

    def remove_reconciled(self, last_entry_id: str) -> None:
        self.unknown_outcome_ranges = {
            entry_id: mark for entry_id, mark in self.unknown_outcome_ranges.items() if entry_id > last_entry_id
        }
        self.failure_count = 0

    def find_last_sent_before(self, time_us: int) -> str | None:
        """Return the id of the last marked entry that was first sent no later than `time_us`."""
        return max(
            (entry_id for entry_id, (sent_us, _) in self.unknown_outcome_ranges.items() if sent_us <= time_us),
            default=None,
        )
