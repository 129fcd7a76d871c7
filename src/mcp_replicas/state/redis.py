"""State in Redis, where a write applies once however often it is sent, and a replay reads what was first read."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from time import monotonic, time
from typing import Any, cast
from weakref import WeakValueDictionary

from .. import metrics
from ..execution.attempt import Call, current_call
from ..execution.claims import KEEP_VALUE
from ..execution.journal import DIGEST, VALUE, encode_reads, sha1
from ..execution.replay import DIVERGED, NOT_KEPT, SUPERSEDED, TOO_LATE, Replays
from ..hosts.thread_pools import is_untracked
from ..outcomes import NoSession, Unavailable
from ..redis.client import Link
from ..redis.commands import Argument
from ..settings import Settings

_VALUE = Path(__file__).with_name("value.lua").read_text()
_WRITE = Path(__file__).with_name("write.lua").read_text()
_SHA1_LENGTH = 40

Details = tuple[bytes, int | str, str]  # of a write: the value, its time to live, and the digest that it replaces


class _Changed(Exception):
    """Another writer came first. `current` is the value, or the size of a large one."""

    def __init__(self, current: bytes | int | None) -> None:
        self.current = current


class RedisState:
    """What the backends of one worker share."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self.link = link
        self.replays = Replays(link)
        self.read = link.script(_VALUE + "return read()", keys=1)
        self.read_if_small = link.script(_VALUE + "return read_if_small()", keys=1)
        self.write = link.script(_VALUE + KEEP_VALUE + _WRITE, keys=2, has_effect=True)
        # The steps of one call on one key keep their order, though a large value travels in another lane.
        self.call_turns: WeakValueDictionary[tuple[Call, str], asyncio.Lock] = WeakValueDictionary()
        # A worker's updates of one key take turns, so only workers race, not calls.
        self.update_turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self.result_bytes = settings.result_bytes
        self._record_seconds = settings.record_seconds

    def call(self) -> Call:
        """The current call. A step outside a call, or long after it, is a call of its own."""
        call = current_call.get()
        if call is None or (call.may_outlive_record and (time() + self.link.timeout) * 1000 > call.deadline):
            return Call(self.link.token(), self._record_seconds)
        return call


