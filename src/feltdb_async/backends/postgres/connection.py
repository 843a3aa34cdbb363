"""One libpq connection that many tasks share, on asyncio or trio.

psycopg's async API runs only on asyncio, so this module drives its libpq layer in pipeline mode, with anyio's socket
waits. A request is a list of statements. The task that holds the lock sends every queued request as one pipeline,
which costs one round trip, and distributes the results.

Invariants:

- Requests run in the order in which they were queued.
- At most one pipeline is in flight. A transaction pooler may reassign the server connection when a pipeline ends, which
  would split a second one that is partly sent.
- All progress is stored on the connection, so a task can be cancelled at any point and the next one continues.
- Any failure closes the connection, so there is never a failed transaction or a partly read response to recover from.
"""

import os
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

import anyio
import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from feltdb_async.backends.fork import ForkLayer, register_fork_handlers
from feltdb_async.backends.postgres.errors import ConnectionLostError, StatementError
from feltdb_async.backends.postgres.wire import Statement

_BINARY: Final = 1
_LOCK_TIMEOUT: Final = "55P03"
_BEGIN: Final = Statement(b"BEGIN ISOLATION LEVEL READ COMMITTED", ())

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


@dataclass(slots=True)
class _Request:
    statements: Sequence[Statement]
    results: list[PGresult] = field(default_factory=list)
    """The results of the statements that return rows."""
    is_done: bool = False
    failure: Exception | None = None


class Connection:
    def __init__(self, pgconn: PGconn, response_timeout: float, requires_writable: bool) -> None:
        """With `requires_writable`, the connection is lost as soon as its server reports that it is read-only."""
        self.closed = False
        self.is_direct = False
        """Whether every transaction runs in the same server session. Only then may that session hold state."""
        self.begin: Sequence[Statement] = (_BEGIN,)
        """The statements that start a transaction."""
        self._pgconn = pgconn
        self._response_timeout = response_timeout
        self._requires_writable = requires_writable
        self._lock = anyio.Lock(fast_acquire=True)
        self._queued: list[_Request] = []
        self._in_flight: list[_Request] = []
        self._result_owners: deque[_Request] = deque()
        """For each result that is still due, its request."""
        self._prepared_names: dict[bytes, bytes] = {}
        # libpq calls the handler through the PGconn, so a bound method would make a reference cycle.
        self._replication_warnings = replication_warnings = list[str]()
        pgconn.notice_handler = lambda notice: replication_warnings.extend(_get_replication_warning(notice))
        _connections.add(self)

    @property
    def handshake_pid(self) -> int:
        """The process id that the peer sent at login. A pooler sends one of its own."""
        return self._pgconn.backend_pid

    async def establish(self) -> None:
        pgconn, state = self._pgconn, int(pq.PollingStatus.WRITING)
        while state != pq.PollingStatus.OK:
            if state == pq.PollingStatus.FAILED or pgconn.status == pq.ConnStatus.BAD:
                raise ConnectionLostError(_to_one_line(pgconn.error_message))
            await (anyio.wait_readable if state == pq.PollingStatus.READING else anyio.wait_writable)(pgconn.socket)
            state = pgconn.connect_poll()
        pgconn.nonblocking = 1
        pgconn.enter_pipeline_mode()

    def enqueue(self, *statements: Statement) -> _Request:
        """Queue statements without waiting. They are sent with the next request that a task waits for."""
        request = _Request(statements)
        self._queued.append(request)
        return request

    async def run(self, *statements: Statement) -> list[PGresult]:
        """Run the statements, and return the results of those that return rows."""
        request = self.enqueue(*statements)
        async with self._lock:
            try:
                await self._run_until_done(request)
            except (psycopg.OperationalError, anyio.ClosedResourceError, OSError) as error:
                self._fail(ConnectionLostError(_to_one_line(str(error).encode())))
        if not request.is_done:
            raise request.failure or ConnectionLostError("the connection was lost")
        return request.results

    async def wait_for_notification(self) -> None:
        """Wait for a `NOTIFY`, on a connection that does nothing else."""
        async with self._lock:
            try:
                while True:
                    self._pgconn.consume_input()
                    if list(iter(self._pgconn.notifies, None)):
                        return
                    await anyio.wait_readable(self._pgconn.socket)
            except (psycopg.OperationalError, anyio.ClosedResourceError) as error:
                self.close()
                raise ConnectionLostError(_to_one_line(str(error).encode())) from None

    def disown(self) -> None:
        """In a forked child, drop the socket. Its copy would keep a dead parent's session and write lock alive."""
        if not self.closed:
            self.closed = True
            with suppress(psycopg.OperationalError, OSError), open(os.devnull, "rb") as null_file:
                os.dup2(null_file.fileno(), self._pgconn.socket, inheritable=False)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._lock.locked():
                with suppress(psycopg.OperationalError):
                    anyio.notify_closing(self._pgconn.socket)
            self._pgconn.finish()

    async def _run_until_done(self, request: _Request) -> None:
        while not (request.is_done or self.closed):
            if not self._in_flight:
                self._send_queued_requests()
            is_sending = self._pgconn.flush()
            # Sending can also read, so the response may have arrived already.
            self._distribute_results()
            if self.closed or not self._in_flight:
                continue
            with anyio.move_on_after(self._response_timeout) as timeout:
                await (_wait_until_readable_or_writable if is_sending else anyio.wait_readable)(self._pgconn.socket)
            if timeout.cancelled_caught:
                self._fail(ConnectionLostError(f"the server did not respond within {self._response_timeout:g} s"))
                return
            self._pgconn.consume_input()
            self._distribute_results()

    def _send_queued_requests(self) -> None:
        pgconn = self._pgconn
        self._in_flight, self._queued = self._queued, []
        for request in self._in_flight:
            for sql, values in request.statements:
                self._result_owners.append(request)
                formats = [_BINARY] * len(values) if values else None
                if values is None or not self.is_direct:
                    pgconn.send_query_params(sql, values, param_formats=formats, result_format=_BINARY)
                    continue
                name = self._prepared_names.get(sql)
                if name is None:
                    name = self._prepared_names[sql] = b"s%d" % len(self._prepared_names)
                    self._result_owners.append(request)
                    pgconn.send_prepare(name, sql)
                pgconn.send_query_prepared(name, values, formats, _BINARY)
        pgconn.pipeline_sync()

    def _distribute_results(self) -> None:
        pgconn = self._pgconn
        while self._in_flight and not self.closed and not pgconn.is_busy():
            result = pgconn.get_result()
            if result is None:
                if pgconn.status == pq.ConnStatus.BAD:
                    self._fail(ConnectionLostError(_to_one_line(pgconn.error_message)))
            elif result.status == pq.ExecStatus.TUPLES_OK:
                self._result_owners.popleft().results.append(result)
            elif result.status == pq.ExecStatus.COMMAND_OK:
                self._result_owners.popleft()
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                self._finish_pipeline()
            else:
                self._fail(_build_error(result))

    def _finish_pipeline(self) -> None:
        if self._replication_warnings:
            self._fail(ConnectionLostError(self._replication_warnings[0]))
        elif self._requires_writable and self._pgconn.parameter_status(b"default_transaction_read_only") == b"on":
            self._fail(ConnectionLostError("the server has become read-only"))
        else:
            for request in self._in_flight:
                request.is_done = True
            self._in_flight = []

    def _fail(self, failure: Exception) -> None:
        """Close the connection. Requests other than the failed one report a lost connection, and may be retried."""
        if pending := self._result_owners or self._in_flight:
            pending[0].failure = failure
        self.close()


