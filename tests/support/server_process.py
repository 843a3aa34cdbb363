"""A real server process for the client's tests, and a loopback proxy that drops requests and responses."""

import secrets
import socket
import threading
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx
import pytest

from feltdb_async import open_db
from feltdb_async.http import Keys
from feltdb_async.http.server.runner import HttpServer
from feltdb_async.work.waiting import run_in_background
from tests.support.processes import Programs, Worker
from tests.support.proxy import Proxy, shut_down_sockets
from tests.support.waiting import wait_until


class Server:
    def __init__(self, programs, key_directory):
        self._programs, self._key_directory = programs, key_directory
        self.port = 0
        self.start()
        self.token = self.request("create_key")

    def start(self, **stores):
        self._worker = Worker(self._programs.start("serve_stores", self._key_directory, self.port))
        self.request = self._worker.request
        self.port = self._worker.receive()
        for name, target in stores.items():
            self.request("serve", name, str(target))
        self.request("start")

    def kill(self):
        self._worker.process.kill()
        self._worker.process.wait()

    @contextmanager
    def new_store(self):
        self.request("serve", name := secrets.token_hex(8), "memory://")
        yield name
        self.request("close", name)

    def url(self, name, proxy=None):
        return f"http://127.0.0.1:{(proxy or self).port}/{name}"

    def open(self, name, proxy=None, **options):
        return open_db(self.url(name, proxy), token=self.token, **options)


class TaskServer:
    """The server of `feltdb serve`, running as a task of the test's own asyncio loop."""

    def __init__(self, host, port, token):
        self.host, self.port, self.token = host, port, token
        self.url = f"http://127.0.0.1:{port}"

    def connect(self, token=None, **options):
        return open_db(self.url, token=token or self.token, **options)

    def create_http_client(self, token=None):
        headers = {"authorization": f"Bearer {token or self.token}"}
        return httpx.AsyncClient(base_url=self.url, headers=headers, trust_env=False, verify=False, timeout=30)


@asynccontextmanager
async def serve_in_task(db, sync=None, tls_cert=None, tls_key=None):
    """Serve `db` on a free loopback port, and yield a `TaskServer` with an admin token."""
    token, host = await Keys(db).create("tester", ["admin"]), HttpServer(db, tls_cert, tls_key, False, sync)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with run_in_background(lambda: host.serve([listener])):
            yield TaskServer(host, listener.getsockname()[1], token)
            host.should_exit = True
            await wait_until(lambda: listener.fileno() < 0 and not host.server_state.connections)


class ServerFixtures:
    """Fixtures, for a class of tests to inherit."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        with Programs() as programs:
            yield Server(programs, tmp_path_factory.mktemp("keys"))

    @pytest.fixture
    def store(self, server):
        with server.new_store() as name:
            yield name

    @pytest.fixture
    def proxy(self, server):
        with LossyProxy(server.port) as proxy:
            yield proxy


class LossyProxy(Proxy):
    """Applies the next of `planned_faults` to each write request.

    A fault is "request" or "response" to drop the request or the response, or a function that returns one of those.
    """

    def __init__(self, server_port):
        super().__init__(server_port)
        self.planned_faults = iter(())
        self.watched = b"/v1/batch HTTP"
        self.writes = 0
        self.lost = 0
        self._fault_lock = threading.Lock()

    def _forward_requests(self, client, server, drop_response):
        with suppress(OSError):
            while data := client.recv(1 << 20):
                if self.watched in data:
                    with self._fault_lock:
                        fault = next(self.planned_faults, None)
                        fault = fault() if callable(fault) else fault
                        self.writes += 1
                        self.lost += fault is not None
                    if fault == "request":
                        break
                    if fault == "response":
                        drop_response.set()
                server.sendall(data)
        shut_down_sockets(client, server)

    def _forward_responses(self, client, server, drop_response):
        with suppress(OSError):
            while (data := server.recv(1 << 20)) and not drop_response.is_set():
                client.sendall(data)
        shut_down_sockets(client, server)
