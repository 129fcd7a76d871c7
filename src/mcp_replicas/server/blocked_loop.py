"""Warns when a worker's event loop has been blocked, and names the tool that did it.

A thread looks at the loop five times a second, so a call pays nothing for it. While the GIL is held, that thread cannot
run either. Afterwards, Linux's scheduler counts tell what happened: a thread that waits for the GIL wakes every 5 ms,
and one that is frozen, is asleep or holds the GIL does not. Without those counts, a held GIL goes unreported.
"""

import asyncio
import contextlib
import ctypes
import gc
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import dataclass
from time import monotonic, sleep
from types import FrameType
from typing import NamedTuple

from ..execution.attempt import current_attempt
from ..hosts.thread_pools import latest_jobs
from .main_thread_timer import MainThreadTimer

logger = logging.getLogger(__name__)

WARN_SECONDS = 1.0
REPEAT_SECONDS = 60  # until a tool is named again, unless it blocks for twice as long
_INTERVAL = 0.2
_LATE_SECONDS = 2 * _INTERVAL  # between two looks
_MOMENT = 0.05  # for the GIL's holder to run on after it has let other threads in

_ON_LOOP = "Make it a plain `def`, or move the work to a thread or process"
_WITH_GIL = "It held the GIL, so a thread does not help: move the work to a process"

_libc = ctypes.PyDLL(None)  # unlike `os`, this keeps the GIL, so that no thread moves while it is looked at


class _Usage(NamedTuple):
    """This is how long a thread has run, how long it has waited for a core, and how often it has got one."""

    running: float = 0
    starved: float = 0
    turns: int = 0

    @classmethod
    def of(cls, thread_id: int | None) -> "_Usage":
        text = ctypes.create_string_buffer(80)
        file = _libc.open(f"/proc/self/task/{thread_id}/schedstat".encode(), os.O_RDONLY | os.O_CLOEXEC)
        if file >= 0:
            _libc.read(file, text, ctypes.c_size_t(len(text) - 1))
            _libc.close(file)
        running, starved, turns = map(int, text.value.split() or (0, 0, 0))
        return cls(running / 1e9, starved / 1e9, turns)

    def since(self, earlier: "_Usage") -> "_Usage":
        return _Usage(self.running - earlier.running, self.starved - earlier.starved, self.turns - earlier.turns)


class _Work(NamedTuple):
    """This is what a thread is doing. Outside a call, it has no `call_id` and no `tool`."""

    call_id: str | None = None
    tool: str | None = None
    place: str | None = None


class _Sample(NamedTuple):
    """This is one look at the loop's thread, at the threads that run calls, and at the watching thread itself."""

    time: float
    ticks: int
    usage: dict[threading.Thread, _Usage]
    work: dict[threading.Thread, _Work]


@dataclass
class _Block:
    """This is a time in which one piece of work kept the loop from running. `own_seconds` leaves out the time in which
    the process was frozen or waited for a core."""

    work: _Work
    advice: str = _ON_LOOP
    seconds: float = 0
    own_seconds: float = 0


