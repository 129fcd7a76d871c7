"""A small HTTP/1.1 client that sends each request exactly once.

The load test needs to know whether a request left and whether its answer began, which general clients hide.
It uses plain sockets, so it is cooperative inside Locust and blocking elsewhere.
"""

import functools
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from ...errors import SetupError
from .answers import CallError
from .target import Target

DRAIN_SECONDS = 0.1

_system_trust = functools.cache(ssl.create_default_context)


class NotSent(CallError):
    """No connection could be made, so the server saw nothing."""


def seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds


class HttpResponse:
    """One response, read as it arrives. Reading raises TimeoutError past the deadline, and OSError when cut."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._sock = sock
        self.deadline = deadline
        self._parser = HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._complete = False
        self._keep_alive = False
        while self.status < 200:
            self._receive()

    def chunks(self) -> Iterator[bytes]:
        while self._chunks or not self._complete:
            if self._chunks:
                yield self._chunks.pop(0)
            else:
                self._receive()

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def drain(self) -> bool:
        """Read what little is left, such as the end of a stream, and say whether the connection can be used again."""
        if not self._complete:
            self.deadline = time.monotonic() + DRAIN_SECONDS
            with suppress(OSError):
                self.read()
        return self._complete and self._keep_alive

    def _receive(self) -> None:
        self._sock.settimeout(seconds_until(self.deadline))
        if data := self._sock.recv(65536):
            try:
                self._parser.feed_data(data)
            except (HttpParserError, HttpParserUpgrade) as error:
                raise ConnectionError("the answer is not HTTP") from error
        elif self.status >= 200 and not self.headers.keys() & {"content-length", "transfer-encoding"}:
            self._complete = True
        else:
            raise ConnectionError("the server closed the connection")

    # httptools calls the rest.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._keep_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self._complete = self.status >= 200


class HttpConnection:
    """A kept-alive connection. One that is found dead is replaced before a request is sent, never after.

    `send` raises NotSent if the server saw nothing, and OSError if it may have. A deadline is a `time.monotonic()`.
    """

    def __init__(self, target: Target) -> None:
        if target.url.userinfo:
            raise SetupError("the URL holds credentials; pass an Authorization header instead")
        if not all(value.isascii() for value in target.headers.values()):
            raise SetupError("a header or the token holds a character that HTTP does not allow")
        self._target = target
        self._path = target.url.raw_path.decode()
        self._headers = {"host": target.host, "user-agent": "mcp-replicas-loadtest", **target.headers}
        self._sock: socket.socket | None = None
        self._last: HttpResponse | None = None

    def send(self, method: str, headers: Mapping[str, str], body: bytes, deadline: float) -> HttpResponse:
        sock = self._reuse() or self._connect(deadline)
        self._last = None
        lines = "".join(f"{name}: {value}\r\n" for name, value in {**self._headers, **headers}.items())
        head = f"{method} {self._path} HTTP/1.1\r\n{lines}content-length: {len(body)}\r\n\r\n"
        sock.settimeout(seconds_until(deadline))
        sock.sendall(head.encode("latin-1") + body)
        self._last = HttpResponse(sock, deadline)
        return self._last

    def close(self) -> None:
        if self._sock:
            self._sock.close()
        self._sock = self._last = None

    def _reuse(self) -> socket.socket | None:
        if not (self._sock and self._last and self._last.drain() and _is_idle(self._sock)):
            self.close()
        return self._sock

    def _connect(self, deadline: float) -> socket.socket:
        url = self._target.url
        host, is_tls = url.raw_host.decode(), url.scheme == "https"
        port = url.port or (443 if is_tls else 80)
        try:
            self._sock = socket.create_connection((host, port), seconds_until(deadline))
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if is_tls:
                self._sock = (self._target.tls or _system_trust()).wrap_socket(self._sock, server_hostname=host)
        except OSError as error:
            raise NotSent("failed", f"could not connect: {error}", hung=isinstance(error, TimeoutError)) from error
        return self._sock


def _is_idle(sock: socket.socket) -> bool:
    """A live connection has nothing to read between requests; a closed one reads as its end."""
    sock.settimeout(0)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False