async def _wait_until_readable_or_writable(socket: int) -> None:
    """A server that cannot send its results stops reading, so a sender has to read as well."""

    async def wait(wait_until_ready: Callable[[int], Awaitable[None]]) -> None:
        with suppress(anyio.ClosedResourceError):
            await wait_until_ready(socket)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait, anyio.wait_readable)
        tasks.start_soon(wait, anyio.wait_writable)


def _get_replication_warning(notice: PGresult) -> list[str]:
    """A commit whose wait for a synchronous standby is cancelled succeeds, and only this warning tells."""
    if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) != b"SyncRepWaitForLSN":
        return []
    return [_to_one_line(notice.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"")]


def _build_error(result: PGresult) -> Exception:
    diagnostic = pq.DiagnosticField
    message = _to_one_line(result.error_field(diagnostic.MESSAGE_PRIMARY) or result.error_message)
    sqlstate = (result.error_field(diagnostic.SQLSTATE) or b"").decode()
    # A FATAL error ends the session, and can come after a commit. A lock timeout is worth another attempt. A pooler
    # reports the loss of its server connection in the class 08.
    is_fatal = result.error_field(diagnostic.SEVERITY_NONLOCALIZED) != b"ERROR"
    if is_fatal or sqlstate == _LOCK_TIMEOUT or sqlstate.startswith("08"):
        return ConnectionLostError(message)
    return StatementError(f"{message} (SQLSTATE {sqlstate})", sqlstate)


def _to_one_line(message: bytes) -> str:
    return " ".join(message.decode(errors="replace").split())


def _disown_sockets() -> None:
    for connection in _connections:
        connection.disown()


register_fork_handlers(ForkLayer.BACKEND, after_in_child=_disown_sockets)
