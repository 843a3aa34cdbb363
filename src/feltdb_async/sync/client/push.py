"""Pushes the outbox in batches: pins a batch, sends it, and reconciles it with the reply.

Invariants:

- `ClientState.last_pinned_id` is the last entry of the batches whose boundaries are fixed. It is committed before the
  request is sent, so that after any failure the same batch is resent.
- At most two batches are pinned. A full batch always has the same boundaries, so one id identifies both, and only the
  first batch in the outbox can advance that id.
- A rejected request applied nothing, so its batch is unpinned and split. `Delivery` records whether an earlier attempt
  may have been applied.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

import anyio

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.sync import protocol
from feltdb_async.sync.client.delivery import DELIVERY, Delivery, is_known_unapplied
from feltdb_async.sync.client.outbox import OutboxBatch, is_first_entry, list_adjacent_entries, read_first_batch
from feltdb_async.sync.client.reconciliation import PushBatch, ReconcileProcedure
from feltdb_async.sync.client.response_validation import check_push_reply
from feltdb_async.sync.client.session import SyncSession
from feltdb_async.sync.client.state import STATE, ClientState
from feltdb_async.sync.engine_access import get_engine, run_in_commit
from feltdb_async.sync.errors import (
    BatchTooLargeError,
    IdentityChangedError,
    RefusedRequestError,
    UnknownOpError,
    UnservedTableError,
)
from feltdb_async.sync.protocol import OPS, Message
from feltdb_async.work.waiting import run_in_background

OUTCOME_UNKNOWN: Final = "OUTCOME_UNKNOWN"
# A retry must arrive before its verdict expires. This share of `verdict_ttl` allows for transit and clock drift.
_RETRY_PERCENT_OF_TTL: Final = 95
_MAX_FAILURES: Final = 5
# Lets the next request be sent before reconciliation occupies the CPU.
_RECONCILE_DELAY_SECONDS: Final = 0.001


class Pusher:
    """The caller holds the session's lock, and passes each batch from `pin_batch` or `prepare_to_send` to `send`."""

    def __init__(self, session: SyncSession) -> None:
        self._session = session

    async def pin_batch(self, max_entries: int | None = None) -> PushBatch | None:
        """Return the pinned batch, or else pin a new one. Return None if the outbox is empty or the client blocked."""
        while state := await self._session.require_unblocked():
            last_pinned_id = state.last_pinned_id
            last_expired = await self.find_last_with_unknown_outcome(
                state.get_verdict_ttl_us() * _RETRY_PERCENT_OF_TTL // 100
            )
            outbox_batch = await self._read_batch(
                None, last_expired or last_pinned_id, None if last_pinned_id else max_entries
            )
            if not outbox_batch.entry_ids:
                return None
            if unknown := _list_unknown_ops(outbox_batch):
                raise UnknownOpError(
                    f"The outbox contains the unknown op {truncate_repr(unknown[0])}. Nothing was sent."
                )
            first, last = outbox_batch.entry_ids[0], outbox_batch.entry_ids[-1]
            # This fails if another process has sent the batch since it was read.
            if state := await self._move_pin(
                first, last_pinned_id, max(last_pinned_id or "", last), None if last_expired else last
            ):
                batch = PushBatch(outbox_batch, state)
                if last_expired is None:
                    return batch
                # The server may have expired their verdicts, and would apply them twice.
                await self.abandon_batch(batch, OUTCOME_UNKNOWN)
        return None

    async def pin_next_batch(self, batch: PushBatch) -> PushBatch | None:
        """If `batch` is full, pin and return the batch after it, which may be sent once `batch` has its reply."""
        if len(batch.outbox_batch.entry_ids) < protocol.MAX_MUTATIONS_PER_PUSH:
            return None
        outbox_batch = await self._read_batch(batch.last_id, None, None)
        if not outbox_batch.entry_ids or _list_unknown_ops(outbox_batch):
            return None
        state = await self._move_pin(batch.first_id, batch.last_id, outbox_batch.entry_ids[-1], None)
        return None if state is None else PushBatch(outbox_batch, state)

    async def prepare_to_send(self, batch: PushBatch) -> bool:
        """Mark the outcome of a batch from `pin_next_batch` as unknown. Return False if it may no longer be sent."""
        may_send = False

        def mark_if_sendable(context: ProcedureContext, state: ClientState, delivery: Delivery) -> None:
            nonlocal may_send
            if may_send := not state.block_reason and state.last_pinned_id == batch.state.last_pinned_id:
                delivery.add_request(batch.last_id, context.now_us)

        if await self._session.require_unblocked():
            await self._update_delivery(batch, mark_if_sendable)
        return may_send

    async def unpin(self, batch: PushBatch, count_failure: bool = False) -> None:
        """Unpin a rejected `batch` and any batch after it, so that they can be split."""

        def clear_pin(context: ProcedureContext, state: ClientState, delivery: Delivery) -> None:
            if state.is_pinned(batch.last_id):
                state.last_pinned_id = None
                state.store(context)
                delivery.failure_count += count_failure

        await self._update_delivery(batch, clear_pin)

    async def find_last_with_unknown_outcome(self, min_age_us: int) -> str | None:
        """Return the id of the last entry that has had no verdict for `min_age_us` since it was first sent."""
        delivery = await Delivery.read(self._session.db)
        if not delivery.unknown_outcome_ranges:
            return None
        _, now_us = await get_engine(self._session.db).get_position()
        return delivery.find_last_sent_before(now_us - min_age_us)

    async def send(self, batch: PushBatch) -> Message | None:
        """Send `batch`, and return the validated reply, or None if the client is now blocked."""
        session = self._session
        request = {
            "batch": {"atomic": batch.outbox_batch.atomic, "mutations": batch.outbox_batch.mutations},
            "last_mutation_id": batch.state.watermark,
            "schema_version": batch.state.schema_version,
            "client_id": batch.state.client_id,
        }
        try:
            reply = await session.send_request(partial(self._push, batch), request, batch.state)
        except IdentityChangedError:
            return None
        if check_push_reply(reply, batch.outbox_batch.mutations, batch.outbox_batch.atomic):
            await self._withdraw(batch)
            await session.block("reset_required")
            return None
        return reply

    async def reconcile(self, batch: PushBatch, reply: Message) -> None:
        await self._session.commit(ReconcileProcedure(batch, self._session.tables, reply), batch.outbox_batch.size)

    async def abandon_batch(self, batch: PushBatch, reason: str) -> None:
        await self._session.commit(
            ReconcileProcedure(batch, self._session.tables, None, reason), batch.outbox_batch.size
        )

    async def _push(self, batch: PushBatch, request: Message) -> Message:
        try:
            return await self._session.remote.push(request)
        except Exception as error:
            if is_known_unapplied(error):
                await self._withdraw(batch)
            raise

    async def _withdraw(self, batch: PushBatch) -> None:
        await self._update_delivery(batch, lambda context, state, delivery: delivery.withdraw_request(batch.last_id))

    async def _update_delivery(
        self, batch: PushBatch, update: Callable[[ProcedureContext, ClientState, Delivery], None]
    ) -> None:
        """Commit `update`, unless the client has been reset since `batch` was pinned."""

        def procedure(context: ProcedureContext) -> ReadPlan[None]:
            yield from context.load([STATE, DELIVERY])
            if (state := ClientState.load(context)).client_id == batch.state.client_id:
                update(context, state, delivery := Delivery.from_value(context.get(DELIVERY)))
                delivery.store(context)

        await run_in_commit(self._session.db, procedure)

    async def _read_batch(self, after: str | None, last: str | None, max_entries: int | None) -> OutboxBatch:
        engine = get_engine(self._session.db)
        return await engine.read(
            lambda read_context: read_first_batch(after, last, max_entries or protocol.MAX_MUTATIONS_PER_PUSH)
        )

    async def _move_pin(self, first: str, old: str | None, new: str, last_to_send: str | None) -> ClientState | None:
        """Pin up to `new`, and mark the outcome of the entries up to `last_to_send` as unknown.

        Return the new state, or None unless the outbox starts at `first` and the pin is `old`.
        """
        new_state = None

        def procedure(context: ProcedureContext) -> ReadPlan[None]:
            nonlocal new_state
            yield from context.load([STATE, DELIVERY, *list_adjacent_entries(first)])
            new_state, state = None, ClientState.load(context)
            if not is_first_entry(context, first) or state.last_pinned_id != old or state.block_reason:
                return
            new_state, state.last_pinned_id = state, new
            if new != old:
                state.store(context)
            if last_to_send is not None:
                delivery = Delivery.from_value(context.get(DELIVERY))
                delivery.add_request(last_to_send, context.now_us)
                delivery.store(context)

        await run_in_commit(self._session.db, procedure)
        return new_state


