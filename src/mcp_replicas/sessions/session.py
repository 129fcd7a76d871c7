"""What a session is, and the interface that its stores in memory and in Redis share."""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ..hosts.connection import ClientDetails, LightConnection
from ..state.backend import Backend

STANDALONE = "g"  # the name of a session's GET stream
MAX_SUBSCRIPTIONS = 1000
MAX_URI_LENGTH = 2048
SESSION_BYTES = 2 * 2**10


def slots_for(size: int) -> int:
    """How many of the MAX_SESSIONS slots a session takes, by the bytes of its handshake and subscriptions."""
    return math.ceil(size / SESSION_BYTES)


class SubscriptionRefusal(enum.Enum):
    """This says which limit a new subscription would exceed."""

    TOO_MANY = "too many"  # for one session
    NO_ROOM = "no room"  # in the caller's share of MAX_SESSIONS


@dataclass(slots=True)
class Session:
    """This is what a request needs of its session. `state` holds the session's own counters and stored values."""

    id: str
    client: ClientDetails
    state: Backend
    log_level: str = ""
    connection: LightConnection | None = None  # kept between requests only where the session is in memory


class Event(NamedTuple):
    """An event is one message in a session's GET stream.

    `offset` counts the stream's bytes up to the event's end. It orders events, and lets a log be trimmed by size.
    """

    offset: int
    payload: bytes


class LogTail(NamedTuple):
    """This is what a reader gets from one read: the events after its offset, and the state of the stream."""

    events: Sequence[Event]
    subscriptions: Collection[str]
    written: int  # the stream's newest offset, which outlives its log


class ReplayStep(NamedTuple):
    """This names a question within a call that may be replayed, so that a replay can find it and its answer."""

    call_id: str
    name: str


class Opening(NamedTuple):
    """This says what became of a new request to the client.

    An earlier attempt at the call may have "asked" it, and then `detail` is the id that it gave the request. If that
    has been "answered", `detail` is the signal that carried the answer.
    """

    state: Literal["opened", "no room", "asked", "answered"]
    detail: bytes = b""


class Sessions(Protocol):
    """A store keeps sessions, the logs of their GET streams, and their open requests to the client.

    A session's `owner` is the principal, and to any other the session does not exist. All that a session holds counts
    against the quotas of the `caller` that began it.
    """

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        """None when the caller has no room."""

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None:
        """None when it has ended. Unless `is_activity` is false, its idle time starts again."""

    async def delete(self, id: str) -> None:
        """Ends the session, and signals that to every worker that may serve it."""

    async def expire_idle(self) -> int:
        """Frees all that idle sessions held, and counts the rest."""

    async def set_log_level(self, id: str, level: str) -> None: ...

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> SubscriptionRefusal | None: ...

    async def open_server_request(
        self, id: str, server_request: str, size: int, wants_progress: bool, step: ReplayStep | None
    ) -> Opening:
        """Announces a request to the client, before it is sent.

        Until `close_server_request`, its answer is accepted, and `read` returns its event even if the log has lost it.
        """

    def close_server_request(self, id: str, server_request: str) -> None: ...

    async def append(self, id: str, payload: bytes, server_request: str = "") -> None:
        """Adds to the GET stream. `server_request` is the payload's id, if that is a request."""

    async def attach(self, id: str, reader: str) -> tuple[int, str]:
        """Makes `reader` the GET stream's only one. Returns the offset read so far, and any saved position."""

    async def read(self, id: str, reader: str, after: int) -> LogTail | None:
        """None when the session has ended or the stream has another reader."""

    async def save_position(self, id: str, reader: str, position: str) -> None:
        """Leaves the standalone stream's place among the changes to its next reader."""
