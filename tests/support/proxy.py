"""A loopback proxy in front of a test's own PostgreSQL server, which can drop requests and responses."""

import socket
import threading
from contextlib import suppress

FAULT_MARKER = "proxy fault marker"
"""A fault applies to the request that contains this marker, so tests put it in the value that they write."""


class Proxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._threads = []
        self.at_next_commit = None
        """One of "drop_request", "drop_response", "truncate_request", "half_open" and "server_outage"."""
        self.fault_injected = threading.Event()
        self.rejects_connections = False
        self.discards_requests = False
        self.requests = []
        """What clients sent, as (connection, bytes)."""

    def __enter__(self):
        self._start(self._accept)
        return self

    def __exit__(self, *_):
        listener, self._listener = self._listener, None
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._threads[0].join()
        self.drop_connections()
        for thread in self._threads:
            thread.join()
        for endpoint in (listener, *self._sockets):
            endpoint.close()

    def drop_connections(self):
        shut_down_sockets(*self._sockets)

    def _start(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()

    def _accept(self):
        while listener := self._listener:
            client, _ = listener.accept()
            self._sockets.append(client)
            if self.rejects_connections:
                shut_down_sockets(client)
                continue
            try:
                self._sockets.append(server := socket.create_connection(("127.0.0.1", self._server_port)))
            except ConnectionError:
                shut_down_sockets(client)
                continue
            for endpoint in (client, server):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            drop_response = threading.Event()
            self._start(self._forward_requests, client, server, drop_response)
            self._start(self._forward_responses, client, server, drop_response)

    def _forward_requests(self, client, server, drop_response):
        with suppress(OSError):
            while data := client.recv(1 << 20):
                self.requests.append((client, data))
                if (fault := self.at_next_commit) and FAULT_MARKER.encode() in data:
                    self.at_next_commit = None
                    self.fault_injected.set()
                    if fault == "drop_request":
                        break
                    if fault in ("truncate_request", "half_open"):
                        # The server does not see the client disconnect.
                        server.sendall(data[: -10 if fault == "truncate_request" else 0])
                        return shut_down_sockets(client)
                    self.rejects_connections = fault == "server_outage"
                    drop_response.set()
                if not self.discards_requests:
                    server.sendall(data)
        return shut_down_sockets(client, server)

    def _forward_responses(self, client, server, drop_response):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                if not drop_response.is_set():
                    client.sendall(data)
                elif b"COMMIT" in data:
                    break
        shut_down_sockets(client, server)


def shut_down_sockets(*endpoints):
    for endpoint in endpoints:
        with suppress(OSError):
            endpoint.shutdown(socket.SHUT_RDWR)
