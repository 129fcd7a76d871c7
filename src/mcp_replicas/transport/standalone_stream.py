"""A session's own GET stream: messages that belong to no call, and change notifications."""

import re
from collections import deque
from collections.abc import Collection

from mcp.shared.subscriptions import ResourceUpdated, ServerEvent

from ..sessions.changes import LIST_CHANGES, MAX_BACKLOG, Position, as_notification, format_position, parse_position
from ..sessions.session import ENTRY_OVERHEAD, STANDALONE
from .reply import frame, priming_frame
from .stream_reader import StreamReader

EVENT_ID = re.compile(STANDALONE + r"\.(\d{1,15})\.(\d{1,15}-\d{1,15})", re.ASCII)


class StandaloneStream(StreamReader):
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
