"""One connection that carries the commands of all of a worker's calls, in pipelined batches."""

import asyncio
import hashlib
import logging
import re
import secrets
from collections import deque
from collections.abc import Callable
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, cast

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from .. import metrics
from ..outcomes import OutcomeUnknown, Unavailable
from ..quota import SHARE
from ..settings import Settings
from .address import Address

logger = logging.getLogger(__name__)

FORMAT = 1
ATTEMPT_TIMEOUT = 2.0
RECONNECT_DELAY = 0.1
BATCH_BYTES = 8 * 2**20

Argument = bytes | str | int
Script = Callable[..., "asyncio.Future[Any]"]

pack_command = cast(Callable[[tuple[Argument, ...]], bytes], hiredis.pack_command)  # its stub allows one item

_PRELUDE = Path(__file__).with_name("prelude.lua").read_text()


class _Command:
    __slots__ = ("answer", "deadline", "has_effect", "packed", "sends")

    def __init__(self, packed: bytes, has_effect: bool, answer: "asyncio.Future[Any]", deadline: float) -> None:
        self.packed = packed
        self.has_effect = has_effect
        self.answer = answer
        self.deadline = deadline
        self.sends = 0


class Link:
    """Resends through faults until `redis_timeout`, so every command must be safe to repeat.

    A command that fails raises `OutcomeUnknown` if it may have had an effect, and otherwise `Unavailable`.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.redis_url is not None
        self.address = Address(settings.redis_url.get_secret_value())
        # One hash tag for the deployment: a script touches a value, its call's record and a budget together.
        self.prefix = f"mcpr{FORMAT}:{{{settings.name}}}:"
        self.records = f"{self.prefix}call:"
        self.fault: str | None = "not connected yet"
        self.timeout = settings.redis_timeout
        self._acks = int(bool(self.address.sentinels)) if settings.redis_acks is None else settings.redis_acks
        self._constants = (
            f"local PREFIX, RECORD_MS, RECORD_BYTES, RESULT_BYTES, SHARE = '{self.prefix}', "
            f"{settings.record_seconds * 1000}, {settings.record_bytes}, {settings.result_bytes}, {SHARE}\n"
        )
        self._sources: list[str] = []
        self._queue: deque[_Command] = deque()
        self._work = asyncio.Event()
        self._connection: AbstractConnection | None = None
        self._future = asyncio.get_running_loop().create_future
        self._tokens = map(f"{secrets.token_hex(8)}.{{}}".format, count())

    def script(self, source: str, *, keys: int = 0, has_effect: bool = False) -> Script:
        """A Lua script as a function of its keys and arguments. `has_effect` is about the user's data."""
        source = self._constants + _PRELUDE + source
        self._sources.append(source)
        head = (b"EVALSHA", hashlib.sha1(source.encode()).hexdigest().encode(), b"%d" % keys)
        return lambda *arguments: self._enqueue(head + arguments, has_effect)

    def call(self, *command: Argument) -> "asyncio.Future[Any]":
        return self._enqueue(command, False)

    def token(self) -> str:
        """Text that no other worker, and no other call of this method, has."""
        return next(self._tokens)

    async def flush(self) -> bool:
        """Whether Redis soon answered everything sent so far."""
        unawaited(answer := self.call("PING"))
        await asyncio.wait([answer], timeout=ATTEMPT_TIMEOUT / 2)
        return answer.done() and answer.exception() is None

    def _enqueue(self, command: tuple[Argument, ...], has_effect: bool) -> "asyncio.Future[Any]":
        answer = self._future()
        self._queue.append(_Command(pack_command(command), has_effect, answer, monotonic() + self.timeout))
        self._work.set()
        return answer

    async def run(self) -> None:
        """One batch is in flight at a time, so a batch grows with the load, and shares one fsync."""
        try:
            while True:
                await self._work.wait()
                try:
                    async with asyncio.timeout(ATTEMPT_TIMEOUT):
                        await self._send_batch(self._connection or await self._connect())
                except Exception as error:  # whatever it was, calls must not wait for ever
                    await self._recover(str(error) or "no answer")
                if not self._queue:
                    self._work.clear()
        finally:
            await self._disconnect()

    async def _connect(self) -> AbstractConnection:
        self._connection = connection = await self.address.connect()
        scripts = [pack_command(("SCRIPT", "LOAD", source)) for source in self._sources]
        memory, *_ = await exchange(connection, [pack_command(("INFO", "memory")), *scripts])
        if isinstance(memory, bytes) and not re.search(rb"maxmemory:0\r|maxmemory_policy:noeviction", memory):
            raise exceptions.ConnectionError("it may evict counts: set its maxmemory-policy to noeviction")
        return connection

    async def _send_batch(self, connection: AbstractConnection) -> None:
        batch, size = [], 0
        for command in self._queue:
            command.sends += 1
            batch.append(command.packed)
            if (size := size + len(command.packed)) > BATCH_BYTES:
                break
        replies = await self._replicated(connection, batch) if self._acks else await exchange(connection, batch)
        if self.fault:
            logger.info("Connected to Redis")
            self.fault = None
        for reply in replies:
            command = self._queue.popleft()
            if command.sends > 1 and command.has_effect:
                metrics.replays.labels("resend").inc()
            if command.answer.done():
                continue
            if isinstance(reply, Exception):
                _fail(command, f"Redis refused it: {reply}", command.sends > 1)
            else:
                command.answer.set_result(reply)

    async def _replicated(self, connection: AbstractConnection, batch: list[bytes]) -> list[Any]:
        # WAIT covers only this connection's last write, and a repeat or a read makes none: so write first.
        barrier = pack_command(("SET", self.prefix + "barrier", ""))
        *replies, written, acks = await exchange(
            connection, [*batch, barrier, pack_command(("WAIT", self._acks, 1000))]
        )
        if isinstance(written, Exception) or isinstance(acks, Exception) or acks < self._acks:
            raise exceptions.ConnectionError("too few Redis replicas confirmed the write")
        return replies

    async def _recover(self, cause: str) -> None:
        if self.fault != cause:
            logger.warning("Redis is unavailable: %s", cause)
        self.fault = cause
        await self._disconnect()
        while self._queue and self._queue[0].deadline < monotonic():
            command = self._queue.popleft()
            if not command.answer.done():
                _fail(command, f"Redis was unavailable for {self.timeout:g} s", command.sends > 0)
        await asyncio.sleep(RECONNECT_DELAY)

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)


async def exchange(connection: AbstractConnection, commands: list[bytes]) -> list[Any]:
    """One reply or refusal for each command. Raises where reconnecting may help."""
    await connection.send_packed_command(b"".join(commands), check_health=False)
    replies = []
    for _ in commands:
        try:
            replies.append(await connection.read_response())
        except (exceptions.NoScriptError, exceptions.ReadOnlyError, exceptions.MasterDownError):
            raise
        except exceptions.ResponseError as error:
            if str(error).startswith(("NOREPLICAS", "BUSY", "UNBLOCKED")):
                raise
            replies.append(error)
    return replies


def unawaited(answer: "asyncio.Future[Any]") -> None:
    """For a command whose failure others already handle: the link logs the fault, and records expire."""
    answer.add_done_callback(lambda done: done.cancelled() or done.exception())


def _fail(command: _Command, cause: str, may_have_run: bool) -> None:
    command.answer.set_exception(OutcomeUnknown(cause) if may_have_run and command.has_effect else Unavailable(cause))
