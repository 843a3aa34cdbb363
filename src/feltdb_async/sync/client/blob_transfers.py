"""Uploads and downloads a client's blobs, and releases those that are no longer needed.

Invariant: a blob that the server may lack is freed only after this client has replaced it in its row, or after the
application has dismissed a journal entry that references it.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final

import anyio

from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.errors import ConditionalConflictError, ForbiddenError, NotFoundError
from feltdb_async.sync.blob_references import CLIENT_BLOB_REFERENCES, BlobReferences, Cell, parse_cell
from feltdb_async.sync.client.attachment_links import LINKS, UPLOAD_REQUIRED
from feltdb_async.sync.client.events import SyncEvent
from feltdb_async.sync.client.ids import build_mutation
from feltdb_async.sync.client.journals import record_rejection
from feltdb_async.sync.client.session import SyncSession
from feltdb_async.sync.client.state import REJECTIONS, STATE, ClientState, get_pending_name
from feltdb_async.sync.errors import LocalSyncError, RemoteError
from feltdb_async.sync.tables import Table
from feltdb_async.work.waiting import shield_release

_LINKS_PER_COMMIT: Final = 100


@dataclass(frozen=True, slots=True)
class PendingUpload:
    """An attachment that the server does not have yet."""

    table: str
    pk: str
    column: str
    hash: str
    attempts: int
    error: str | None
    """The error message of the last failed attempt."""


class BlobTransfers:
    def __init__(self, session: SyncSession) -> None:
        self._db = session.db
        self._remote: Any = session.remote
        self._session = session
        self._references = BlobReferences(session.db, CLIENT_BLOB_REFERENCES)
        self._links = session.db.collection(LINKS)
        self._upload_lock = anyio.Lock()

    async def list_pending(self) -> list[PendingUpload]:
        """Return the attachments that await upload."""
        await self.resolve_links()
        return [
            PendingUpload(*parse_cell(reference), reference["hash"], reference["attempts"], reference["error"])
            async for record in self._references.records.iterate({"unsent": True})
            if not (reference := record.value).get("waived") or await self._references.is_referenced(reference)
        ]

    async def upload_pending(self, on_error: Callable[[str, str], None]) -> None:
        """Attempt each upload once. A failure is recorded, passed to `on_error`, and does not stop the others."""
        async with self._upload_lock:
            await self._schedule_probes()
            for upload in await self.list_pending():
                cell = Cell(upload.table, upload.pk, upload.column)
                # The reference is read before the outbox, so that a later write to the row changes its version.
                record = await self._references.records.get(cell.make_reference_id(upload.hash))
                if record is None or await self._is_queued(cell):
                    continue
                try:
                    await self._upload(cell, record.value)
                except Exception as error:
                    message = str(error) or repr(error)
                    await self._record_failure(record, error, message)
                    on_error(getattr(error, "code", "REMOTE"), f"The upload of {cell} failed: {message}")
                else:
                    await self._update_if_unchanged(record, unsent=False, error=None)
            await self._references.release_unreferenced(self._references.records.iterate(), self._should_retain)

    async def _upload(self, cell: Cell, reference: Value) -> None:
        if reference.get("probe"):
            with suppress(NotFoundError):
                async with self.open_download(cell, reference["hash"]) as chunks:
                    await anext(chunks, None)
                    return
        async with self._limit_stalls(cell) as scope:
            chunks = _DeadlineExtendingIterator(
                self._references.content.stream(reference["hash"]), scope, self._session.timeout
            )
            await self._remote.upload(*cell, reference["hash"], chunks)

    @asynccontextmanager
    async def open_download(self, cell: Cell, hash: str) -> AsyncIterator[AsyncIterator[bytes]]:
        chunks = self._remote.download(*cell, hash)
        try:
            async with self._limit_stalls(cell) as scope:
                yield _DeadlineExtendingIterator(chunks, scope, self._session.timeout)
        finally:
            if close := getattr(chunks, "aclose", None):
                with shield_release():
                    await close()

    @asynccontextmanager
    async def _limit_stalls(self, cell: Cell) -> AsyncIterator[anyio.CancelScope]:
        """Wrap a transfer, which fails with `RemoteError` at the deadline of the scope."""
        with anyio.move_on_after(self._session.timeout) as scope:
            async with self._session.expect_state_user(await self._session.read_state()):
                yield scope
        if scope.cancelled_caught:
            raise RemoteError(f"No bytes of {cell} were transferred within timeout={self._session.timeout:g} s.")

    async def _record_failure(self, record: Record[Value], error: Exception, message: str) -> None:
        """Journal an upload that can no longer succeed. Any other is retried by the next sync."""
        if isinstance(error, NotFoundError | ForbiddenError) and not await self._references.is_referenced(record.value):
            await self._session.commit(_UploadRejection(record, error.code), 0)
        else:
            await self._update_if_unchanged(record, attempts=record.value["attempts"] + 1, error=message, waived=False)

    async def _update_if_unchanged(self, record: Record[Value], **fields: object) -> None:
        with suppress(NotFoundError, ConditionalConflictError):
            await self._references.records.update(record.id, fields, expected_version=record.version)

    async def resolve_links(self) -> None:
        """Convert each link to a reference if its blob is stored locally, and otherwise remove it."""

        async def resolve_page(tx: ReadingTransaction) -> None:
            for link in (await tx.query(self._links, limit=_LINKS_PER_COMMIT)).records:
                cell, hash = parse_cell(link.value), link.value["hash"]
                fields = {field: value for field, value in link.value.items() if field not in cell.make_reference(hash)}
                with suppress(NotFoundError):
                    await self._references.add_stored_reference(tx, cell, hash, **fields)
                tx.delete(self._links, link.id)

        while (await self._links.query(limit=1)).records:
            await self._db.transact(resolve_page)

    async def _schedule_probes(self) -> None:
        """After a server restore, check every blob that the server was known to have."""
        if not (initial_state := await self._session.read_state()).needs_upload_check:
            return
        async for record in self._references.records.iterate():
            if not record.value.get("unsent") and record.value["table"] in initial_state.tables:
                waived = record.value.get("waived", False)
                await self._references.update(record.id, **UPLOAD_REQUIRED | {"probe": True, "waived": waived})

        def finish_check(context: ProcedureContext, state: ClientState) -> None:
            if state.pull_generation == initial_state.pull_generation:
                state.needs_upload_check = False

        await self._session.update_state(finish_check)

    async def _should_retain(self, tx: ReadingTransaction, reference: Value) -> bool:
        """Return whether to retain a reference whose row no longer has its hash."""
        if reference.get("unsent") and not reference.get("waived"):
            return True
        # A queued write may be rejected, and the row would then reference this blob again.
        if (queued := await tx.get(*get_pending_name((reference["table"], reference["pk"])))) and queued.value["count"]:
            return True
        # Until the next pull has ended, and its probes are scheduled, the server may turn out to have lost the blob.
        state_record = await tx.get(*STATE)
        assert state_record is not None
        state = ClientState.from_value(state_record.value)
        if state.displaced_count or state.needs_upload_check or reference["table"] in state.rollback_reasons:
            return True
        rejections = await tx.get_many(REJECTIONS, reference.get("rejections", ()))
        if any(rejection and not rejection.value["dismissed"] for rejection in rejections):
            return True
        return await tx.count(self._links, {"hash": reference["hash"]}) > 0

    async def require_no_pending(self, table: str | None = None) -> None:
        """Raise `LocalSyncError` if `table`, or any table, has a pending upload."""
        if count := sum(table in (None, upload.table) for upload in await self.list_pending()):
            advice = "Sync first." if table else "Sync first, or pass discard_outbox=True."
            raise LocalSyncError(f"{count:,} attachments are not uploaded. {advice}")

    async def release_all(self) -> None:
        """Release every blob after a reset, which has deleted all rows."""
        await self.resolve_links()
        await self._references.release_unreferenced(self._references.records.iterate())

    async def _is_queued(self, cell: Cell) -> bool:
        collection, id = get_pending_name((cell.table, cell.pk))
        record = await self._db.collection(collection).get(id)
        return record is not None and bool(record.value["count"])


class _UploadRejection:
    """A commit procedure that journals the blob of a reference, unless the reference has changed since it was read."""

    def __init__(self, record: Record[Value], reason: str) -> None:
        self._record = record
        self._reason = reason
        self.events: list[SyncEvent] = []

    def __call__(self, context: ProcedureContext) -> ReadPlan[None]:
        self.events, reference = [], self._record.value
        yield from context.load([name := (CLIENT_BLOB_REFERENCES, self._record.id)])
        if (stored := context.get_pending_write(name).before) is not None and stored[0] == self._record.version:
            mutation = build_mutation(
                (reference["table"], reference["pk"]), "update", {reference["column"]: reference["hash"]}
            )
            tables = {reference["table"]: Table(reference["table"], attachments=(reference["column"],))}
            self.events.append(
                (yield from record_rejection(context, tables, mutation, "UPLOAD_REJECTED", self._reason))
            )


class _DeadlineExtendingIterator(AsyncIterator[bytes]):
    """Extends the deadline of `scope` for each chunk, so that the timeout limits a stall, not the whole transfer."""

    def __init__(self, chunks: AsyncIterator[bytes], scope: anyio.CancelScope, timeout: float) -> None:
        self._chunks = chunks
        self._scope = scope
        self._timeout = timeout

    async def __anext__(self) -> bytes:
        self._scope.deadline = anyio.current_time() + self._timeout
        return await anext(self._chunks)
