"""Sessions in Redis, for `shared`: each is one hash, which also holds its session-scoped state."""

from pydantic_core import from_json

from ..execution.redis_logs import LOG_CONSTANTS
from ..hosts.connection import client_of_handshake
from ..redis.client import RedisClient
from ..redis.commands import unawaited
from ..redis.lua import Constants
from ..settings import Settings
from ..state.redis import RedisBackend, RedisState
from . import session
from .session import MAX_SUBSCRIPTIONS, STANDALONE, Event, LogTail, Opening, ReplayStep, Session, SubscriptionRefusal
from .signals import WAKE_ALL

_CONSTANTS: Constants = {
    "STANDALONE": STANDALONE,
    "WAKE_ALL": WAKE_ALL,
    "SESSION_BYTES": session.SESSION_BYTES,
    **LOG_CONSTANTS,
}


class RedisSessions:
    """This store keeps `Sessions` in Redis, where every worker finds them. Each method runs one script.

    When Redis is full, a session can still be found, read and ended, but nothing can be added to it.
    """

    def __init__(self, settings: Settings, redis: RedisClient, state: RedisState, worker: str) -> None:
        self._worker = worker
        self._records = redis.records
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
        self._close_request = redis.script("close_server_request", _CONSTANTS, allow_oom=True)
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

    async def open_server_request(
        self, id: str, server_request: str, size: int, wants_progress: bool, step: ReplayStep | None
    ) -> Opening:
        wanted = "progress" if wants_progress else "answer"
        for_replay = (self._worker, self._records + step.call_id, step.name) if step else ()
        state, *detail = await self._open_request(self._keys + id, id, server_request, size, wanted, *for_replay)
        return Opening(state.decode(), *detail)

    def close_server_request(self, id: str, server_request: str) -> None:
        unawaited(self._close_request(self._keys + id, id, server_request, self._worker))

    async def append(self, id: str, payload: bytes, server_request: str = "") -> None:
        await self._append(self._keys + id, id, self._unique_id(), payload, server_request)

    async def attach(self, id: str, reader: str) -> tuple[int, str]:
        read, saved_position = await self._attach(self._keys + id, id, reader) or (None, None)
        return int(read or 0), (saved_position or b"").decode()

    async def read(self, id: str, reader: str, after: int) -> LogTail | None:
        reply = await self._read(self._keys + id, id, reader, after)
        if reply is None:
            return None
        entries, requests, uris, written = reply
        events = {Event(int(entry.removesuffix(b"-0")), payload) for entry, (_, payload) in entries}
        events.update(Event(int(offset), text) for text, offset in zip(requests[::2], requests[1::2], strict=True))
        return LogTail(sorted(events), from_json(uris), int(written))

    async def save_position(self, id: str, reader: str, position: str) -> None:
        await self._save_position(self._keys + id, reader, position)

    def _session(self, id: str, handshake: bytes, level: bytes) -> Session:
        return Session(id, client_of_handshake(handshake), RedisBackend(self._state, self._keys + id), level.decode())
