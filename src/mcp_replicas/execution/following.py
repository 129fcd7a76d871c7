"""Following a call: waiting, on any worker, for what its owner sends and for how it ends.

This one mechanism serves nginx's legs, a client that resumes with `Last-Event-ID`, and an attempt that finds its call
claimed, such as a repeat under an idempotency key.
"""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple, Self

from .log import CallLogs, Entry, Place, Tail

# After Redis comes back, live workers need a moment to show themselves again.
SILENCE_SECONDS = 1.5
_FIRST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.25

_NOT_KEPT = "the call ran, but its result was not kept (MCP_REPLICAS_RESULT_BYTES, MCP_REPLICAS_RECORD_BYTES)"
OWNER_DIED = (
    "the worker that ran this call died or gave it up, or the call is no longer kept (MCP_REPLICAS_RECORD_SECONDS)"
)


class Logged(NamedTuple):
    """The call has ended with this JSON-RPC response, which ends at `offset` in its log."""

    response: bytes
    offset: int


class Stored(NamedTuple):
    """The call has ended, and its record has this result."""

    result: bytes


class NoResult(NamedTuple):
    """No result will come from `owner`, which another attempt may now replace. `cause` is for the client."""

    owner: bytes
    cause: str = OWNER_DIED
    has_started: bool = True
    is_final: bool = False  # the call has ended under an idempotency key, and a repeat does not run it again

    def allows_another_run(self, *, may_rerun: bool) -> bool:
        return not self.has_started or (may_rerun and not self.is_final)


class Dismissed(NamedTuple):
    """This follower is not needed. If the client has left, or has the result already, the response `is_over` too."""

    is_over: bool


Ending = Logged | Stored | NoResult | Dismissed


class Follower:
    """A follower reads a call's events after an offset, in order, until the call ends. Enter it before use.

    It can be asked again after `NoResult`, and then follows whichever attempt has taken the call over.
    """

    def __init__(self, logs: CallLogs, place: Place, after: int = 0) -> None:
        self._logs = logs
        self._place = place
        self._name = logs.new_name()
        self._after = after
        self._pieces: list[Entry] = []
        self._wait = 0.0
        self._poll = _FIRST_POLL_SECONDS
        self._silent_since: float | None = None
        self._is_woken = False
        self._sleep: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._logs.sleepers[self._name] = self._wake
        return self

    def __exit__(self, *_: object) -> None:
        del self._logs.sleepers[self._name]

    async def next(self) -> tuple[Sequence[Entry], Ending | None]:
        """Waits for events or an ending. Asking says that the earlier events have been passed on. May raise
        `Unavailable`, and can then be asked again."""
        while True:
            await self._sleep_unless_woken()
            silent_since, self._silent_since = self._silent_since, None  # a read that fails proves nothing
            asked_at = monotonic()
            tail = await self._logs.read(self._place, self._name, self._after)
            if tail.state == "silent":
                is_prompt = monotonic() - asked_at < SILENCE_SECONDS / 2  # or Redis may have been away meanwhile
                self._silent_since = silent_since if silent_since and is_prompt else monotonic()
            ending = self._take_result(tail) or self._ending_of(tail)
            self._after = max((self._after, *(entries[-1].offset for entries in (tail.events, tail.pieces) if entries)))
            self._wait = 0 if ending else self._time_to_next_read(tail)
            if tail.events or ending:
                return tail.events, ending

    def _take_result(self, tail: Tail) -> Logged | NoResult | None:
        if self._pieces and self._pieces[0].start != tail.result_from:  # their writer has been replaced
            self._pieces = []
        for piece in tail.pieces:
            if piece.start != (self._pieces[-1].offset if self._pieces else tail.result_from):
                return NoResult(tail.detail, _NOT_KEPT)
            self._pieces.append(piece)
            if piece.kind == "result":
                pieces, self._pieces = self._pieces, []
                return Logged(b"".join(piece.payload for piece in pieces), piece.offset)
        return None

    def _ending_of(self, tail: Tail) -> Ending | None:
        match tail.state:
            case "finished" if not tail.pieces:
                has_result = not self._pieces and tail.result_from is not None and self._after > tail.result_from
                is_resumed = self._place.role == "resumes"
                return Dismissed(is_over=True) if has_result and is_resumed else NoResult(tail.detail, _NOT_KEPT)
            case "stored":
                return Stored(tail.detail)
            case "not kept":
                return NoResult(tail.detail, _NOT_KEPT, is_final=self._place.record != self._place.call_id)
            case "abandoned":
                return NoResult(tail.detail)
            case "released":
                return NoResult(b"", has_started=False)
            case "silent" if self._silent_since and monotonic() > self._silent_since + SILENCE_SECONDS:
                self._silent_since = None
                return NoResult(tail.detail)
            case "replaced" | "left":
                return Dismissed(is_over=tail.state == "left")
        return None

    def _time_to_next_read(self, tail: Tail) -> float:
        if tail.pieces and tail.state == "finished":
            return 0
        if tail.wait is not None:
            return tail.wait
        self._poll = min(self._poll * 1.5, _LONGEST_POLL_SECONDS)
        return self._poll

    def _wake(self) -> None:
        self._is_woken = True
        if self._sleep and not self._sleep.done():
            self._sleep.set_result(None)

    async def _sleep_unless_woken(self) -> None:
        if self._wait and not self._is_woken:
            loop = asyncio.get_running_loop()
            self._sleep, timer = loop.create_future(), loop.call_later(self._wait, self._wake)
            try:
                await self._sleep
            finally:
                timer.cancel()
        self._is_woken = False
