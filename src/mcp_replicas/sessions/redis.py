"""Sessions in Redis, for `shared`: each is one hash, which also holds its session-scoped state."""

import asyncio
from typing import Any

from pydantic_core import from_json

from ..hosts.connection import client_of_handshake
from ..redis.client import RedisClient
from ..redis.commands import unawaited
from ..redis.lua import Constants
from ..settings import Settings
from ..state.redis import RedisBackend, RedisState
from . import session
from .session import MAX_SUBSCRIPTIONS, STANDALONE, Event, LogTail, Session, SubscriptionRefusal
from .signals import WAKE_ALL

_CONSTANTS: Constants = {
    "STANDALONE": STANDALONE,
    "WAKE_ALL": WAKE_ALL,
    "SESSION_BYTES": session.SESSION_BYTES,
    "LOG_BYTES": session.LOG_BYTES,
    "LOG_OVERHEAD": session.LOG_OVERHEAD,
    "ENTRY_OVERHEAD": session.ENTRY_OVERHEAD,
}


class RedisSessions:
    """This store keeps `Sessions` in Redis, where every worker finds them. Each method runs one script.

    When Redis is full, a session can still be found, read and ended, but nothing can be added to it.
    """

    def __init__(self, settings: Settings, redis: RedisClient, state: RedisState) -> None:
        self._keys = f"{redis.prefix}session:"
        self._index = f"{redis.prefix}sessions"
        self._state = state
        self._unique_id = redis.unique_id
        self._idle_ms = round(settings.session_idle * 1000)
        self._max_sessions = settings.max_sessions
        self._create = redis.script("create_session", _CONSTANTS)
        self._find = redis.script("find_session", allow_oom=True)
        self._delete = redis.script("delete_session", _CONSTANTS, allow_oom=True)
        self._expire = redis.script("expire_sessions", allow_oom=True)
        self._set_log_level = redis.script("set_log_level")
        self._set_subscribed = redis.script("set_subscribed", _CONSTANTS)
        self._open_request = redis.script("open_server_request", _CONSTANTS, allow_oom=True)
        self._close_request = redis.script("close_server_request", allow_oom=True)
        self._append = redis.script("append_event", _CONSTANTS, pipeline="streams")
        self._attach = redis.script("attach_reader", _CONSTANTS, allow_oom=True)
        self._read = redis.script("read_log", _CONSTANTS, pipeline="streams", allow_oom=True)
        self._save_position = redis.script("save_position", allow_oom=True)

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        reply = await self._create(self._keys + id, id, owner, caller, handshake, self._idle_ms, self._max_sessions)
        return self._session(id, handshake, b"") if reply == b"created" else None

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None:
        found = await self._find(self._keys + id, id, owner, self._idle_ms if is_activity else "")
        if found is None:
            return None
        level, _, handshake = found.partition(b" ")
        return self._session(id, handshake, level)

    async def delete(self, id: str) -> None:
        await self._delete(self._keys + id, id)

    async def expire_idle(self) -> int:
        reply = b"unfinished"
        while reply == b"unfinished":  # in steps, so that Redis serves others in between
            reply = await self._expire(self._index)
        return int(reply)

    async def set_log_level(self, id: str, level: str) -> None:
        await self._set_log_level(self._keys + id, level)

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> SubscriptionRefusal | None:
        action = "subscribe" if subscribed else "unsubscribe"
        refusal = await self._set_subscribed(self._keys + id, id, uri, action, MAX_SUBSCRIPTIONS, self._max_sessions)
        return SubscriptionRefusal(refusal.decode()) if refusal else None

    async def open_server_request(self, id: str, server_request: str, size: int, wants_progress: bool) -> bool:
        wanted = "progress" if wants_progress else "answer"
        return bool(await self._open_request(self._keys + id, id, server_request, size, wanted) != b"no room")

    def close_server_request(self, id: str, server_request: str) -> None:
        unawaited(self._close_request(self._keys + id, id, server_request))

    async def append_standalone(self, id: str, payload: bytes, server_request: str = "") -> None:
        entry = STANDALONE, "", "more", payload, "undelivered"
        await self._append(self._keys + id, id, self._unique_id(), *entry, server_request)

    def append(
        self, id: str, stream: str, event: Event, *, is_delivered: bool, server_request: str = ""
    ) -> "asyncio.Future[Any]":
        entry = stream, event.offset, "last" if event.is_last else "more", event.payload
        delivery = "delivered" if is_delivered else "undelivered"
        appended = self._append(self._keys + id, id, self._unique_id(), *entry, delivery, server_request)
        unawaited(appended)
        return appended

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        read, saved_position = await self._attach(self._keys + id, id, stream, reader) or (None, None)
        return int(read or 0), (saved_position or b"").decode()

    async def read(self, id: str, stream: str, reader: str, after: int) -> LogTail | None:
        reply = await self._read(self._keys + id, id, stream, reader, after)
        if reply is None:
            return None
        state, entries, requests, *of_standalone = reply
        uris, written = of_standalone or (b"{}", 0)
        events = {Event(int(entry.removesuffix(b"-0")), payload, kind == b"last") for entry, (kind, payload) in entries}
        events.update(Event(int(offset), text) for text, offset in zip(requests[::2], requests[1::2], strict=True))
        return LogTail(sorted(events), state == b"finished", state == b"orphaned", from_json(uris), int(written))

    async def save_position(self, id: str, reader: str, position: str) -> None:
        await self._save_position(self._keys + id, reader, position)

    def _session(self, id: str, handshake: bytes, level: bytes) -> Session:
        return Session(id, client_of_handshake(handshake), RedisBackend(self._state, self._keys + id), level.decode())
