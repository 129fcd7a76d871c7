"""Messages about a session, to the worker concerned or to all."""

import enum
import math
from collections.abc import Callable
from typing import Any, Literal

from pydantic_core import from_json, to_json

from ..redis.client import RedisClient
from ..redis.subscriber import MESSAGES_LUA, Subscriber
from . import scripts

ReplyKind = Literal["answer", "progress"]
Kind = Literal[ReplyKind, "wake", "wake_all", "cancel", "cancel_matched", "end"]

_KINDS_OF_FIRST_RELEASE = frozenset({"answer", "progress", "wake", "cancel", "end"})
_BROADCAST = "if is_first_send('signals', ARGV[1]) then broadcast('signals', ARGV[2]) end"


class Delivery(enum.Enum):
    """What became of a client's reply to a question."""

    AWAITED = "awaited"
    UNASKED = "unasked"
    NO_ROOM = "no room"


def worker_of(name: str) -> str:
    """Attempts, readers, questions and call streams are all named `<worker>.<more>`."""
    return name.partition(".")[0]


def encode(kind: Kind, session_id: str, detail: Any) -> bytes:
    """Release 0.1 fails on a kind that it does not know, so a newer one travels as text in a wake-up for nobody."""
    signal = to_json((kind, session_id, detail))
    return signal if kind in _KINDS_OF_FIRST_RELEASE else to_json(("wake", "", signal.decode()))


class Signals:
    """Within this process, for sessions that live in it."""

    has_other_workers = False

    def __init__(self, worker: str) -> None:
        self.handlers: dict[Kind, Callable[[str, Any], None]] = {}
        self.worker = worker

    @property
    def stored_at_ms(self) -> float:
        """When Redis took the broadcast that is being handled."""
        return math.inf

    async def reply(self, kind: ReplyKind, session_id: str, question: str, detail: Any) -> Delivery:
        """Passes a client's reply to the other worker that asked `question`, if it did."""
        return Delivery.UNASKED

    async def broadcast(self, kind: Kind, session_id: str, detail: Any = None) -> None:
        self.handlers[kind](session_id, detail)


class RedisSignals(Signals):
    has_other_workers = True

    def __init__(self, worker: str, redis: RedisClient, subscriber: Subscriber) -> None:
        super().__init__(worker)
        reply = scripts.about_session("reply.lua")
        self._check_reply = redis.script(reply, keys=1, when_full=True)
        self._send_reply = redis.script(reply, keys=1, lane="streams")
        self._send_small_reply = redis.script(reply, keys=1, lane="streams", when_full=True)
        self._broadcast = redis.script(MESSAGES_LUA + _BROADCAST, when_full=True)
        self._sessions = f"{redis.prefix}session:"
        self._token = redis.token
        subscriber.signals.missed = lambda: self.handlers["wake_all"]("", None)
        subscriber.inbox.hear = subscriber.signals.hear = self._hear
        self._log = subscriber.signals

    @property
    def stored_at_ms(self) -> float:
        return int(self._log.position.partition(b"-")[0])

    async def reply(self, kind: ReplyKind, session_id: str, question: str, detail: Any) -> Delivery:
        about = self._sessions + session_id, session_id, kind, question
        verdict = await self._check_reply(*about)  # first, so that an unasked reply is not even sent to Redis
        if Delivery(verdict.decode()) is Delivery.AWAITED:
            message = encode(kind, session_id, detail)
            send = self._send_reply if len(message) > scripts.SMALL_ANSWER_BYTES else self._send_small_reply
            verdict = await send(*about, message, self._token())
        return Delivery(verdict.decode())

    async def broadcast(self, kind: Kind, session_id: str, detail: Any = None) -> None:
        await self._broadcast(self._token(), encode(kind, session_id, detail))

    def _hear(self, message: bytes) -> None:
        if message:
            kind, session_id, detail = from_json(message)
            if not session_id:
                kind, session_id, detail = from_json(detail)
            self.handlers[kind](session_id, detail)
