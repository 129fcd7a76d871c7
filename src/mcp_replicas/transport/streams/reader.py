"""What a session's GET streams share."""

import abc
import asyncio
import contextlib
from time import monotonic

from ...outcomes import Unavailable
from ...sessions.session import LogTail, Session
from ..admission import Admission
from ..request import HttpRequest
from ..response import ResponseWriter
from ..session_manager import SessionManager
from ..timers import DisconnectWatcher, spawn

POLL_SECONDS = 0.5


class StreamReader(abc.ABC):
    """A reader sends what a stream's log in the session holds, and sleeps until it is told that there is more.

    A stream has one reader, so this ends when the client opens the stream again, on any worker. It also ends with its
    session, and it keeps the session alive until then.
    """

    def __init__(self, request: HttpRequest, sessions: SessionManager, session: Session, stream: str) -> None:
        self.caller = request.attempt.caller
        self._request = request
        self._sessions = sessions
        self._session = session
        self._stream = stream
        self._name = next(sessions.names)
        self._response = ResponseWriter(request.send, request.accepts)
        self._response.headers = sessions.headers_for(session.id)
        self._offset = 0
        self._may_have_more = True
        self._is_ending = False
        self._kept_alive_at = monotonic()
        self._sleep: asyncio.Future[None] | None = None

    async def serve(self, admission: Admission) -> None:
        admission.streams.add(self)
        self._sessions.add_reader(self._session.id, self._name, self)
        self._is_ending = admission.is_draining
        interval = self._sessions.settings.heartbeat
        watcher = DisconnectWatcher(interval, self._on_beat, self._request.receive, self._on_disconnect)
        try:
            await self._follow()
        except Unavailable:
            if not self._response.has_begun:
                raise
        finally:
            watcher.stop()
            admission.streams.remove(self)
            self._sessions.remove_reader(self._session.id, self._name)
        await self._response.write(b"", is_last=True)

    @abc.abstractmethod
    async def _follow(self) -> None:
        """Sends events until the stream is to end."""

    def wake(self) -> None:
        self._may_have_more = True
        self._interrupt_sleep()

    def end(self) -> None:
        self._is_ending = True
        self._interrupt_sleep()

    def _on_disconnect(self) -> None:
        self._response.is_open = False
        self.end()

    def _on_beat(self) -> None:
        spawn(self._response.heartbeat())
        if self._is_keep_alive_due():
            self.wake()

    def _is_keep_alive_due(self) -> bool:
        return monotonic() - self._kept_alive_at > self._sessions.settings.session_idle / 4

    def _interrupt_sleep(self) -> None:
        if self._sleep and not self._sleep.done():
            self._sleep.set_result(None)

    async def _wait(self) -> None:
        if not (self._may_have_more or self._is_ending):
            self._sleep = asyncio.get_running_loop().create_future()
            await self._sleep

    async def _read(self) -> LogTail | None:
        """Outlasts a Redis fault: clients give up on a stream after two failed reconnections."""
        while not self._is_ending:
            self._may_have_more = False
            with contextlib.suppress(Unavailable):
                if self._is_keep_alive_due():
                    await self._sessions.store.find(self._session.id, self._request.principal)
                    self._kept_alive_at = monotonic()
                return await self._sessions.store.read(self._session.id, self._stream, self._name, self._offset)
            await asyncio.sleep(POLL_SECONDS)
        return None
