"""A worker's way to send commands to Redis."""

import asyncio
import hashlib
import secrets
from itertools import count
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

from ..quota import SHARE
from ..settings import Settings
from .address import Address
from .commands import Argument, pack_command, unawaited
from .durability import Durability
from .pipeline import ATTEMPT_TIMEOUT as ATTEMPT_TIMEOUT
from .pipeline import Command, Pipeline

FORMAT = 1
BULK_BYTES = 32 * 2**10

Lane = Literal["main", "bulk", "streams"]

_PRELUDE = Path(__file__).with_name("prelude.lua").read_text()


class Script(Protocol):
    """A Lua script as a function of its keys and arguments. `reply_bytes` announces a large reply."""

    def __call__(self, *arguments: Argument, reply_bytes: int = 0) -> "asyncio.Future[Any]": ...


class RedisClient:
    """Sends each command on one of three pipelines, called lanes, so that large ones hold up no write or lease.

    - `main` carries whatever is small.
    - `bulk` takes from it any command that moves more than `BULK_BYTES`.
    - `streams` carries the logs of events, whatever their size, since those must stay in order.

    Commands are resent through faults, and fail as `Pipeline` describes.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.redis_url is not None
        self.address = Address(settings.redis_url.get_secret_value())
        # One hash tag for the deployment: a script touches a value, its call's record and a quota together.
        self.prefix = f"mcpr{FORMAT}:{{{settings.name}}}:"
        self.records = f"{self.prefix}call:"
        self.timeout = settings.redis_timeout
        constants = {
            "PREFIX": f"'{self.prefix}'",
            "RECORD_MS": settings.record_seconds * 1000,
            "KEY_MS": settings.idempotency_seconds * 1000,
            "RECORD_BYTES": settings.record_bytes,
            "BULK_BYTES": BULK_BYTES,
            "SHARE": SHARE,
        }
        self._constants = "".join(f"local {name} = {value}\n" for name, value in constants.items())
        self._sources: list[str] = []
        durability = Durability(settings, self.prefix, has_sentinels=bool(self.address.sentinels))
        self._lanes = {lane: Pipeline(self.address, durability, self._sources, self.timeout) for lane in get_args(Lane)}
        self._main = self._lanes["main"]
        self._future = asyncio.get_running_loop().create_future
        self._tokens = map(f"{secrets.token_hex(8)}.{{}}".format, count())

    @property
    def fault(self) -> str | None:
        """Why Redis is unavailable, if it is."""
        return self._main.fault

    def script(
        self,
        source: str,
        *,
        keys: int = 0,
        has_effect: bool = False,
        lane: Lane = "main",
        when_full: bool = False,
        patience: float | None = None,
    ) -> Script:
        """Registers a script. That must be done before `run`.

        `has_effect`: it changes the user's data. `when_full`: it may write beyond Redis's maxmemory, so it must
        write little. `patience`: how long it waits for Redis, instead of `redis_timeout`.
        """
        source = ("#!lua flags=allow-oom\n" if when_full else "") + self._constants + _PRELUDE + source
        self._sources.append(source)
        head = (b"EVALSHA", hashlib.sha1(source.encode()).hexdigest().encode(), b"%d" % keys)
        usual = self._lanes[lane]
        large = self._lanes["bulk" if lane == "main" else lane]
        seconds, new_future = patience or self.timeout, self._future

        def run(*arguments: Argument, reply_bytes: int = 0) -> "asyncio.Future[Any]":
            packed, answer = pack_command(head + arguments), new_future()
            size = len(packed) + reply_bytes
            (large if size > BULK_BYTES else usual).send(Command(packed, size, has_effect, seconds, answer))
            return answer

        return run

    def call(self, *command: Argument) -> "asyncio.Future[Any]":
        """For a small command that leaves the user's data alone."""
        packed, answer = pack_command(command), self._future()
        self._main.send(Command(packed, len(packed), False, self.timeout, answer))
        return answer

    def token(self) -> str:
        """Text that no other worker, and no other call of this method, has."""
        return next(self._tokens)

    async def ping(self) -> bool:
        """Whether Redis soon answers."""
        unawaited(answer := self.call("PING"))
        await asyncio.wait([answer], timeout=ATTEMPT_TIMEOUT / 2)
        return answer.done() and answer.exception() is None

    async def flush(self) -> None:
        """Gives what is still queued a moment to get through."""
        if answers := [answer for lane in self._lanes.values() for answer in lane.unanswered()]:
            await asyncio.wait(answers, timeout=ATTEMPT_TIMEOUT)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for lane in self._lanes.values():
                tasks.create_task(lane.run())
