"""Sessions in Redis, for `shared`: each is one hash, which also holds its session-scoped state."""

import asyncio
from typing import Any

from pydantic_core import from_json

from ..hosts.connection import client_of_handshake
from ..redis.client import RedisClient, Script
from ..redis.commands import Argument, unawaited
from ..settings import Settings
from ..state.redis import RedisBackend, RedisState
from . import scripts
from .session import MAX_SUBSCRIPTIONS, Event, Page, Session, SubscriptionRefusal

_SWEEP = """
local has_more = false
for _, quota in ipairs({'sessions', 'events', 'results', 'questions', 'answers'}) do
  has_more = review_charges(quota) or has_more
end
if has_more then return false end
redis.call('ZREMRANGEBYSCORE', PREFIX .. 'sessions', '-inf', now)
return redis.call('ZCARD', PREFIX .. 'sessions')
"""


class RedisSessions:
    """When Redis is full, a session can still be found, read and ended, but nothing can be added to it."""

    def __init__(self, settings: Settings, redis: RedisClient, state: RedisState) -> None:
        self._keys = f"{redis.prefix}session:"
        self._state = state
        self._token = redis.token
        self._idle_ms = round(settings.session_idle * 1000)
        self._max_sessions = settings.max_sessions
        record, streams = scripts.about_session("session.lua"), scripts.about_session("streams.lua")
        self._find = redis.script(scripts.read("find.lua"), keys=1, when_full=True)
        self._write_record = redis.script(record, keys=1)
        self._end_record = redis.script(record, keys=1, when_full=True)
        self._write_log = redis.script(streams, keys=1, lane="streams")
        self._read_log = redis.script(streams, keys=1, lane="streams", when_full=True)
        self._note = redis.script(streams, keys=1, when_full=True)
        self._sweep = redis.script(scripts.read("charges.lua") + _SWEEP, when_full=True)

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        limits = self._idle_ms, self._max_sessions
        created = await self._run(self._write_record, id, "create", owner, caller, handshake, *limits)
        return self._session(id, handshake, b"") if created else None

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None:
        record = await self._find(self._keys + id, id, owner, *((self._idle_ms,) if is_activity else ()))
        if record is None:
            return None
        level, _, handshake = record.partition(b" ")
        return self._session(id, handshake, level)

    async def delete(self, id: str) -> None:
        await self._run(self._end_record, id, "delete")

    async def sweep(self) -> int:
        count: int | None = None
        while count is None:  # in steps, so that Redis serves others in between
            count = await self._sweep()
        return count

    async def set_log_level(self, id: str, level: str) -> None:
        await self._run(self._write_record, id, "set_log_level", level)

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> SubscriptionRefusal | None:
        limits = MAX_SUBSCRIPTIONS, self._max_sessions
        refusal = await self._run(self._write_record, id, "set_subscribed", uri, int(subscribed), *limits)
        return SubscriptionRefusal(refusal.decode()) if refusal else None

    async def open_question(self, id: str, question: str, size: int, *, wants_progress: bool) -> bool:
        wanted = "progress" if wants_progress else "answer"
        return await self._run(self._note, id, "open_question", question, size, wanted) is None

    def close_question(self, id: str, question: str) -> None:
        unawaited(self._run(self._note, id, "close_question", question))

    async def post(self, id: str, payload: bytes, question: str = "") -> None:
        await self._run(self._write_log, id, "post", self._token(), payload, question)

    def log(self, id: str, stream: str, event: Event, *, is_spare: bool, question: str = "") -> "asyncio.Future[Any]":
        entry = event.offset, "last" if event.is_last else "more", event.payload
        logged = self._run(self._write_log, id, "log", self._token(), stream, *entry, int(is_spare), question)
        unawaited(logged)
        return logged

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        read, parked = await self._run(self._note, id, "attach", stream, reader) or (None, None)
        return int(read or 0), (parked or b"").decode()

    async def read(self, id: str, stream: str, reader: str, after: int) -> Page | None:
        reply = await self._run(self._read_log, id, "read", stream, reader, after)
        if reply is None:
            return None
        entries, questions, finished, abandoned, subscriptions, written = reply
        events = {Event(int(entry.removesuffix(b"-0")), payload, kind == b"last") for entry, (kind, payload) in entries}
        events.update(Event(int(offset), text) for text, offset in zip(questions[::2], questions[1::2], strict=True))
        return Page(sorted(events), bool(finished), bool(abandoned), from_json(subscriptions), int(written))

    async def park(self, id: str, reader: str, position: str) -> None:
        await self._run(self._note, id, "park", reader, position)

    def _session(self, id: str, handshake: bytes, level: bytes) -> Session:
        return Session(id, client_of_handshake(handshake), RedisBackend(self._state, self._keys + id), level.decode())

    def _run(self, script: Script, id: str, operation: str, *arguments: Argument) -> "asyncio.Future[Any]":
        return script(self._keys + id, id, operation, *arguments)
