"""The interface that the memory and Redis stores share."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..state.backend import Backend
from .facts import Facts, LightConnection

STANDALONE = "g"  # the name of a session's GET stream; a call's stream is named after its attempt
LOG_BYTES = 2**20
ENTRY_OVERHEAD = 64
MAX_SUBSCRIPTIONS = 1000


@dataclass(slots=True)
class Session:
    id: str
    facts: Facts
    state: Backend
    log_level: str = ""
    connection: LightConnection | None = None  # kept between requests only where the session is in memory


class Event(NamedTuple):
    """`offset` counts the stream's bytes up to the event's end: it orders events, and trims a log by size."""

    offset: int
    payload: bytes
    is_last: bool = False


class Page(NamedTuple):
    events: Sequence[Event]
    is_finished: bool  # the stream's last event is in the log
    is_abandoned: bool  # no one will add to this call's stream: its log has expired, or its worker is dead
    subscriptions: Collection[str]
    written: int  # the standalone stream's newest offset, which outlives its log


class Sessions(Protocol):
    """`owner` is the principal. To any other, a session does not exist."""

    async def create(self, id: str, owner: str, handshake: bytes) -> Session | None:
        """None when there are too many."""

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None: ...

    async def delete(self, id: str) -> None: ...

    async def sweep(self) -> int:
        """Ends idle sessions, and counts the rest."""

    async def set_log_level(self, id: str, level: str) -> None: ...

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> bool:
        """False when the session has too many subscriptions."""

    async def post(self, id: str, payload: bytes) -> None:
        """Adds to the standalone stream."""

    def log(self, id: str, stream: str, event: Event, *, is_spare: bool) -> "asyncio.Future[Any]":
        """Adds to a call's stream, in order, and need not be awaited.

        A spare event is one that was also sent directly, and that a resumed stream can do without. Past their
        byte budget, spare events are logged without a payload. Past theirs, others end the log.
        """

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        """Makes `reader` the stream's only one. Returns the offset read so far, and what `park` left."""

    async def read(self, id: str, stream: str, reader: str, after: int) -> Page | None:
        """None when the session has ended or the stream has another reader."""

    async def park(self, id: str, reader: str, position: str) -> None:
        """Leaves the standalone stream's place among the changes to its next reader."""
