"""The interface that the memory and Redis stores share."""

import asyncio
import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..hosts.connection import ClientDetails, LightConnection
from ..state.backend import Backend

STANDALONE = "g"  # the name of a session's GET stream; a call's stream is named after its attempt
LOG_BYTES = 2**20
ENTRY_OVERHEAD = 64
LOG_OVERHEAD = 5 * 2**10  # what even a short log takes in Redis, with its charges and its reader
MAX_SUBSCRIPTIONS = 1000
MAX_URI_LENGTH = 2048
SESSION_BYTES = 2 * 2**10


def weight_of(size: int) -> int:
    """How often a session counts against MAX_SESSIONS, by the bytes of its handshake and subscriptions."""
    return math.ceil(size / SESSION_BYTES)


class SubscriptionRefusal(enum.Enum):
    TOO_MANY = "too many"  # for one session
    NO_ROOM = "no room"  # in the caller's share of MAX_SESSIONS


@dataclass(slots=True)
class Session:
    id: str
    client: ClientDetails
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
    """Keeps sessions, the logs of their streams, and their open questions.

    A session's `owner` is the principal, and to any other the session does not exist. All that a session holds counts
    against the quotas of the `caller` that began it.
    """

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        """None when the caller has no room."""

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None: ...

    async def delete(self, id: str) -> None: ...

    async def sweep(self) -> int:
        """Ends idle sessions, and counts the rest."""

    async def set_log_level(self, id: str, level: str) -> None: ...

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> SubscriptionRefusal | None: ...

    async def open_question(self, id: str, question: str, size: int, *, wants_progress: bool) -> bool:
        """Announces a request to the client, before it is sent. False when the caller has no room.

        Until `close_question`, its answer is accepted, and `read` returns its event even if the log has lost it.
        """

    def close_question(self, id: str, question: str) -> None: ...

    async def post(self, id: str, payload: bytes, question: str = "") -> None:
        """Adds to the standalone stream. `question` is the payload's id, if that is a request."""

    def log(self, id: str, stream: str, event: Event, *, is_spare: bool, question: str = "") -> "asyncio.Future[Any]":
        """Adds to a call's stream, in order, and need not be awaited.

        A spare event is one that was also sent directly. A caller that has no room loses its own oldest logs, spare
        ones first. Results have a quota of their own, so no flood of progress displaces one.
        """

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        """Makes `reader` the stream's only one. Returns the offset read so far, and what `park` left."""

    async def read(self, id: str, stream: str, reader: str, after: int) -> Page | None:
        """None when the session has ended or the stream has another reader."""

    async def park(self, id: str, reader: str, position: str) -> None:
        """Leaves the standalone stream's place among the changes to its next reader."""
