"""A small HTTP/1.1 client that sends each request exactly once.

The history needs to know whether a request left and whether its answer began, which general clients hide.
It uses plain sockets, so it is cooperative inside Locust and blocking elsewhere.
"""

import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
URL_PUNCTUATION = "/%:@!$&'()*+,;=?"
SHORTEST_SECRET = 4
DRAIN_SECONDS = 0.1


class NotSent(Exception):
    """No connection could be made, so the server saw nothing."""


class Endpoint:
    """Where requests go, and the headers that all of them carry. Raises ValueError for unusable input."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None, ca_file: Path | str | None = None) -> None:
        parts = urlsplit(url)
        if parts.username is not None:
            raise ValueError("the URL holds credentials; pass an Authorization header instead")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL must look like http://host:port/mcp")
        self.address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
        self.target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), URL_PUNCTUATION)
        self.tls = trust(ca_file) if parts.scheme == "https" else None
        self.headers = {"host": parts.netloc, "user-agent": "mcp-replicas-loadtest"}
        self._secrets: list[str] = []
        for name, value in (headers or {}).items():
            if not (HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
                raise ValueError("a header's name or value holds a character that HTTP does not allow")
            self.headers[name.lower()] = value
            self._secrets += [word for word in (value, *value.split()[1:]) if len(word) >= SHORTEST_SECRET]

    def redact(self, text: str) -> str:
        """Remove the caller's header values, which a server may echo in an error."""
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


def trust(ca_file: Path | str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"the CA file {ca_file} is unusable ({error})") from error


def public_url(url: str) -> str:
    """The URL without its query, where some servers take a key."""
    return urlsplit(url)._replace(query="", fragment="").geturl()


def seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class Response:
    """One answer, read as it arrives. Reading raises TimeoutError past the deadline, and OSError when cut."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._sock = sock
        self._deadline = deadline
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
            self._deadline = time.monotonic() + DRAIN_SECONDS
            with suppress(OSError):
                self.read()
        return self._complete and self._keep_alive

    def _receive(self) -> None:
        self._sock.settimeout(seconds_until(self._deadline))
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


class Connection:
    """A kept-alive connection. One found dead is replaced before a request is sent, never after."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sock: socket.socket | None = None
        self._last: Response | None = None

    def send(self, method: str, headers: Mapping[str, str], body: bytes, deadline: float) -> Response:
        sock = self._reuse() or self._connect(deadline)
        self._last = None
        lines = "".join(f"{name}: {value}\r\n" for name, value in {**self._endpoint.headers, **headers}.items())
        head = f"{method} {self._endpoint.target} HTTP/1.1\r\n{lines}content-length: {len(body)}\r\n\r\n"
        sock.settimeout(seconds_until(deadline))
        sock.sendall(head.encode("latin-1") + body)
        self._last = Response(sock, deadline)
        return self._last

    def close(self) -> None:
        if self._sock:
            self._sock.close()
        self._sock = self._last = None

    def _reuse(self) -> socket.socket | None:
        if not (self._sock and self._last and self._last.drain() and is_idle(self._sock)):
            self.close()
        return self._sock

    def _connect(self, deadline: float) -> socket.socket:
        endpoint = self._endpoint
        try:
            self._sock = socket.create_connection(endpoint.address, seconds_until(deadline))
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.tls:
                self._sock = endpoint.tls.wrap_socket(self._sock, server_hostname=endpoint.address[0])
        except OSError as error:
            raise NotSent(str(error) or "timed out") from error
        return self._sock


def is_idle(sock: socket.socket) -> bool:
    """A live connection has nothing to read between requests; a closed one reads as its end."""
    sock.settimeout(0)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False
