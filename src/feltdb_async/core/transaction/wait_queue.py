"""Reservations: the stored wait queue in which conflicting transactions take priority, across processes.

A fast transaction can win a contended record every time, so one that keeps conflicting reserves what it reads and
writes. A reservation is granted once no earlier one overlaps it. While it exists, other `transact` calls that write
in its scope are rejected and join the queue. If its owner conflicts even so, the cause is a plain write, and the
reservation becomes exclusive: plain writes in its scope are deferred too.

A reservation expires by itself and affects only scheduling. Serializability depends on the fences alone.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from blake3 import blake3

from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.msgpack_codec import pack, unpack
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.read_validation import make_fence_conflict
from feltdb_async.core.transaction.request import Operation, Request
from feltdb_async.errors import ConditionalConflictError, ConditionFailure, FeltDBError, ServiceUnavailableError

type Scope = Sequence[Sequence[str]]
"""Pairs of a collection and an id. The empty id stands for the whole collection."""

DEFERRED: Final = "deferred"
"""The predicate of a conflict after which the client resends the request. `failure.actual` names the blocker."""


class _Reservation(NamedTuple):
    id: str
    until_us: int
    scope: Scope
    is_exclusive: bool = False

    def needs_renewal(self, now_us: int, lease_us: int) -> bool:
        return self.until_us - now_us < lease_us * 3 // 4


class _WaitQueue:
    """The unexpired reservations, oldest first. Immutable."""

    def __init__(self, reservations: list[_Reservation]) -> None:
        self.reservations = reservations
        self.granted_ids: set[str] = set()
        self.ids_by_scope: dict[tuple[str, str], list[str]] = {}
        self.exclusive_id_by_scope: dict[tuple[str, str], str] = {}
        reserved_collections: set[str] = set()
        for reservation in reservations:
            scope = [(collection, id) for collection, id in reservation.scope]
            if not any(
                _look_up_scope(self.ids_by_scope, collection, id) if id else collection in reserved_collections
                for collection, id in scope
            ):
                self.granted_ids.add(reservation.id)
                if reservation.is_exclusive:
                    self.exclusive_id_by_scope |= dict.fromkeys(scope, reservation.id)
            for pair in scope:
                self.ids_by_scope.setdefault(pair, []).append(reservation.id)
                reserved_collections.add(pair[0])

    def find(self, reservation_id: str) -> _Reservation | None:
        return next((other for other in self.reservations if other.id == reservation_id), None)

    def replace(self, reservation: _Reservation) -> list[_Reservation]:
        return [reservation if other.id == reservation.id else other for other in self.reservations]

    def exclude(self, reservation_id: str) -> list[_Reservation]:
        return [other for other in self.reservations if other.id != reservation_id]


def add_reservation(state: BatchState, reservation_id: str, scope: Scope, lease_us: int) -> ReadPlan[bool]:
    """Add or renew `reservation_id` for `lease_us`. Return True if no earlier reservation overlaps `scope`."""
    yield from state.load([keys.RESERVATIONS])
    queue = _get_queue(state)
    existing = queue.find(reservation_id)
    is_exclusive = existing is not None and existing.is_exclusive
    renewed = _Reservation(reservation_id, state.now_us + lease_us, [list(pair) for pair in scope], is_exclusive)
    if existing is None or existing.scope != renewed.scope:
        _store_queue(state, [*queue.exclude(reservation_id), renewed])
    elif existing.needs_renewal(state.now_us, lease_us):
        _store_queue(state, queue.replace(renewed))
    return reservation_id in _get_queue(state).granted_ids


def read_reservation(context: ReadContext, reservation_id: str, scope: Scope, lease_us: int) -> ReadPlan[bool | None]:
    """Return the result of `add_reservation` without the write lock, or None if that call would have to write."""
    (stored,) = yield [keys.RESERVATIONS]
    queue = _unpack_queue(stored, context.now_us)
    existing = queue.find(reservation_id)
    if existing is None or existing.scope != [list(pair) for pair in scope]:
        return None
    return None if existing.needs_renewal(context.now_us, lease_us) else reservation_id in queue.granted_ids


def cancel_reservation(state: BatchState, reservation_id: str) -> ReadPlan[None]:
    yield from state.load([keys.RESERVATIONS])
    if state.cache[keys.RESERVATIONS] is not None:
        _store_queue(state, _get_queue(state).exclude(reservation_id))


def make_exclusive(state: BatchState, reservation_id: str) -> None:
    """Make the reservation of a transaction that has conflicted exclusive, if it had been granted."""
    queue = _get_queue(state)
    if reservation_id in queue.granted_ids and (reservation := queue.find(reservation_id)):
        _store_queue(state, queue.replace(reservation._replace(is_exclusive=True)))


def check_reservations(state: BatchState, request: Request) -> None:
    """Reject or defer a request that writes in the scope of another transaction's reservation."""
    queue = _get_queue(state)
    if request.reservation_id is None:
        if request.is_deferrable and queue.exclusive_id_by_scope:
            for op in request.operations:
                if reservation_id := _look_up_scope(queue.exclusive_id_by_scope, op.collection, op.id):
                    raise _create_reserved_error(op, reservation_id)
    elif request.fences and request.reservation_id not in queue.granted_ids:
        for op in request.operations:
            for pair in (op.collection, op.id), (op.collection, ""):
                if any(id != request.reservation_id for id in queue.ids_by_scope.get(pair, ())):
                    read_at = request.fences[-1].revision
                    raise make_fence_conflict(
                        read_at, op.collection, op.id, None, "has been reserved by another transaction"
                    )