class RedisBackend:
    """The deployment's state, or with `session`, the key of a session's hash, that session's.

    Each read and write is a step of the current call, with a name in that call's journal.
    """

    __slots__ = ("_session", "_state")

    def __init__(self, state: RedisState, session: str = "") -> None:
        self._state = state
        self._session = session

    async def get(self, key: str) -> bytes | None:
        call = self._state.call()
        name = call.journal.name_read(self._scoped(key)) if call.is_journaled else ""
        async with await self._turn(call, key, name):
            is_recorded, value = await self._read(call, key, name)
            if name and not is_recorded:
                call.journal.add_read(name, value, self._state.result_bytes)
            return value

    async def add(self, key: str, amount: int) -> int:
        call = self._state.call()
        write = call.journal.name_write(self._scoped(key))
        if call.replay or (call, key) in self._state.call_turns:
            async with await self._turn(call, key, write):
                pass  # an addition is small, so no later step can overtake it
        return int(await self._write(call, key, write, f"add {amount}"))

    async def set(self, key: str, value: bytes, ttl: int | None) -> None:
        await self._write_in_turn(key, f"set {sha1(value)}", (value, ttl or "none", ""))

    async def delete(self, key: str) -> bool:
        return bool(await self._write_in_turn(key, "delete"))

    async def update(self, key: str, change: Callable[[bytes | None], bytes], ttl: int | None) -> bytes:
        """A read, and a write on the condition that the value is still the same. A replay calls `change` again."""
        state, call = self._state, self._state.call()
        write = call.journal.name_write(self._scoped(key))
        read = f"read for {write}"
        replay = state.replays.of(call)
        if replay and await replay.has(write) and not await replay.has(read):
            return await self._repeat_update_without_read(call, key, write)
        asked = monotonic()
        async with await self._turn(call, key, read), state.update_turns.setdefault(self._place(key), asyncio.Lock()):
            if state.link.fault and monotonic() > asked + state.link.timeout:
                raise call.error_for_step(Unavailable(f"Redis was unavailable for {state.link.timeout:g} s"))
            is_recorded, old = await self._read(call, key, read)
            while True:
                if call.is_journaled and not is_recorded:
                    call.journal.add_read(read, old, state.result_bytes)
                new, expected = change(old), sha1(old) if old else ""
                try:
                    digest = await self._write(call, key, write, "update", (new, ttl or "keep", expected))
                    break
                except _Changed as changed:
                    is_recorded, old = False, await self._fetch(call, key, changed)
        if digest[:_SHA1_LENGTH].decode() != sha1(new):
            raise call.diverged(DIVERGED)
        return new

    async def _repeat_update_without_read(self, call: Call, key: str, write: str) -> bytes:
        """Release 0.1.0 recorded an update's new value, after its digest, and not the old one."""
        new = (await self._write(call, key, write, "update", (b"", "keep", "unread")))[_SHA1_LENGTH:]
        if not new:
            raise call.diverged(NOT_KEPT)
        return new

    def _place(self, key: str) -> tuple[str, str]:
        return (self._session, key) if self._session else (self._state.link.prefix + key, "")

    def _scoped(self, key: str) -> str:
        return f"session:{key}" if self._session else key

    async def _turn(self, call: Call, key: str, step: str) -> asyncio.Lock:
        if replay := self._state.replays.of(call):
            await replay.before(step)  # first, since the writes that it waits for may need the turn
        return self._state.call_turns.setdefault((call, key), asyncio.Lock())

    async def _read(self, call: Call, key: str, name: str) -> tuple[bool, bytes | None]:
        """Whether an earlier attempt recorded this read, and the value that it saw, or else the current one."""
        replay = call.replay
        if replay is None or name not in replay.reads:
            return False, await self._fetch(call, key)
        entry = replay.reads[name]
        if entry.startswith(VALUE):
            return True, entry.removeprefix(VALUE) or None
        value = await self._fetch(call, key)
        if entry != DIGEST + sha1(value or b"").encode():
            raise replay.fail(NOT_KEPT)
        return True, value

    async def _fetch(self, call: Call, key: str, changed: _Changed | None = None) -> bytes | None:
        """A large value is asked for a second time, with its size, so that it travels in the bulk lane."""
        try:
            value: Any = changed.current if changed else await self._state.read_if_small(*self._place(key))
            if isinstance(value, int):
                value = await self._state.read(*self._place(key), reply_bytes=value)
        except Unavailable as failure:
            raise call.error_for_step(failure) from None
        return cast(bytes | None, value)

    async def _write_in_turn(self, key: str, operation: str, details: Details | None = None) -> bytes:
        call = self._state.call()
        write = call.journal.name_write(self._scoped(key))
        async with await self._turn(call, key, write):
            return await self._write(call, key, write, operation, details)

    async def _write(self, call: Call, key: str, write: str, operation: str, details: Details | None = None) -> bytes:
        state = self._state
        if replay := state.replays.of(call):
            await replay.before(write)
        elif is_untracked.get():
            await state.replays.forbid()
        call.begin_write()
        redis_key, field = self._place(key)
        arguments: tuple[Argument, ...] = details or ()
        if reads := call.journal.take_unsaved():
            arguments = (*(details or ("", "", "")), call.caller, encode_reads(reads))
        try:
            reply = await state.write(
                redis_key,
                state.link.records + call.record,
                field,
                write,
                call.deadline,
                replay.name if replay else "",
                operation,
                *arguments,
            )
            return reply if isinstance(reply, bytes) else _not_written(reply, call, write, operation)
        except (Unavailable, _Changed) as failure:
            call.effects -= 1
            call.journal.put_back(reads)
            raise (call.error_for_step(failure) if isinstance(failure, Unavailable) else failure) from None


def _not_written(reply: list[Any], call: Call, write: str, operation: str) -> bytes:
    match reply:
        case [b"repeat", bytes(entry)]:
            first_operation, _, result = entry.partition(b"=")
            if first_operation.decode() != operation:
                raise call.diverged(DIVERGED)
            metrics.replays.labels("write").inc()
            if call.replay:
                call.replay.repeated(write)
            return result
        case [b"changed", current]:
            raise _Changed(current)
        case [b"no session"]:
            raise NoSession("it has ended")
        case [b"superseded"]:
            raise call.diverged(SUPERSEDED)
    raise call.diverged(TOO_LATE)
