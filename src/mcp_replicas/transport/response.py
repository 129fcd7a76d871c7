"""Writing an HTTP response: whole, or as a stream of server-sent events (SSE)."""

import asyncio

from starlette.types import Send

from .. import metrics
from . import jsonrpc
from .jsonrpc import Headers, Refusal
from .request import Accepts

RETRY_MS = 500

_STREAM_HEADERS = ((b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no"))
# Legs pass no middleware, so middleware that compressed the start of a response would spoil the rest.
_NOT_COMPRESSED = (b"content-encoding", b"identity")


async def respond(
    send: Send, status: int, body: bytes = b"", headers: Headers = (), media_type: bytes = b"application/json"
) -> None:
    head = [(b"content-length", b"%d" % len(body)), *headers]
    if body:
        head.append((b"content-type", media_type))
    await send({"type": "http.response.start", "status": status, "headers": head})
    await send({"type": "http.response.body", "body": body})


async def refuse(send: Send, refusal: Refusal) -> None:
    metrics.refusals.labels(refusal.status).inc()
    body = jsonrpc.response(refusal.request_id, jsonrpc.error_member(refusal.error))
    await respond(send, refusal.status, body, refusal.headers)


def sse_event(payload: bytes, event_id: str = "") -> bytes:
    head = b"id: %b\n" % event_id.encode() if event_id else b""
    return b"%bevent: message\ndata: %b\n\n" % (head, payload)


def priming_event(event_id: str, version: str) -> bytes:
    """Gives the client a place to resume from. Older clients fail on an event without data."""
    return b"id: %b\nretry: %d\ndata:\n\n" % (event_id.encode(), RETRY_MS) if version >= "2025-11-25" else b""


class ResponseWriter:
    """This writes one response, and sends nothing for as long as it can: until then nginx can still move the call.

    The first `write` or `heartbeat` begins a stream with status 200. Without one, `finish` sends plain JSON.
    What is written once `is_open` is false is dropped.
    """

    __slots__ = ("_lock", "_send", "accepts", "headers", "is_open")

    def __init__(self, send: Send, accepts: Accepts) -> None:
        self.accepts = accepts
        self.headers: Headers = ()
        self.is_open = True
        self._send = send
        self._lock: asyncio.Lock | None = None  # made by the first write

    @property
    def has_begun(self) -> bool:
        return self._lock is not None

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        """Waits while the reader is slow, so nothing piles up."""
        if not self.is_open:
            return
        self.is_open = not is_last
        is_first = self._lock is None
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:
            if is_first:
                media_type = b"text/event-stream" if self.accepts.sse else b"application/json"
                headers = [(b"content-type", media_type), *_STREAM_HEADERS, *self.headers]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def heartbeat(self) -> None:
        if not (self._lock and self._lock.locked()):
            await self.write(b": ping\n\n" if self.accepts.sse else b" ")

    async def hand_over(self, ticket: tuple[bytes, bytes], first_event: bytes) -> None:
        """Sends the head, and leaves the body to nginx. That looks for a ticket only under these two media types."""
        media_type = b"text/event-stream" if self.accepts.sse else b"application/json; streamed=1"
        if self.is_open:
            self.is_open = False
            body = first_event or (b": ping\n\n" if self.accepts.sse else b" ")
            await respond(self._send, 200, body, [ticket, _NOT_COMPRESSED, *_STREAM_HEADERS, *self.headers], media_type)

    async def finish_stream(self, events: bytes) -> None:
        """Sends a whole stream at once."""
        if self.is_open:
            self.is_open = False
            await respond(self._send, 200, events, [_STREAM_HEADERS[0], *self.headers], b"text/event-stream")

    async def finish(self, status: int, body: bytes, event_id: str = "") -> None:
        if self._lock is not None or (status == 200 and not self.accepts.json):
            await self.write(sse_event(body, event_id) if self.accepts.sse else body, is_last=True)
        elif self.is_open:
            self.is_open = False
            await respond(self._send, status, body, self.headers)
