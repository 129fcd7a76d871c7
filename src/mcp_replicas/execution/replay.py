"""Keeps an attempt that follows another from making a different history."""

import asyncio
import contextlib
from collections.abc import Awaitable
from pathlib import Path
from time import time
from typing import Any

from ..outcomes import OutcomeUnknown, Unavailable
from ..redis.client import Link, Script
from ..redis.commands import unawaited
from .attempt import Call
from .journal import Reads, decode_reads, is_write

# How long a new step waits for the tool's other tasks to repeat the recorded writes.
CATCH_UP_SECONDS = 3.0

TOO_LATE = "this attempt is older than the records of repeats (a frozen replica, or clocks that disagree)"
SUPERSEDED = "another attempt at this call has taken over"
DIVERGED = "an earlier attempt at this call made other writes. A replayable tool must write the same each time"
NOT_KEPT = "a value that an earlier attempt read was not kept (MCP_REPLICAS_RESULT_BYTES, MCP_REPLICAS_RECORD_BYTES)"
_TIE = "To tie a thread to its call, use a ThreadPoolExecutor or contextvars.copy_context().run"
_UNTRACKED = f"a thread that was tied to no call wrote during an earlier attempt, so the call is not run again. {_TIE}"


class Replays:
    """Starts the replays of one worker, and knows which of its running calls could be replayed elsewhere."""

    def __init__(self, link: Link) -> None:
        def script(name: str) -> Script:
            return link.script(Path(__file__).with_name(f"{name}.lua").read_text(), keys=1, when_full=True)

        self.link = link
        self.take_over, self.close, self._mark_untracked = script("take_over"), script("close"), script("untracked")
        self.entry = link.script("return redis.call('HGET', KEYS[1], ARGV[1])", keys=1, lane="bulk")
        # Each with the answer to its mark, once it is being marked as untracked.
        self._may_be_replayed: dict[Call, asyncio.Future[Any] | None] = {}

    def of(self, call: Call) -> "Replay | None":
        """None for a first attempt. The first use starts the replay."""
        if call.replay is None and call.was_tried and call.is_journaled:
            call.replay = Replay(self, call)
        return call.replay

    def add(self, call: Call) -> None:
        self._may_be_replayed[call] = None

    def remove(self, call: Call) -> None:
        self._may_be_replayed.pop(call, None)

    def remove_at_deadline(self, call: Call) -> None:
        """For a call that was cut short: work that it had handed to a thread may still be under way."""
        if call in self._may_be_replayed:
            asyncio.get_running_loop().call_later(call.deadline / 1000 - time(), self.remove, call)

    async def forbid(self) -> None:
        """Comes before a write by a thread of no call. It may be part of any, and a replay would make it again."""
        marks = {call: mark or self._mark(call) for call, mark in self._may_be_replayed.items()}
        if not marks:
            return
        self._may_be_replayed.update(marks)
        await asyncio.wait(marks.values())
        for call, mark in marks.items():
            if not mark.exception() and mark.result():
                self.remove(call)
            elif call in self._may_be_replayed:
                self._may_be_replayed[call] = None  # the next write asks again
        if not all(mark.result() for mark in marks.values()):
            raise OutcomeUnknown(f"this thread is tied to no call, and may be part of one that has moved. {_TIE}")

    def _mark(self, call: Call) -> "asyncio.Future[Any]":
        call.effects += 1
        replay = call.replay.name if call.replay else ""
        return self._mark_untracked(self.link.records + call.record, replay, call.deadline)


class Replay:
    """An attempt at a call that an earlier attempt may have run in part.

    It first takes over the call's record, after which earlier attempts can make no new write. It may then repeat
    the recorded steps in any order, but may take no new step until it has repeated every recorded write. A replay
    that breaks this rule has diverged: it makes no more writes, and its outcome is unknown, whatever the tool returns.
    """

    def __init__(self, scripts: Replays, call: Call) -> None:
        self.name = scripts.link.token()
        self._scripts = scripts
        self._record = scripts.link.records + call.record
        self._was_closed = False
        self._writes: set[str] = set()
        self.reads: Reads = {}
        self._writes_to_repeat: set[str] = set()
        self._caught_up = asyncio.Event()
        self._failure: str | None = None
        self._taking_over = asyncio.create_task(self._take_over(call.deadline))
        unawaited(self._taking_over)

    async def _take_over(self, deadline: int) -> None:
        match await self._ask(self._scripts.take_over(self._record, self.name, deadline)):
            case [state, fields, batches]:
                self._was_closed = state == b"closed"
                self._writes = {name for name in map(bytes.decode, fields) if is_write(name)}
                self._writes_to_repeat = set(self._writes)
                await self._load_reads(batches)
                if not self._writes_to_repeat:
                    self._caught_up.set()
            case [b"untracked"]:
                self.fail(_UNTRACKED)
            case _:
                self.fail(TOO_LATE)

    async def _load_reads(self, batches: int) -> None:
        asked = [self._scripts.entry(self._record, f"reads {number}") for number in range(1, batches + 1)]
        for batch in await self._ask(asyncio.gather(*asked)):
            if not batch:  # dropped for lack of room
                raise self.fail(NOT_KEPT)
            self.reads |= decode_reads(batch)

    async def begin(self) -> None:
        """Waits until it has taken over. Raises if it may not go on."""
        await asyncio.shield(self._taking_over)
        if self._failure:
            raise OutcomeUnknown(self._failure)

    async def has(self, step: str) -> bool:
        """Whether the read or write named `step` is recorded."""
        await self.begin()
        return step in self._writes or step in self.reads

    async def before(self, step: str) -> bool:
        """Waits until `step` may be taken. Returns whether it is recorded."""
        if await self.has(step):
            return True
        if not self._caught_up.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._caught_up.wait(), CATCH_UP_SECONDS)
            if self._failure or not self._caught_up.is_set():
                raise self.fail(DIVERGED)
        return False

    def repeated(self, write: str) -> None:
        self._writes_to_repeat.discard(write)
        if not self._writes_to_repeat:
            self._caught_up.set()

    def fail(self, cause: str) -> OutcomeUnknown:
        """Ends the replay, and returns the error to raise. The first cause stands."""
        self._failure = self._failure or cause
        self._caught_up.set()
        return OutcomeUnknown(self._failure)

    async def close(self) -> None:
        """Raises unless this attempt's answer accounts for every write that the call has made or will make."""
        await self.begin()
        if self._writes_to_repeat:
            raise self.fail(DIVERGED)
        if not self._was_closed and not await self._ask(self._scripts.close(self._record, self.name)):
            raise self.fail(SUPERSEDED)

    async def _ask(self, answer: Awaitable[Any]) -> Any:
        try:
            return await answer
        except Unavailable as failure:
            raise self.fail(f"{failure.cause}, and an earlier attempt may have taken effect") from None
