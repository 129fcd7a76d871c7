"""An HTTP response that stays uncommitted as long as it can: until a byte is sent, nginx can still fail over."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.types import Receive, Send

from .wire import Accepts, Headers, respond

RETRY_MS = 500

_STREAM_HEADERS = ((b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no"))
_tasks: set["asyncio.Task[None]"] = set()


def spawn(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


def frame(payload: bytes, event_id: str = "") -> bytes:
    head = b"id: %b\n" % event_id.encode() if event_id else b""
    return b"%bevent: message\ndata: %b\n\n" % (head, payload)


def priming_frame(event_id: str, version: str) -> bytes:
    """Gives the client a place to resume from. Older clients fail on an event without data."""
    return b"id: %b\nretry: %d\ndata:\n\n" % (event_id.encode(), RETRY_MS) if version >= "2025-11-25" else b""


class Reply:
    __slots__ = ("_send", "_writing", "accepts", "headers", "is_open")

    def __init__(self, send: Send, accepts: Accepts) -> None:
        self.accepts = accepts
        self.headers: Headers = ()
        self.is_open = True
        self._send = send
        self._writing: asyncio.Lock | None = None

    @property
    def has_begun(self) -> bool:
        return self._writing is not None

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        """Commits to a stream. Waits while the reader is slow, so nothing piles up."""
        if not self.is_open:
            return
        self.is_open = not is_last
        is_first = self._writing is None
        self._writing = self._writing or asyncio.Lock()
        async with self._writing:
            if is_first:
                media_type = b"text/event-stream" if self.accepts.sse else b"application/json"
                headers = [(b"content-type", media_type), *_STREAM_HEADERS, *self.headers]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def heartbeat(self) -> None:
        if not (self._writing and self._writing.locked()):
            await self.write(b": ping\n\n" if self.accepts.sse else b" ")

    async def finish(self, status: int, body: bytes, event_id: str = "") -> None:
        if self._writing is not None or (status == 200 and not self.accepts.json):
            await self.write(frame(body, event_id) if self.accepts.sse else body, is_last=True)
        elif self.is_open:
            self.is_open = False
            await respond(self._send, status, body, self.headers)


class Pulse:
    """Calls `beat` every `interval`."""

    __slots__ = ("_beat", "_interval", "_timer")

    def __init__(self, interval: float, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._interval = interval
        self._timer = asyncio.get_running_loop().call_later(interval, self._tick)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)
        self._beat()

    def stop(self) -> None:
        self._timer.cancel()


class Vigil(Pulse):
    """Also calls `gone` as soon as the client leaves."""

    __slots__ = ("_watching",)

    def __init__(self, receive: Receive, interval: float, beat: Callable[[], None], gone: Callable[[], None]) -> None:
        super().__init__(interval, beat)
        self._watching = asyncio.create_task(_wait_for_disconnect(receive, gone))

    def stop(self) -> None:
        super().stop()
        self._watching.cancel()


async def _wait_for_disconnect(receive: Receive, gone: Callable[[], None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    gone()
