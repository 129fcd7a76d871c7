"""Sessions in Redis, for `shared`: each is one hash, which also holds its session-scoped state."""

import asyncio
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ..link.link import Argument, Link, unawaited
from ..settings import Settings
from ..state.redis import RedisBackend, RedisState
from . import facts
from .session import ENTRY_OVERHEAD, LOG_BYTES, MAX_SUBSCRIPTIONS, STANDALONE, Event, Page, Session

_CONSTANTS = f"local STANDALONE, LOG_BYTES, ENTRY_OVERHEAD = '{STANDALONE}', {LOG_BYTES}, {ENTRY_OVERHEAD}\n"
_SWEEP = """
redis.call('ZREMRANGEBYSCORE', PREFIX .. 'sessions', '-inf', now)
return redis.call('ZCARD', PREFIX .. 'sessions')
"""


class RedisSessions:
    def __init__(self, settings: Settings, link: Link, state: RedisState) -> None:
        self._keys = f"{link.prefix}session:"
        self._state = state
        self._token = link.token
        self._idle_ms = round(settings.session_idle * 1000)
        self._max_sessions = settings.max_sessions
        self._find = link.script(Path(__file__).with_name("find.lua").read_text(), keys=1)
        self._script = link.script(_CONSTANTS + Path(__file__).with_name("session.lua").read_text(), keys=1)
        self._sweep = link.script(_SWEEP)

    async def create(self, id: str, owner: str, handshake: bytes) -> Session | None:
        created = await self._run("create", id, owner, handshake, self._idle_ms, self._max_sessions)
        return self._session(id, handshake, b"") if created else None

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None:
        record = await self._find(self._keys + id, id, owner, *((self._idle_ms,) if is_activity else ()))
        if record is None:
            return None
        level, _, handshake = record.partition(b" ")
        return self._session(id, handshake, level)

    async def delete(self, id: str) -> None:
        await self._run("delete", id)

    async def sweep(self) -> int:
        count: int = await self._sweep()
        return count

    async def set_log_level(self, id: str, level: str) -> None:
        await self._run("set_log_level", id, level)

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> bool:
        return await self._run("set_subscribed", id, uri, int(subscribed), MAX_SUBSCRIPTIONS) is None

    async def post(self, id: str, payload: bytes) -> None:
        await self._run("post", id, self._token(), payload)

    def log(self, id: str, stream: str, event: Event, *, is_spare: bool) -> "asyncio.Future[Any]":
        kind = "last" if event.is_last else "more"
        unawaited(logged := self._run("log", id, stream, event.offset, kind, event.payload, int(is_spare)))
        return logged

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        read, parked = await self._run("attach", id, stream, reader) or (None, None)
        return int(read or 0), (parked or b"").decode()

    async def read(self, id: str, stream: str, reader: str, after: int) -> Page | None:
        reply = await self._run("read", id, stream, reader, after)
        if reply is None:
            return None
        entries, finished, abandoned, subscriptions, written = reply
        events = [Event(int(entry.removesuffix(b"-0")), payload, kind == b"last") for entry, (kind, payload) in entries]
        return Page(events, bool(finished), bool(abandoned), from_json(subscriptions), int(written))

    async def park(self, id: str, reader: str, position: str) -> None:
        await self._run("park", id, reader, position)

    def _session(self, id: str, handshake: bytes, level: bytes) -> Session:
        return Session(id, facts.of_handshake(handshake), RedisBackend(self._state, self._keys + id), level.decode())

    def _run(self, operation: str, id: str, *arguments: Argument) -> "asyncio.Future[Any]":
        return self._script(self._keys + id, operation, id, *arguments)
