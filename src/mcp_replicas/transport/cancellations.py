"""Matches `notifications/cancelled` to calls in sessions, in whatever order the two arrive."""

import asyncio
import contextlib
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

import anyio.lowlevel
from mcp.server.streamable_http import REQUEST_CANCELLED
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.exceptions import MCPError
from mcp_types import RequestId

from ..outcomes import OutcomeUnknown, Unavailable
from ..sessions.signals import Signals
from .admission import RunningCall
from .timers import spawn

REMEMBERED_SECONDS = 5.0
MAX_REMEMBERED = 20_000  # cancellations, and likewise finished calls
# How long to wait for another worker to say that a cancellation was meant for an earlier call with the same id.
HOLD_SECONDS = 1.0  # if the new call has not started yet
RUNNING_SECONDS = 0.1  # if it has
_POLL_SECONDS = 0.01


@dataclass(slots=True)
class _Cancellation:
    """This is a cancellation that a worker has heard. It is matched once the call that it was meant for is known."""

    heard_at: float  # by this process's monotonic clock
    stored_at_ms: float  # by Redis's clock
    is_matched: bool = False

    def came_after(self, call: RunningCall) -> bool:
        """Whether the call came first, both here and at nginx. Either alone can be late by its own delay."""
        return (call.was_tried or call.arrived_at < self.heard_at) and int(call.born_at * 1000) < self.stored_at_ms


class Cancellations:
    """This knows a worker's running calls by session, and stops those that are cancelled or whose session ends.

    Every worker hears each cancellation, and remembers it for a few seconds. It plainly stops the calls with its id
    that came before it. When a call with its id comes after it, there are two explanations:

        overtaken   the client sent call 7 and then cancel 7, on two connections, and they arrived the other way round
        reused      the client sent call 7, cancel 7, and then a new call 7

    A worker that is running a call 7, or lately finished one, tells the others that the cancellation is *matched*. Then
    the id was reused, and the new call runs. If no worker says so in time, the call was overtaken, and is stopped.
    """

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._calls: dict[str, set[RunningCall]] = {}
        self._heard: OrderedDict[int, _Cancellation] = OrderedDict()  # oldest first
        self._finished: set[int] = set()
        self._finished_earlier: set[int] = set()
        signals.handlers.update({"cancel": self._on_cancel, "cancel_matched": self._on_matched})

    async def add(self, session_id: str, call: RunningCall) -> None:
        """For a call that is about to start. If it has been cancelled already, this does not return."""
        self._calls.setdefault(session_id, set()).add(call)
        cancellation = self._heard.get(_key(session_id, call.request_id)) if self._heard else None
        if cancellation is None:
            return
        if not cancellation.came_after(call):
            if call.arrived_at > cancellation.heard_at + REMEMBERED_SECONDS:
                return
            if await self._turns_out_matched(cancellation, HOLD_SECONDS):
                return
        self._stop(session_id, call, cancellation)
        await anyio.lowlevel.checkpoint()

    def remove(self, session_id: str, call: RunningCall) -> None:
        calls = self._calls.get(session_id)
        if not calls:
            return
        calls.discard(call)
        if not calls:
            del self._calls[session_id]
        if len(self._finished) >= MAX_REMEMBERED:
            self._finished_earlier, self._finished = self._finished, set()
        self._finished.add(_key(session_id, call.request_id))

    def cancel_all(self, session_id: str) -> None:
        for call in tuple(self._calls.get(session_id, ())):
            call.cancel(OutcomeUnknown("the session ended while the call was running"))

    def _on_cancel(self, session_id: str, request_id: RequestId) -> None:
        key, cancellation = _key(session_id, request_id), _Cancellation(monotonic(), self._signals.stored_at_ms)
        self._remember(key, cancellation)
        if key in self._finished or key in self._finished_earlier:
            self._match(session_id, request_id, cancellation)
        for call in tuple(self._calls.get(session_id, ())):
            if _key(session_id, call.request_id) != key:
                continue
            if cancellation.came_after(call):
                self._stop(session_id, call, cancellation)
            else:  # this worker was late to hear of it
                spawn(self._stop_unless_matched(session_id, call, cancellation))

    def _on_matched(self, session_id: str, request_id: RequestId) -> None:
        cancellation = self._heard.get(_key(session_id, request_id))
        if cancellation:
            cancellation.is_matched = True

    def _remember(self, key: int, cancellation: _Cancellation) -> None:
        self._heard[key] = cancellation
        self._heard.move_to_end(key)
        if len(self._heard) > MAX_REMEMBERED:
            self._heard.popitem(last=False)

    async def _stop_unless_matched(self, session_id: str, call: RunningCall, cancellation: _Cancellation) -> None:
        is_matched = await self._turns_out_matched(cancellation, RUNNING_SECONDS)
        if not is_matched and call in self._calls.get(session_id, ()):
            self._stop(session_id, call, cancellation)

    async def _turns_out_matched(self, cancellation: _Cancellation, seconds: float) -> bool:
        deadline = cancellation.heard_at + (seconds if self._signals.has_other_workers else 0)
        while not cancellation.is_matched and monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return cancellation.is_matched

    def _stop(self, session_id: str, call: RunningCall, cancellation: _Cancellation) -> None:
        call.cancel(MCPError(REQUEST_CANCELLED, "Request cancelled"))
        self._match(session_id, call.request_id, cancellation)

    def _match(self, session_id: str, request_id: RequestId, cancellation: _Cancellation) -> None:
        if self._signals.has_other_workers and not cancellation.is_matched:
            spawn(self._announce_match(session_id, request_id))
        cancellation.is_matched = True

    async def _announce_match(self, session_id: str, request_id: RequestId) -> None:
        with contextlib.suppress(Unavailable):
            await self._signals.broadcast("cancel_matched", session_id, request_id)


def _key(session_id: str, request_id: RequestId) -> int:
    """Of one size, however long the id is. Python seeds the hash of text anew in each process."""
    return hash(f"{session_id} {coerce_request_id(request_id)}")
