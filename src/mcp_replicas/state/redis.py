"""State in Redis, where a write applies once however often it is sent."""

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path
from time import monotonic, time
from weakref import WeakValueDictionary

from .. import metrics
from ..calls.call import Call, current_call
from ..calls.claims import TOO_LATE
from ..link.link import Argument, Link
from ..outcomes import NoSession, OutcomeUnknown, Unavailable
from ..settings import Settings

_VALUE = Path(__file__).with_name("value.lua").read_text()
_WRITE = Path(__file__).with_name("write.lua").read_text()
_SHA1_LENGTH = 40


class _Changed(Exception):
    """Another writer came first."""

    def __init__(self, current: bytes | None) -> None:
        self.current = current


class RedisState:
    """What the backends of one worker share."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self.link = link
        self.read = link.script(_VALUE + "return read()", keys=1)
        self.write = link.script(_VALUE + _WRITE, keys=2, has_effect=True)
        self.turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._record_seconds = settings.record_seconds

    def writer(self) -> Call:
        """The current call. A write outside a call, or long after it, is a call of its own."""
        call = current_call.get()
        if call is None or (call.may_outlive_record and (time() + self.link.timeout) * 1000 > call.deadline):
            return Call(self.link.token(), self._record_seconds)
        return call


class RedisBackend:
    """The deployment's state, or with `session`, the key of a session's hash, that session's."""

    __slots__ = ("_session", "_state")

    def __init__(self, state: RedisState, session: str = "") -> None:
        self._state = state
        self._session = session

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._state.read(*self._place(key))
        return value

    async def add(self, key: str, amount: int) -> int:
        return int(await self._write(key, f"add {amount}"))

    async def set(self, key: str, value: bytes, ttl: int | None) -> None:
        await self._write(key, f"set {_sha1(value)}", value, ttl or "none")

    async def delete(self, key: str) -> bool:
        return bool(await self._write(key, "delete"))

    async def update(self, key: str, change: Callable[[bytes | None], bytes], ttl: int | None) -> bytes:
        call = self._state.writer()
        identity = call, call.next_write(self._scoped(key))
        link, asked = self._state.link, monotonic()
        # A worker's updates of one key take turns, so only workers race, not calls.
        async with self._state.turns.setdefault(self._place(key), asyncio.Lock()):
            if link.fault and monotonic() > asked + link.timeout:
                raise _unless_tried(call, Unavailable(f"Redis was unavailable for {link.timeout:g} s"))
            # The first try only reads, and finds a replay before `change` can see its own effect.
            new, expected = b"", "unread"
            while True:
                try:
                    result = await self._write(key, "update", new, ttl or "keep", expected, identity=identity)
                    break
                except _Changed as changed:
                    new, expected = change(changed.current), _sha1(changed.current) if changed.current else ""
        if result[:_SHA1_LENGTH].decode() == _sha1(new):
            return new
        if not result[_SHA1_LENGTH:]:
            raise OutcomeUnknown("an earlier attempt made this update, but its result was too large to keep")
        return result[_SHA1_LENGTH:]

    def _place(self, key: str) -> tuple[str, str]:
        return (self._session, key) if self._session else (self._state.link.prefix + key, "")

    def _scoped(self, key: str) -> str:
        return f"session:{key}" if self._session else key

    async def _write(
        self, key: str, operation: str, *arguments: Argument, identity: tuple[Call, str] | None = None
    ) -> bytes:
        state = self._state
        call, write = identity or (call := state.writer(), call.next_write(self._scoped(key)))
        redis_key, field = self._place(key)
        call.effects += 1  # now, since the call may end while this is still on its way
        try:
            reply = await state.write(
                redis_key, state.link.records + call.record, field, write, call.deadline, operation, *arguments
            )
            return reply if isinstance(reply, bytes) else _not_written(reply, operation)
        except (Unavailable, _Changed) as failure:
            call.effects -= 1
            raise _unless_tried(call, failure) from None


def _unless_tried(call: Call, failure: Exception) -> Exception:
    """A tool that catches `Unavailable` may rely on this write not having been made, by any attempt."""
    return call.verdict_on(failure) if call.was_tried and isinstance(failure, Unavailable) else failure


def _not_written(reply: list[bytes], operation: str) -> bytes:
    match reply:
        case [b"repeat", record]:
            first_operation, _, result = record.partition(b"=")
            if first_operation.decode() != operation:
                raise OutcomeUnknown("an earlier attempt at this call made a different write")
            metrics.replays.labels("write").inc()
            return result
        case [b"changed", current]:
            raise _Changed(current)
        case [b"no session"]:
            raise NoSession("it has ended")
    raise OutcomeUnknown(TOO_LATE)


def _sha1(value: bytes) -> str:
    """The one hash that Redis's Lua has."""
    return hashlib.sha1(value, usedforsecurity=False).hexdigest()
