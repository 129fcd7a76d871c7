"""A session's GET streams: the standalone one, and a call's stream that the client resumes."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Collection
from time import monotonic

from mcp.shared.subscriptions import ResourceUpdated, ServerEvent

from ..calls.claims import ORPHAN_GRACE
from ..outcomes import OutcomeUnknown, Unavailable
from ..sessions.changes import LIST_CHANGES, MAX_BACKLOG, Position, as_notification, format_position, parse_position
from ..sessions.session import ENTRY_OVERHEAD, STANDALONE, Page, Session
from . import call_stream, wire
from .inbound import Inbound
from .reply import Reply, Vigil, frame, priming_frame, spawn

OWNER_POLL = 0.5

_STANDALONE_EVENT_ID = re.compile(STANDALONE + r"\.(\d{1,15})\.(\d{1,15}-\d{1,15})", re.ASCII)


async def serve(inbound: Inbound) -> None:
    if not inbound.accepts.sse:
        raise wire.Refusal(406, "Not Acceptable: a GET stream needs Accept: text/event-stream")
    inbound.worker.traffic.admit_stream(inbound.call)
    session = await inbound.find_session()
    last_event_id = inbound.header(b"last-event-id") or ""
    if match := call_stream.EVENT_ID.fullmatch(last_event_id):
        await _Resumed(inbound, session, match[1]).serve(match)
    elif (match := _STANDALONE_EVENT_ID.fullmatch(last_event_id)) or not last_event_id:
        await _Standalone(inbound, session, STANDALONE).serve(match)
    else:
        raise wire.Refusal(400, "Last-Event-ID is not the id of an event from this server")


class _Reader:
    """Sends what a stream's log holds, and sleeps until it is told that there is more."""

    def __init__(self, inbound: Inbound, session: Session, stream: str) -> None:
        assert inbound.worker.sessions is not None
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

    async def _follow(self, last_event: re.Match[str] | None) -> None:
        raise NotImplementedError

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
            await asyncio.sleep(OWNER_POLL)
        return None


class _Resumed(_Reader):
    async def _follow(self, last_event: re.Match[str] | None) -> None:
        assert last_event is not None
        self._offset = int(last_event[3])
        await self._sessions.attach(self._session.id, self._stream, self._name)
        await self._reply.write(priming_frame(last_event[0], self._session.facts.version))
        if cause := await self._relay():
            error = wire.error_member(OutcomeUnknown(cause).error)
            await self._reply.write(frame(wire.response(call_stream.request_id_in(last_event[2]), error)))

    async def _relay(self) -> str | None:
        """Why the call's answer will never come, if it will not."""
        tended_at = monotonic()
        while page := await self._read():
            for self._offset, payload, is_last in page.events:
                if payload:
                    await self._reply.write(frame(payload, f"{self._stream}.{self._offset}"))
                elif is_last:
                    return "the call ran, but the rest of its stream was not kept (MCP_REPLICAS_RECORD_BYTES)"
            if page.is_finished:
                return None
            if not page.is_abandoned:
                tended_at = monotonic()
            elif monotonic() > tended_at + ORPHAN_GRACE:
                return "the replica that ran this call died, or the call's stream has expired"
            poll = asyncio.get_running_loop().call_later(OWNER_POLL, self.wake)
            await self._wait()
            poll.cancel()
        return None


class _Standalone(_Reader):
    """Also carries the deployment's changes, so an event's id holds a place in both logs."""

    _subscriptions: Collection[str] = ()
    _pending: deque[tuple[Position, ServerEvent]] | None = None
    _has_missed = False
    _is_reading = False
    _caught_up_to: Position | None = None

    async def _follow(self, last_event: re.Match[str] | None) -> None:
        changes = self._worker.changes
        self._position = changes.position
        changes.listeners.add(self)
        try:
            await self._catch_up(last_event)
            while not self._is_ending and await self._send_news():
                if not (self._pending or self._has_missed):
                    await self._wait()
        finally:
            changes.listeners.remove(self)
        if self._is_ending and self._reply.is_open:  # older clients come back without an event id
            await self._sessions.park(self._session.id, self._name, format_position(self._position))

    async def _catch_up(self, last_event: re.Match[str] | None) -> None:
        self._offset, position = await self._sessions.attach(self._session.id, STANDALONE, self._name)
        if last_event:
            self._offset, position = int(last_event[1]), last_event[2]
        if position:
            since = await self._worker.changes.since(parse_position(position))
            if since is None:
                self.missed()
            else:
                self._position = parse_position(position)
                self._pending = deque(sorted(dict([*since, *(self._pending or ())]).items()))
                self._caught_up_to = self._pending[-1][0] if self._pending else self._position
        await self._reply.write(priming_frame(self._event_id(), self._session.facts.version) or b": ping\n\n")

    def hear(self, position: Position, change: ServerEvent) -> None:
        if self._caught_up_to and position <= self._caught_up_to:
            return  # this worker was behind the log
        if not (self._is_stale or self._is_reading or self._wants(change)):  # a read may bring new subscriptions
            return
        self._pending = self._pending or deque()
        self._pending.append((position, change))
        if len(self._pending) > MAX_BACKLOG:
            self.missed()
        self._stir()

    def missed(self) -> None:
        self._pending, self._has_missed = None, True
        self._stir()

    def _wants(self, change: ServerEvent) -> bool:
        return not isinstance(change, ResourceUpdated) or change.uri in self._subscriptions

    async def _send_news(self) -> bool:
        while self._is_stale:
            self._is_reading = True
            page = await self._read()
            if page is None:
                return False
            self._subscriptions, self._is_reading = page.subscriptions, False
            if self._offset + sum(len(event.payload) + ENTRY_OVERHEAD for event in page.events) < page.written:
                self.missed()
            for self._offset, payload, _ in page.events:
                await self._reply.write(frame(payload, self._event_id()))
            self._offset = page.written
        if self._has_missed:
            # A legacy client does not refetch when its stream ends, so tell it that everything has changed.
            self._has_missed, self._position = False, self._worker.changes.position
            for change in (*LIST_CHANGES, *map(ResourceUpdated, self._subscriptions)):
                await self._reply.write(frame(as_notification(change), self._event_id()))
        while self._pending and not self._is_stale:
            self._position, change = self._pending.popleft()
            if self._wants(change):
                await self._reply.write(frame(as_notification(change), self._event_id()))
        return True

    def _event_id(self) -> str:
        return f"{STANDALONE}.{self._offset}.{format_position(self._position)}"
