"""Runs the application under uvicorn, for `feltdb serve`."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, cast

import uvicorn

from feltdb_async.api.database import Database
from feltdb_async.errors import InvalidRequestError
from feltdb_async.http.server import connections
from feltdb_async.http.server.app import create_app
from feltdb_async.http.server.connections import LimitedHttpProtocol
from feltdb_async.sync import SyncServer

_SHUTDOWN_TIMEOUT_SECONDS: Final = 3
_TICKS_PER_TIMEOUT_CHECK: Final = 5


class HttpServer(uvicorn.Server):
    def __init__(
        self, db: Database, tls_cert: str | None, tls_key: str | None, access_log: bool, sync: SyncServer | None = None
    ) -> None:
        self._app = create_app(db, sync=sync)
        config = uvicorn.Config(
            self._app,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
            access_log=access_log,
            log_level="info" if access_log else "warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidRequestError(f"The certificate and its key must be a matching PEM pair: {error}") from error
        super().__init__(config)

    @contextmanager
    def listen(self, host: str, port: int) -> Iterator[str]:
        """Bind the socket, install the signal handlers, and yield the URL. Connections queue until the server runs."""
        is_v6 = ":" in host
        try:
            self._listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
        except OSError as error:
            raise InvalidRequestError(f"Cannot listen on {host}:{port}: {error}. Change --host or --port.") from error
        # Connections inherit this. asyncio sets it only on sockets that it made itself.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # uvicorn re-raises the signal after it stops. The default handler would exit without closing the store.
        previous_handlers = {
            signal_number: signal.signal(signal_number, self.handle_exit)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            scheme, name = "https" if self.config.is_ssl else "http", f"[{host}]" if is_v6 else host
            yield f"{scheme}://{name}:{self._listener.getsockname()[1]}"
        finally:
            self._listener.close()
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Accept connections as uvicorn does, but with a timeout for the TLS handshake, which it cannot configure."""
        await super().startup(sockets=[])
        config = self.config
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                lambda: LimitedHttpProtocol(config, self.server_state, self.lifespan.state),
                sock=listener,
                backlog=config.backlog,
                ssl=config.ssl,
                ssl_handshake_timeout=connections.HEADER_TIMEOUT_SECONDS if config.ssl else None,
            )
            self.servers.append(server)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.service.end_waits()
        await super().shutdown(sockets)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_TIMEOUT_CHECK == 0:
            for connection in [*self.server_state.connections]:
                cast("LimitedHttpProtocol", connection).abort_if_stalled()
        return await super().on_tick(counter)
