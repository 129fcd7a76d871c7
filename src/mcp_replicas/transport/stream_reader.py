"""What a session's GET streams share."""

import abc
import asyncio
import contextlib
import re
from time import monotonic

from ..outcomes import Unavailable
from ..sessions.session import Page, Session
from .inbound import Inbound
from .reply import Reply, Vigil, spawn

POLL_SECONDS = 0.5


class StreamReader(abc.ABC):
    """Sends what a stream's log holds, and sleeps until it is told that there is more."""

    def __init__(self, inbound: Inbound, session: Session, stream: str) -> None:
        assert inbound.worker.sessions is not None
        self.caller = inbound.call.caller
        self._inbound = inbound
        self._worker = inbound.worker
        self._sessions = inbound.worker.sessions
        self._session = session
        self._stream = stream
        self._name = next(inbound.worker.names)
        self._reply = Reply(inbound.send, inbound.accepts)
        self._reply.headers = inbound.session_headers(session.id)
        self._offset = 0
        self._is_stale = True
        self._is_ending = False
        self._touched_at = monotonic()
        self._sleep: asyncio.Future[None] | None = None

    async def serve(self, last_event: re.Match[str] | None) -> None:
        traffic, id = self._worker.traffic, self._session.id
        traffic.streams.add(self)
        traffic.readers.setdefault(id, {})[self._name] = self
        self._is_ending = traffic.is_draining
        vigil = Vigil(self._inbound.receive, self._worker.settings.heartbeat, self._beat, self._client_left)
        try:
            await self._follow(last_event)
        except Unavailable:
            if not self._reply.has_begun:
                raise
        finally:
            vigil.stop()
            traffic.streams.remove(self)
            del traffic.readers[id][self._name]
            if not traffic.readers[id]:
                del traffic.readers[id]
        await self._reply.write(b"", is_last=True)

    @abc.abstractmethod
    async def _follow(self, last_event: re.Match[str] | None) -> None: ...

    def wake(self) -> None:
        self._is_stale = True
        self._stir()

    def end(self) -> None:
        self._is_ending = True
        self._stir()

    def _client_left(self) -> None:
        self._reply.is_open = False
        self.end()

    def _beat(self) -> None:
        spawn(self._reply.heartbeat())
        if self._needs_touch():
            self.wake()

    def _needs_touch(self) -> bool:
        return monotonic() - self._touched_at > self._worker.settings.session_idle / 4

    def _stir(self) -> None:
        if self._sleep and not self._sleep.done():
            self._sleep.set_result(None)

    async def _wait(self) -> None:
        if not (self._is_stale or self._is_ending):
            self._sleep = asyncio.get_running_loop().create_future()
            await self._sleep

    async def _read(self) -> Page | None:
        """Outlasts a Redis fault: clients give up on a stream after two failed reconnections."""
        while not self._is_ending:
            self._is_stale = False
            with contextlib.suppress(Unavailable):
                if self._needs_touch():  # an open stream keeps its session alive
                    await self._sessions.find(self._session.id, self._inbound.principal)
                    self._touched_at = monotonic()
                return await self._sessions.read(self._session.id, self._stream, self._name, self._offset)
            await asyncio.sleep(POLL_SECONDS)
        return None
