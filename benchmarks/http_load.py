"""A load generator: `python -m benchmarks.http_load PORT CONNECTIONS WARM_UP SECONDS PATH TOKEN`.

Each keep-alive connection has one request in flight. Plain sockets and a prebuilt request keep the
generator far cheaper than the server, which an HTTP client library would not be.
"""

import json
import re
import selectors
import socket
import sys
from time import perf_counter, process_time

from benchmarks.records import make_record, make_record_id

FIRST_ID = make_record_id(0)
BODY = json.dumps(make_record(FIRST_ID))
# Ids are of one length, so replacing the id leaves Content-Length right.
REQUEST_TAIL = f"Content-Type: application/json\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}"
BODY_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")
STALL_SECONDS = 30


def is_complete(response: bytes) -> bool:
    head, blank_line, body = response.partition(b"\r\n\r\n")
    length = BODY_LENGTH.search(head)
    return bool(blank_line) and len(body) >= (int(length[1]) if length else 0)


class Generator:
    def __init__(self, port: int, connections: int, path: str, token: str) -> None:
        authorization = token and f"Authorization: Bearer {token}\r\n"
        self.head = f"PUT {path}/", f" HTTP/1.1\r\nHost: localhost\r\n{authorization}"
        self.sent = 0
        self.selector = selectors.DefaultSelector()
        self.connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(connections)]
        for connection in self.connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.selector.register(connection, selectors.EVENT_READ)

    def measure_rate(self, seconds: float) -> float:
        """Return the responses per second. Those still pending at the deadline are awaited, but not counted."""
        deadline = perf_counter() + seconds
        for connection in self.connections:
            self.send(connection)
        response_count, active_count = 0, len(self.connections)
        while active_count:
            ready = self.selector.select(STALL_SECONDS)
            if not ready:
                sys.exit(f"The server sent no response for {STALL_SECONDS} seconds.")
            for key, _ in ready:
                self.receive(key.fileobj)
                if perf_counter() > deadline:
                    active_count -= 1
                else:
                    response_count += 1
                    self.send(key.fileobj)
        return response_count / seconds

    def send(self, connection: socket.socket) -> None:
        id = make_record_id(self.sent)
        connection.sendall((id.join(self.head) + REQUEST_TAIL.replace(FIRST_ID, id)).encode())
        self.sent += 1

    def receive(self, connection: socket.socket) -> None:
        response = b""
        while not is_complete(response):
            if not (chunk := connection.recv(4096)):
                sys.exit("The server closed a connection.")
            response += chunk
        if not response.startswith(b"HTTP/1.1 20"):
            sys.exit(f"The server rejected a write: {response!r}")


def main(port: str, connections: str, warm_up_seconds: str, seconds: str, path: str, token: str) -> None:
    generator = Generator(int(port), int(connections), path, token)
    generator.measure_rate(float(warm_up_seconds))
    started, cpu_before = perf_counter(), process_time()
    per_second = generator.measure_rate(float(seconds))
    core_share = (process_time() - cpu_before) / (perf_counter() - started)
    print(json.dumps({"per_second": per_second, "sent": generator.sent, "core_share": core_share}))


if __name__ == "__main__":
    main(*sys.argv[1:])
