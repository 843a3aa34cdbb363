"""The connection and state access that a client's operations share, and the request side of a pull."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Protocol

import anyio

from feltdb_async.api.database import Database
from feltdb_async.api.targets import Connector, resolve_target
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.errors import FeltDBError, InvalidRequestError
from feltdb_async.sync.client.events import EventProcedure, SyncEvent
from feltdb_async.sync.client.ids import is_generated_id
from feltdb_async.sync.client.pull import (
    PullProcedure,
    build_page,
    build_removal_pages,
    count_page_bytes,
    discard_staged_pages,
    require_reload,
)
from feltdb_async.sync.client.replica import explain_local_constraint_errors
from feltdb_async.sync.client.response_validation import check_pull_reply
from feltdb_async.sync.client.state import STATE, BlockReason, ClientState, list_bucket_values
from feltdb_async.sync.engine_access import run_in_commit
from feltdb_async.sync.errors import BucketUnsetError, IdentityChangedError, LocalSyncError, RemoteError
from feltdb_async.sync.protocol import Message, Remote
from feltdb_async.sync.tables import Table


class Transport(Remote, Protocol):
    """A remote that holds connections."""

    async def close(self) -> None: ...


def create_transport(url: str, options: dict[str, Any]) -> Transport:
    """Create the transport for `url` through its scheme's entry point. This makes no request."""
    target = resolve_target(url, options) if "://" in url else None
    if not isinstance(target, Connector):
        raise InvalidRequestError('remote must be a server URL, such as "https://host", or server.connect(user).')
    transport: Transport = target.sync_remote()
    return transport


