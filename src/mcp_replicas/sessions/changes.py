"""Change notifications, from whichever worker publishes one to the listeners on every worker."""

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

from ..link.link import Link
from ..link.mailbox import Mailbox
from ..outcomes import Unavailable

LIST_CHANGES: dict[ServerEvent, str] = {
    ToolsListChanged(): "notifications/tools/list_changed",
    PromptsListChanged(): "notifications/prompts/list_changed",
    ResourcesListChanged(): "notifications/resources/list_changed",
}
MAX_BACKLOG = 1000  # changes that wait for one slow reader
_LOST = b"lost"

Position = tuple[int, int]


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
    """Within this process."""

    def __init__(self) -> None:
        self.listeners: set[Listener] = set()
        self._position = (secrets.randbelow(10**15), 0)  # so that no other process has the same

    @property
    def position(self) -> Position:
        return self._position

    async def publish(self, change: ServerEvent) -> None:
        self.hear(change)

    def hear(self, change: ServerEvent) -> None:
        self._position = (self._position[0], self._position[1] + 1)
        position = self.position
        for listener in tuple(self.listeners):
            listener.hear(position, change)

    async def report_losses(self) -> None:
        """Tells all listeners if a change could not be published."""

    async def since(self, position: Position) -> list[tuple[Position, ServerEvent]] | None:
        """None when they are no longer all known."""
        return [] if position == self.position else None


class RedisChanges(Changes):
    def __init__(self, link: Link, mailbox: Mailbox) -> None:
        super().__init__()
        self._link = link
        self._feed = mailbox.changes
        self._feed.hear, self._feed.missed = self._hear_message, self._missed
        self._publish = link.script("if first_time(ARGV[1]) then broadcast('changes', ARGV[2]) end")
        self._has_lost_one = False

    @property
    def position(self) -> Position:
        return parse_position(self._feed.position.decode())

    async def publish(self, change: ServerEvent) -> None:
        """Never raises: the change itself has happened, so the tool that reports it has not failed."""
        await self._send(as_notification(change))

    async def report_losses(self) -> None:
        if self._has_lost_one:
            self._has_lost_one = False
            await self._send(_LOST)

    async def since(self, position: Position) -> list[tuple[Position, ServerEvent]] | None:
        entries = []
        with contextlib.suppress(Unavailable):
            entries = await self._link.call("XRANGE", self._link.prefix + "changes", format_position(position), "+")
        log = [(parse_position(entry.decode()), message) for entry, (_, message) in entries]
        if not log or log[0][0] != position or any(message == _LOST for _, message in log[1:]):
            return None
        return [(at, _parse(message)) for at, message in log[1:] if message]

    async def _send(self, message: bytes) -> None:
        try:
            await self._publish(self._link.token(), message)
        except Unavailable:
            self._has_lost_one = True

    def _hear_message(self, message: bytes) -> None:
        if message == _LOST:
            self._missed()
        else:
            self.hear(_parse(message))

    def _missed(self) -> None:
        for listener in tuple(self.listeners):
            listener.missed()


def _parse(message: bytes) -> ServerEvent:
    notification = from_json(message)
    change = event_from_wire(notification["method"], notification.get("params"))
    assert change is not None
    return change
