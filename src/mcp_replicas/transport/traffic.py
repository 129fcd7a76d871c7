"""What a worker is serving right now: admits it, finds it by session, and drains it."""

import asyncio
import contextvars
from time import monotonic
from typing import Any, Protocol

from mcp.shared.exceptions import MCPError
from mcp_types import RequestId

from ..execution.attempt import Call
from ..outcomes import OutcomeUnknown, Unavailable
from ..quota import Shares
from ..settings import Settings
from .wire import Refusal

# Most calls end within this time, and so never pay for a timer or a disconnect watch of their own.
WATCH_AFTER = 0.2
STICKY_QUIET = 2.0


class Stream(Protocol):
    caller: str

    def end(self) -> None:
        """Close cleanly. The client is expected to come back."""


class Running(Protocol):
    request_id: RequestId
    caller: str
    arrived_at: float  # here, by the monotonic clock
    born_at_ms: int  # at nginx, since the epoch

    @property
    def is_abandoned(self) -> bool: ...

    def watch(self) -> None: ...

    def cancel(self, error: MCPError) -> None: ...


class Reader(Protocol):
    def wake(self) -> None: ...


def try_later(call: Call, status: int, cause: str, seconds: int = 1) -> Refusal:
    error = call.verdict_on(Unavailable(cause))
    return Refusal(status, error.message, code=error.code, data=error.data, headers=[(b"retry-after", b"%d" % seconds)])


class Traffic:
    def __init__(self, settings: Settings) -> None:
        self.calls: Shares[Running] = Shares(settings.max_calls)
        self.streams: Shares[Stream] = Shares(settings.max_streams)
        self.unwatched: set[Running] = set()
        self.abandoned: dict[Running, None] = {}  # oldest first
        self.session_calls: dict[str, set[Running]] = {}
        self.readers: dict[str, dict[str, Reader]] = {}
        self.is_draining = False
        self._has_drained = False
        self._settings = settings
        self._timer: asyncio.TimerHandle | None = None
        self._admitted_at = 0.0

    def admit_call(self, call: Call, *, is_tied_here: bool) -> None:
        """`is_tied_here`: no other replica could serve it."""
        if self.is_draining:
            if self._has_drained or not is_tied_here:
                raise try_later(call, 503, "this replica is shutting down")
            self._admitted_at = monotonic()
        if not self.calls.has_room_for(call.caller) and not self._make_room(call.caller):
            raise try_later(call, 503, "too many calls are running (MCP_REPLICAS_MAX_CALLS)")

    def _make_room(self, caller: str) -> bool:
        """A caller that is over its share may only take the place of a call of its own."""
        for running in self.abandoned:
            if running.is_abandoned and (running.caller == caller or not self.calls.is_held_by(caller)):
                del self.abandoned[running]
                running.cancel(OutcomeUnknown("the call's question went unanswered, and its place was needed"))
                return True
        return False

    def admit_stream(self, call: Call) -> None:
        if self.is_draining:
            raise try_later(call, 503, "this replica is shutting down")
        if not self.streams.has_room_for(call.caller):
            raise try_later(call, 503, "too many streams are open (MCP_REPLICAS_MAX_STREAMS)")

    def watch_if_slow(self, running: Running) -> None:
        self.unwatched.add(running)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(WATCH_AFTER, self._watch, context=contextvars.Context())

    def _watch(self) -> None:
        self._timer = None
        while self.unwatched:
            self.unwatched.pop().watch()

    def on_wake(self, session_id: str, name: str) -> None:
        if reader := self.readers.get(session_id, {}).get(name):
            reader.wake()

    def on_end(self, session_id: str, _: Any = None) -> None:
        for running in tuple(self.session_calls.get(session_id, ())):
            running.cancel(OutcomeUnknown("the session ended while the call was running"))
        for reader in self.readers.get(session_id, {}).values():
            reader.wake()

    def wake_all(self) -> None:
        for readers in self.readers.values():
            for reader in readers.values():
                reader.wake()

    async def drain(self, *, has_tied_sessions: bool) -> None:
        """Ends streams at once, and gives calls, and sessions that live here and are in use, the grace."""
        self.is_draining = True
        for stream in tuple(self.streams):
            stream.end()
        self._admitted_at = monotonic() if has_tied_sessions else -STICKY_QUIET
        deadline = monotonic() + self._settings.grace
        while (self.calls or monotonic() < self._admitted_at + STICKY_QUIET) and monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._has_drained = True
        for running in tuple(self.calls):
            running.cancel(OutcomeUnknown("the replica shut down before the call finished (MCP_REPLICAS_GRACE)"))