class SyncSession:
    """The caller holds `lock` during each push, pull or reset."""

    def __init__(
        self,
        db: Database,
        remote: Remote,
        tables: dict[str, Table],
        emit: Callable[[Iterable[SyncEvent]], None],
        pull_limit: int | None,
        max_pull_bytes: int,
        timeout: float,
    ) -> None:
        self.lock = anyio.Lock()
        self.db = db
        self.remote = remote
        self.tables = tables
        self._emit = emit
        self._pull_limit = pull_limit
        self._max_pull_bytes = max_pull_bytes
        self.timeout = timeout

    async def read_state(self) -> ClientState:
        record = await self.db.collection(STATE[0]).get(STATE[1])
        assert record is not None
        return ClientState.from_value(record.value)

    async def update_state(self, update: Callable[[ProcedureContext, ClientState], None]) -> ClientState:
        """Commit the changes that `update` makes to the state, and return the new state."""
        state: ClientState | None = None

        def procedure(context: ProcedureContext) -> ReadPlan[None]:
            nonlocal state
            yield from context.load([STATE])
            update(context, state := ClientState.load(context))
            if state.to_value() != context.get(STATE):
                state.store(context)

        await run_in_commit(self.db, procedure)
        assert state is not None
        return state

    async def block(self, reason: BlockReason) -> None:
        def set_blocked(context: ProcedureContext, state: ClientState) -> None:
            # No row changes, so the generation is restored: a push that has its reply can still be reconciled.
            generation = state.pull_generation
            discard_staged_pages(context, state)
            state.pull_generation, state.block_reason = generation, reason

        await self.update_state(set_blocked)
        self._emit([SyncEvent("RESET_REQUIRED", reason=reason)])

    async def require_unblocked(self) -> ClientState | None:
        """Return the state, or None if the client is blocked. Block it if the remote's user differs from the stored
        one.
        """
        state, user = await self.read_state(), getattr(self.remote, "user", None)
        if state.block_reason:
            return None
        if user is not None and state.user is None:

            def set_user(context: ProcedureContext, current: ClientState) -> None:
                current.user = user

            return await self.update_state(set_user)

        if user is not None and user != state.user:
            await self.block("identity_changed")
            return None
        return state

    async def pull(self) -> bool:
        """Request and commit one page. Return whether there is more to pull."""
        if (state := await self.require_unblocked()) is None:
            return False
        request = self._build_pull_request(state)
        try:
            reply = await self.send_request(self.remote.pull, request, state)
        except IdentityChangedError:
            return False
        tables = self._get_synced_tables(state)
        signal, bodies = check_pull_reply(reply, tables)
        if signal == "RESET_REQUIRED":
            await self.block("reset_required")
            return False
        if signal == "CHECKPOINT_EXPIRED":
            await self._start_reload(state, reply["signal"])
            return True
        if (verdict_ttl_us := reply.get("verdict_ttl_us")) != state.verdict_ttl_us:

            def set_verdict_ttl(context: ProcedureContext, current: ClientState) -> None:
                current.verdict_ttl_us = verdict_ttl_us

            await self.update_state(set_verdict_ttl)
        pages = [build_page(reply, bodies)]
        has_changes = reply["has_more"] or reply["cursor"] != state.cursor or pages[0]["changes"]
        if not has_changes and not _awaits_pull(state):
            return False  # A poll without changes commits nothing.
        if state.staged_bytes + count_page_bytes(pages[0]) > self._max_pull_bytes:
            raise LocalSyncError(
                f"The pull exceeds max_pull_bytes={self._max_pull_bytes:,}, and none of it was applied. Select fewer "
                "buckets, or open the client with a larger max_pull_bytes to resume it."
            )
        if (state.needs_reload or state.unpulled_count) and not reply["has_more"]:
            pages += await build_removal_pages(self.db, tables, state, pages[0])
        await self.commit(
            PullProcedure(state, tables, pages, reply["cursor"], reply["has_more"]), sum(map(len, bodies))
        )
        new_state = await self.read_state()
        return bool(reply["has_more"] or new_state.cursor != reply["cursor"] or new_state.needs_reload)

    async def _start_reload(self, request_state: ClientState, signal: Message) -> None:
        def request_reload(context: ProcedureContext, state: ClientState) -> None:
            if state.pull_generation == request_state.pull_generation:
                require_reload(context, state, signal.get("reason"))
                if signal.get("store_changed"):  # A backup can lack a blob although it has every change to the rows.
                    state.needs_upload_check = True

        await self.update_state(request_reload)
        self._emit([SyncEvent("CHECKPOINT_EXPIRED", reason=signal.get("reason"))])

    async def wait_for_changes(self) -> None:
        """Return when the server may have changes. Wait forever if the client is blocked or the remote lacks `wait`."""
        state, wait = await self.read_state(), getattr(self.remote, "wait", None)
        if wait is None or state.block_reason:
            await anyio.sleep_forever()
        else:
            async with self.expect_state_user(state):
                await wait(self._build_pull_request(state))

    @asynccontextmanager
    async def expect_state_user(self, state: ClientState) -> AsyncIterator[None]:
        """Wrap a request to a remote that learns its user from replies. Another user's key blocks the client."""
        if expect_user := getattr(self.remote, "expect_user", None):
            expect_user(state.user)
        try:
            yield
        except IdentityChangedError:
            await self.block("identity_changed")
            raise
        except FeltDBError:
            if expect_user and state.user is None:
                await self.require_unblocked()
            raise
        if expect_user and state.user is None and await self.require_unblocked() is None:
            raise IdentityChangedError("The client was blocked while its first request was in progress.")

    async def send_request(
        self, send: Callable[[Message], Awaitable[Message]], request: Message, state: ClientState
    ) -> Message:
        async with self.expect_state_user(state):
            with anyio.move_on_after(self.timeout):
                return await send(request)
        raise RemoteError(f"The sync server did not reply within timeout={self.timeout:g} s.")

    def _get_synced_tables(self, state: ClientState) -> dict[str, Table]:
        """Return this client's tables, without those that another client on the store has released."""
        return {name: table for name, table in self.tables.items() if name in state.tables}

    def _build_pull_request(self, state: ClientState) -> Message:
        buckets, tables = [], self._get_synced_tables(state)
        for table in tables.values():
            if table.bucket is None:
                buckets.append({"table": table.name, "params": {}})
            elif table.bucket in state.buckets:
                values = list_bucket_values(state.buckets[table.bucket])
                buckets += [{"table": table.name, "params": {table.bucket: value}} for value in values]
            else:
                raise BucketUnsetError(f"The bucket {truncate_repr(table.bucket)} has no value. Call set_bucket first.")
        cursor = state.page_cursor or ("0" if state.needs_reload else state.cursor)
        request = {
            "buckets": buckets,
            "cursor": cursor,
            "schema_version": state.schema_version,
            "client_id": state.client_id,
        }
        if not tables.keys() <= state.rollback_reasons.keys():
            request |= _describe_history(state)
        return request if self._pull_limit is None else {**request, "limit": self._pull_limit}

    async def commit(self, procedure: EventProcedure, size: int) -> None:
        with explain_local_constraint_errors():
            await run_in_commit(self.db, procedure, size=size)
        self._emit(procedure.events)


def _awaits_pull(state: ClientState) -> bool:
    """Return whether `state` has anything that a completed pull clears."""
    return any(
        (
            state.staged_page_count,
            state.needs_reload,
            state.unconfirmed_rows,
            state.unpulled_count,
            state.displaced_count,
            state.applied_at_us,
        )
    )


def _describe_history(state: ClientState) -> Message:
    """Return the fields by which the server detects that it has lost changes which the request's cursor omits.

    They extend KizunaSync's pull request, and so are sent only for cursors and ids that this library made.
    """
    fields = {}
    if state.needs_reload and "@" in state.cursor:
        fields["previous_cursor"] = state.cursor
    if state.applied_at_us is not None and state.watermark and is_generated_id(state.watermark):
        fields["last_mutation_id"] = state.watermark
    return fields