class BlockedLoopWatcher:
    """This logs a warning after each block of the event loop that it is made in, while `watching` is entered.

    A block that is about to reach `stuck_seconds` is logged before it ends. `name_of` gives a running call's tool.
    """

    def __init__(self, name_of: Callable[[str], str | None], stuck_seconds: int) -> None:
        self._name_of = name_of
        self._stuck_seconds = stuck_seconds
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._loop_thread_id = threading.get_native_id()  # after a fork, the thread's `native_id` is its parent's
        self._thread = threading.Thread(target=self._watch, name="blocked-loop-watcher", daemon=True)
        self._timer = MainThreadTimer(self._note_own_work)
        self._own_work: _Work | None = None
        self._is_watching = True
        self._ticks = 0
        self._sampled_at = self._noted_at = monotonic()
        self._block = _Block(_Work())
        self._warned: dict[str | None, tuple[float, float]] = {}  # by tool: when, and of how many seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._tick()
        self._thread.start()
        try:
            yield
        finally:
            self._is_watching = False
            self._timer.set(0)

    def _tick(self) -> None:
        self._ticks += 1
        if self._is_watching:
            self._loop.call_later(_INTERVAL / 2, self._tick)

    def _watch(self) -> None:
        earlier = self._sample()
        while self._is_watching:
            sleep(_INTERVAL)
            with contextlib.suppress(RuntimeError):  # another thread has changed what was being read
                later = self._sample()
                self._judge(earlier, later)
                earlier = later

    def _note_own_work(self, frame: FrameType | None) -> None:
        """The loop's thread does this as a blocking function returns. It may move on before the watcher looks."""
        if threading.current_thread() is self._loop_thread:
            attempt = current_attempt.get()
            place = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" if frame else None
            self._own_work, self._noted_at = self._work(attempt.call_id if attempt else None, place), monotonic()

    def _sample(self) -> _Sample:
        time, ticks, jobs = monotonic(), self._ticks, dict(latest_jobs)
        due = self._sampled_at + _LATE_SECONDS
        own_work = None if self._noted_at < due < time else self._own_work  # from before the GIL was held
        work = {self._loop_thread: own_work or self._work(_call_of(asyncio.current_task(self._loop)))}
        if time > due:  # only then can another thread have held the GIL
            # The holder may have got the GIL back, and ended its job, before this thread's turn.
            work |= {thread: self._work(job.call_id) for thread, job in jobs.items() if job.ended_at > time - _MOMENT}
        self._sampled_at, self._own_work = time, None
        self._timer.set(_LATE_SECONDS if self._is_watching else 0)
        usage = {thread: _Usage.of(thread.native_id) for thread in (*jobs, self._thread)}
        return _Sample(time, ticks, usage | {self._loop_thread: _Usage.of(self._loop_thread_id)}, work)

    def _work(self, call_id: str | None, place: str | None = None) -> _Work:
        return _Work(call_id, self._name_of(call_id) if call_id else None, place)

    def _judge(self, earlier: _Sample, later: _Sample) -> None:
        """Puts the time between two samples down to one piece of work."""
        seconds, has_ticked = later.time - earlier.time, later.ticks != earlier.ticks
        used = {thread: usage.since(earlier.usage.get(thread, _Usage())) for thread, usage in later.usage.items()}
        waits = used.pop(self._thread).turns
        was_gil_held = seconds > _LATE_SECONDS and waits * sys.getswitchinterval() > seconds / 4
        thread = self._gil_holder(later, used, seconds, waits) if was_gil_held else self._loop_thread
        work = later.work[thread] if thread else _Work()
        block = self._block
        if block.work.call_id == work.call_id and work.place:
            block.work = work
        if has_ticked or block.work.call_id != work.call_id:
            self._warn_after(block)
            self._block = block = _Block(work)
        before = block.seconds
        block.seconds += seconds
        block.own_seconds += seconds if was_gil_held else min(seconds, _INTERVAL)
        block.own_seconds -= used[thread].starved if thread else max(usage.starved for usage in used.values())
        if was_gil_held:
            block.advice = _WITH_GIL
        elif before < WARN_SECONDS <= block.seconds:
            self._timer.set(_MOMENT)  # to learn the place
        elif before < self._stuck_seconds - 2 <= block.seconds and block.own_seconds > WARN_SECONDS:
            self._warn(block, f"and still does, so its worker will be replaced at {self._stuck_seconds} s")

    def _gil_holder(
        self, sample: _Sample, used: dict[threading.Thread, _Usage], seconds: float, waits: int
    ) -> threading.Thread | None:
        """It has computed or slept, without waiting for the GIL, and it runs on now. None if that is not one thread."""
        loop = used[self._loop_thread]
        if loop.running > seconds / 4 + _INTERVAL / 2 or loop.turns < waits / 2:
            return self._loop_thread
        sleep(_MOMENT)
        suspects = [
            thread
            for thread in sample.work.keys() - {self._loop_thread}
            if used[thread].running > seconds / 4 or used[thread].turns < waits / 10
            if latest_jobs[thread].ended_at < math.inf or _Usage.of(thread.native_id) != sample.usage[thread]
        ]
        return suspects[0] if len(suspects) == 1 else None

    def _warn_after(self, block: _Block) -> None:
        warned_at, seconds = self._warned.get(block.work.tool, (-math.inf, 0))
        is_news = monotonic() > warned_at + REPEAT_SECONDS or block.seconds > 2 * seconds
        if block.own_seconds > WARN_SECONDS and is_news:
            self._warned[block.work.tool] = monotonic(), block.seconds
            self._warn(block, "and the worker's other calls had to wait")

    def _warn(self, block: _Block, effect: str) -> None:
        (call_id, tool, place), seconds = block.work, round(block.seconds, 1)
        fields = {"tool": tool, "seconds": seconds, "request_id": call_id, "place": place}
        who = f"A call to {tool!r}" if tool else "Something"
        extra = {name: value for name, value in fields.items() if value}
        logger.warning("%s blocked the event loop for %s s, %s. %s.", who, seconds, effect, block.advice, extra=extra)


def _call_of(task: "asyncio.Task[object] | None") -> str | None:
    """A task has `get_context` only from Python 3.12."""
    contexts = [part for part in gc.get_referents(task) if isinstance(part, Context)]
    attempt = contexts[0].get(current_attempt) if contexts else None
    return attempt.call_id if attempt else None
