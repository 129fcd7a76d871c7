"""Load at a fixed rate, which wrk cannot give. Latency runs from when a call was due, so a stall hides nothing."""

import select
import socket
import time
from contextlib import ExitStack

from httptools import HttpResponseParser

from .requests import CheckFailed, Request
from .wrk import LAST_ANSWER_SECONDS

CONNECTIONS = 128


class Line:
    """A connection with at most one call on it."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._parser = HttpResponseParser(self)
        self.fileno = sock.fileno

    def send(self, data: bytes, due: float) -> None:
        self.due, self._body, self._is_complete = due, b"", False
        self._sock.sendall(data)

    def receive(self) -> tuple[int, bytes] | None:
        if not (data := self._sock.recv(65536)):
            raise CheckFailed("a connection was closed before its answer")
        self._parser.feed_data(data)
        return (self._parser.get_status_code(), self._body) if self._is_complete else None

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._is_complete = True


def latencies(port: int, request: Request, rate: float, seconds: float) -> list[float]:
    data, total, sent = request.as_http(port), max(2, round(rate * seconds)), 0
    busy: list[Line] = []
    found: list[float] = []
    with ExitStack() as stack:
        idle = [Line(stack.enter_context(socket.create_connection(("127.0.0.1", port)))) for _ in range(CONNECTIONS)]
        start = time.perf_counter()
        while len(found) < total:
            due = start + sent / rate
            can_send = sent < total and bool(idle)
            if can_send and time.perf_counter() >= due:
                busy.append(idle.pop())
                busy[-1].send(data, due)
                sent += 1
                continue
            # select, because the timeouts of epoll and asyncio are whole milliseconds.
            wait = max(0, due - time.perf_counter()) if can_send else LAST_ANSWER_SECONDS
            ready = select.select(busy, (), (), wait)[0]
            if not (ready or can_send):
                raise CheckFailed(f"{len(busy)} calls were never answered")
            for line in ready:
                if answer := line.receive():
                    found.append(time.perf_counter() - line.due)
                    request.verify(*answer)
                    busy.remove(line)
                    idle.append(line)
    return found
