"""The parts that one worker process shares among its requests, and their background tasks."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count
from typing import Any

import anyio
from mcp.shared.subscriptions import ServerEvent

from .. import metrics
from ..execution.claims import Claims
from ..execution.replay import Replays
from ..hosts.sdk import Hosted
from ..hosts.thread_pools import carry_calls_into_pools
from ..outcomes import Unavailable
from ..redis.client import ATTEMPT_TIMEOUT, Link
from ..redis.subscriber import Mailbox
from ..sessions.changes import Changes, Position, RedisChanges
from ..sessions.memory import MemorySessions
from ..sessions.redis import RedisSessions
from ..sessions.session import Sessions
from ..sessions.signals import RedisSignals, Signals
from ..settings import Settings
from ..state import current
from ..state.backend import Backend
from ..state.redis import RedisBackend, RedisState
from ..transport.cancellations import Cancellations
from ..transport.questions import Questions
from ..transport.rate_limit import RateLimit
from ..transport.traffic import Traffic
from .request_state import KeyRing

CHORES_INTERVAL = 1.0


class _BusListeners:
    """The server's own listeners, such as its `subscriptions/listen` streams."""

    def __init__(self, deliver: Callable[[ServerEvent], None]) -> None:
        self._deliver = deliver

    def hear(self, position: Position, change: ServerEvent) -> None:
        self._deliver(change)

    def missed(self) -> None:
        """Each listen stream ends itself."""


class Worker:
    """Made inside the worker's event loop, so after any fork."""

    def __init__(self, hosted: Hosted, settings: Settings, ring: KeyRing) -> None:
        self.hosted = hosted
        self.settings = settings
        self.id = secrets.token_hex(8)
        self.names = map(f"{self.id}.{{}}".format, count())
        self.lifespan_state: Any = None
        self.traffic = Traffic(settings)
        self.new_cancel_scope = type(anyio.CancelScope())  # skips finding the async backend on each call
        self.ready = asyncio.Event()
        self.link: Link | None = None
        self.claims: Claims | None = None
        self.replays: Replays | None = None
        self.rate_limit: RateLimit | None = None
        self.sessions: Sessions | None = None
        self.signals = Signals(self.id)
        self.changes = Changes()
        self._ring = ring
        self._mailbox: Mailbox | None = None
        self._backend: Backend = current.memory
        if settings.uses_redis:
            self._use_redis()
        if settings.profile == "sticky":
            self.sessions = MemorySessions(settings, self.signals)
        self.questions = Questions(self.signals, self.names)
        traffic = self.traffic
        self.signals.handlers.update({"wake": traffic.on_wake, "end": traffic.on_end})
        self.cancellations = Cancellations(self.signals, traffic)
        self.metrics = metrics.CallMetrics(self._has_method, self._has_tool)
        if hosted.bus and hosted.has_own_bus:  # it already spans the replicas
            hosted.bus.subscribe(self.changes.hear)
        elif hosted.bus:
            self.changes.listeners.add(_BusListeners(hosted.divert_bus(self.changes.publish)))

    def _use_redis(self) -> None:
        settings = self.settings
        self.link = link = Link(settings)
        self._mailbox = mailbox = Mailbox(link, self.id)
        state = RedisState(link, settings)
        self._backend = RedisBackend(state)
        self.claims = Claims(link, settings)
        self.replays = state.replays
        if not self.hosted.has_own_bus:
            self.changes = RedisChanges(link, mailbox)
        if settings.rate_limit:
            self.rate_limit = RateLimit(link, settings.rate_limit)
        if settings.profile == "shared":
            self.signals = RedisSignals(self.id, link, mailbox)
            self.sessions = RedisSessions(settings, link, state)
            mailbox.signals.missed = self.traffic.wake_all

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Starts even if Redis is down: gunicorn would take a worker that fails to boot for a broken replica."""
        pump = asyncio.create_task(self.link.run()) if self.link else None
        jobs = [_repeat(chore) for chore in (self._keep_in_step, self._measure, self._sweep)]
        if self._mailbox:
            jobs += [self._mailbox.be_present(), self._mailbox.run()]
        tasks = [asyncio.create_task(job) for job in jobs]
        current.settle(current.Home(self._backend))
        carry_calls_into_pools()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ready.wait(), ATTEMPT_TIMEOUT)
            yield
        finally:
            current.settle(None)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self.link and pump:
                await self.link.flush()
                pump.cancel()
                await asyncio.wait([pump])

    async def wait_until_ready(self) -> None:
        try:
            await asyncio.wait_for(self.ready.wait(), self.settings.redis_timeout)
        except TimeoutError:
            raise Unavailable("this replica has not reached Redis yet") from None

    async def drain(self) -> None:
        await self.traffic.drain(
            has_tied_sessions=isinstance(self.sessions, MemorySessions) and self.sessions.count > 0
        )

    async def obstacle(self) -> str | None:
        """Why this worker should get no traffic."""
        if self.traffic.is_draining:
            return "shutting down"
        if self.link and not (self.ready.is_set() and await self.link.ping()):
            return f"Redis is unavailable: {self.link.fault or 'no answer'}"
        return None

    async def _keep_in_step(self) -> None:
        if self.link and self._mailbox:
            await self._ring.agree(self.link)
            await self._mailbox.following.wait()
            await self.changes.report_losses()
        self.ready.set()

    async def _measure(self) -> None:
        metrics.running.set(len(self.traffic.calls))
        metrics.streams.set(len(self.traffic.streams))
        metrics.redis_up.set(self.link is not None and self.link.fault is None)

    async def _sweep(self) -> None:
        if self.sessions:
            metrics.sessions.set(await self.sessions.sweep())

    def _has_method(self, method: str) -> bool:
        return method == "initialize" or self.hosted.kernel.get_request_handler(method) is not None

    def _has_tool(self, name: str) -> bool:
        lookup = self.hosted.kernel.get_tool_input_schema
        with contextlib.suppress(Exception):  # the user's lookup may raise for a name that it does not know
            return lookup is not None and lookup(name) is not None
        return False


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except Unavailable:
            pass  # the link has logged it
        except Exception:
            logging.getLogger(__name__).exception("A background task failed")
        await asyncio.sleep(CHORES_INTERVAL)