def create_time_reset_error(request: Request) -> FeltDBError:
    """Return the error for a request that arrives while store time is being reset."""
    message = "Store time is being reset. Nothing was written; retry when the reset has finished."
    if request.is_deferrable:
        return ConditionalConflictError(message, ConditionFailure(DEFERRED, "", "", None, "time reset"))
    return ServiceUnavailableError(message)


def _create_reserved_error(op: Operation, reservation_id: str) -> ConditionalConflictError:
    # On a server the id contains the id of the owner's API key, which other clients must not learn.
    failure = ConditionFailure(DEFERRED, op.collection, op.id, None, blake3(reservation_id.encode()).hexdigest(8))
    return ConditionalConflictError(
        f"The record {format_record_name(op.collection, op.id)} is reserved by a transaction.", failure
    )


def _look_up_scope[T](by_scope: Mapping[tuple[str, str], T], collection: str, id: str) -> T | None:
    return by_scope.get((collection, id)) or by_scope.get((collection, ""))


def _get_queue(state: BatchState) -> _WaitQueue:
    return _unpack_queue(state.cache[keys.RESERVATIONS], state.now_us)


@lru_cache(maxsize=4)
def _unpack_queue(stored: bytes | None, now_us: int) -> _WaitQueue:
    """Cached, because every request of a commit group consults the same queue."""
    reservations = [] if stored is None else [_unpack_reservation(*fields) for fields in unpack(stored)]
    return _WaitQueue([other for other in reservations if other.until_us > now_us])


def _unpack_reservation(id: str, until_us: int, scope: Scope, is_exclusive: bool = False) -> _Reservation:
    """The parameters are in their stored order. Format 2 lacks the last."""
    return _Reservation(id=id, until_us=until_us, scope=scope, is_exclusive=is_exclusive)


def _store_queue(state: BatchState, reservations: list[_Reservation]) -> None:
    stored = (
        pack([[other.id, other.until_us, other.scope, other.is_exclusive] for other in reservations])
        if reservations
        else None
    )
    if stored != state.cache[keys.RESERVATIONS]:
        state.write(keys.RESERVATIONS, stored)
