"""Change notifications, from whichever worker publishes one to the listeners on every worker."""

import asyncio
import contextlib
import secrets
from typing import Protocol

from mcp.shared.subscriptions import (
    PromptsListChanged,
    ResourcesListChanged,
    ResourceUpdated,
    ServerEvent,
    ToolsListChanged,
    event_from_wire,
)
from pydantic_core import from_json, to_json

from ..outcomes import Unavailable
from ..redis.client import RedisClient
from ..redis.subscriber import MESSAGES_LUA, Subscriber
from .change_history import ChangeHistory, Entry
from .change_history import Position as Position

LIST_CHANGES: dict[ServerEvent, str] = {
    ToolsListChanged(): "notifications/tools/list_changed",
    PromptsListChanged(): "notifications/prompts/list_changed",
    ResourcesListChanged(): "notifications/resources/list_changed",
}
MAX_BACKLOG = 1000  # changes that wait for one slow reader
_LOST = b"lost"
_PAGE = 1000

_PUBLISH = "if is_first_send('streams', ARGV[1]) then broadcast('changes', ARGV[2]) end"
_READ_BACK = "return redis.call('XREVRANGE', PREFIX .. 'changes', ARGV[1], '-', 'COUNT', ARGV[2])"


class Listener(Protocol):
    def hear(self, position: Position, change: ServerEvent) -> None: ...

    def missed(self) -> None:
        """Some changes will never be heard."""


def as_notification(change: ServerEvent) -> bytes:
    if isinstance(change, ResourceUpdated):
        return to_json({"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": change.uri}})
    return to_json({"jsonrpc": "2.0", "method": LIST_CHANGES[change]})


def parse_position(text: str) -> Position:
    major, _, minor = text.partition("-")
    return int(major), int(minor)


def format_position(position: Position) -> str:
    return f"{position[0]}-{position[1]}"


class Changes:
    """Within this process. A change is in `history` before any listener hears of it."""

    def __init__(self) -> None:
        self.listeners: set[Listener] = set()
        self.position = (secrets.randbelow(10**15) + 1, 0)  # so that no other process has the same
        self.history = ChangeHistory(self.position)

    async def publish(self, change: ServerEvent) -> None:
        self.hear(change)

    def hear(self, change: ServerEvent) -> None:
        self._add((self.position[0], self.position[1] + 1), change)

    async def report_losses(self) -> None:
        """Tells all listeners if a change could not be published."""

    async def can_resume_from(self, position: Position) -> bool:
        """Whether `history` has, or will have, every change after a position that a client brought."""
        return position in self.history

    def _add(self, position: Position, change: ServerEvent | None) -> None:
        self.position = position
        self.history.append(position, change)
        if change:
            for listener in tuple(self.listeners):
                listener.hear(position, change)


class RedisChanges(Changes):
    """Through a log in Redis. A worker reads what that held before its start once, when a stream first needs it."""

    def __init__(self, redis: RedisClient, subscriber: Subscriber) -> None:
        super().__init__()
        self._token = redis.token
        self._feed = feed = subscriber.changes
        feed.hear, feed.restarted, feed.missed = self._hear_message, self._restart, self._missed
        self._publish = redis.script(MESSAGES_LUA + _PUBLISH, lane="streams")
        self._read_back = redis.script(_READ_BACK, lane="streams", when_full=True)
        self._has_lost_one = False
        self._loading: asyncio.Task[None] | None = None
        self._restart()

    async def publish(self, change: ServerEvent) -> None:
        """Never raises: the change itself has happened, so the tool that reports it has not failed."""
        await self._send(as_notification(change))

    async def report_losses(self) -> None:
        if self._has_lost_one:
            self._has_lost_one = False
            await self._send(_LOST)

    async def can_resume_from(self, position: Position) -> bool:
        if position > self.position:  # this worker may be behind the one that the client was on
            with contextlib.suppress(Unavailable):
                return any(at == position for at, _ in await self._read(position, 1))
        elif position < self.history.oldest:
            self._loading = self._loading or asyncio.create_task(self._load(self.history))
            await asyncio.wait([self._loading])
        return position in self.history

    async def _load(self, history: ChangeHistory) -> None:
        """Extends the history back to the start of the log, or to where a change was lost."""
        try:
            while not history.is_full:
                oldest = history.oldest
                page = await self._read(oldest, _PAGE)
                if not page or page[0][0] != oldest:
                    return
                entries: list[Entry] = []
                for position, message in page:
                    entries.append((position, _parse(message)))
                    if message == _LOST:
                        break
                history.prepend(entries)
                if history.oldest == oldest:
                    return
        except Unavailable:
            self._loading = None  # the next stream tries again

    async def _read(self, newest: Position, count: int) -> list[tuple[Position, bytes]]:
        entries = await self._read_back(format_position(newest), count)
        return [(parse_position(entry.decode()), message) for entry, (_, message) in entries]

    async def _send(self, message: bytes) -> None:
        try:
            await self._publish(self._token(), message)
        except Unavailable:
            self._has_lost_one = True

    def _hear_message(self, message: bytes) -> None:
        if message == _LOST:
            self._restart()
            self._missed()
        else:
            self._add(parse_position(self._feed.position.decode()), _parse(message))

    def _restart(self) -> None:
        self.position = parse_position(self._feed.position.decode())
        self.history = ChangeHistory(self.position)
        self._loading = None

    def _missed(self) -> None:
        for listener in tuple(self.listeners):
            listener.missed()


def _parse(message: bytes) -> ServerEvent | None:
    if message in (b"", _LOST):
        return None
    notification = from_json(message)
    return event_from_wire(notification["method"], notification.get("params"))