def _list_unknown_ops(outbox_batch: OutboxBatch) -> list[object]:
    return [mutation["op"] for mutation in outbox_batch.mutations if mutation["op"] not in OPS]


class Drainer:
    """Empties the outbox. A repeatedly rejected entry becomes a dead letter, so that it blocks no other."""

    def __init__(self, session: SyncSession, pusher: Pusher) -> None:
        self._session = session
        self._pusher = pusher
        self._max_entries: int | None = None

    async def drain(self) -> None:
        """Push until the outbox is empty or the client is blocked."""
        pusher, send_first_only = self._pusher, (await Delivery.read(self._session.db)).failure_count > 0
        while batch := await pusher.pin_batch(1 if send_first_only else self._max_entries):
            try:
                reply = await pusher.send(batch)
            except RefusedRequestError as error:
                if (entry_count := len(batch.outbox_batch.entry_ids)) > 1:  # The failing entry is not known yet.
                    await pusher.unpin(batch)
                    send_first_only = not isinstance(error, BatchTooLargeError)
                    self._max_entries = self._max_entries if send_first_only else entry_count // 2
                    continue
                if not await self._abandon_if_permanent(batch, error):
                    raise
                reply = None
            send_first_only = False
            if reply is not None:
                await self._pipeline_batches(batch, reply)
        self._max_entries = None

    async def _abandon_if_permanent(self, batch: PushBatch, error: RefusedRequestError) -> bool:
        """Handle the rejection of a request with one entry. Return whether the entry became a dead letter."""
        # A server may lack a table until its upgrade. An entry waits for that, unless the client dropped the table too.
        if isinstance(error, UnservedTableError) and all(
            mutation["table"] in self._session.tables for mutation in batch.outbox_batch.mutations
        ):
            await self._pusher.unpin(batch)
            return False
        delivery, is_too_large = await Delivery.read(self._session.db), isinstance(error, BatchTooLargeError)
        if not is_too_large and delivery.failure_count + 1 < _MAX_FAILURES:
            await self._pusher.unpin(batch, count_failure=True)
            return False
        reason = str(error) if is_too_large else "PERMANENT_TRANSPORT"
        await self._pusher.abandon_batch(batch, OUTCOME_UNKNOWN if delivery.unknown_outcome_ranges else reason)
        return True

    async def _pipeline_batches(self, batch: PushBatch, reply: Message) -> None:
        """While batches are full, reconcile each one concurrently with the request for the next."""
        pusher = self._pusher
        next_batch = await pusher.pin_next_batch(batch)
        while next_batch is not None and await pusher.prepare_to_send(next_batch):
            result, later_batch = await self._send_and_reconcile(batch, reply, next_batch)
            if isinstance(result, RefusedRequestError):  # `drain` resends it and finds the failing entry.
                return await pusher.unpin(next_batch)
            if isinstance(result, Exception):
                raise result
            if result is None:
                return None
            batch, reply, next_batch = next_batch, result, later_batch
        return await pusher.reconcile(batch, reply)

    async def _send_and_reconcile(
        self, batch: PushBatch, reply: Message, next_batch: PushBatch
    ) -> tuple[Message | Exception | None, PushBatch | None]:
        """Send `next_batch` while reconciling `batch`, which completes even if the request fails.

        Return the request's reply or exception, and the pinned batch after `next_batch`.
        """
        result: Message | Exception | None = None
        request_finished = anyio.Event()

        async def send() -> None:
            nonlocal result
            try:
                result = await self._pusher.send(next_batch.with_reply_watermark(reply))
            except Exception as error:
                result = error
            request_finished.set()

        async with run_in_background(send):
            await anyio.sleep(_RECONCILE_DELAY_SECONDS)
            await self._pusher.reconcile(batch, reply)
            later_batch = None if isinstance(result, Exception) else await self._pusher.pin_next_batch(next_batch)
            await request_finished.wait()
        return result, later_batch
