"""Follows Redis streams on one connection. Unlike pub/sub, a stream can be caught up with after a fault."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from redis.asyncio.connection import AbstractConnection

from .client import RedisClient
from .commands import Argument, exchange, pack_command, unawaited
from .pipeline import ATTEMPT_TIMEOUT, RECONNECT_DELAY

logger = logging.getLogger(__name__)

BLOCK_MS = 1000
PRESENCE_MS = 3000
LOGS = ("signals", "changes")
LOG_ENTRIES = 10_000
LOG_ENTRY_BYTES = 2304  # room for a notification about the longest URI that a session may subscribe to

# For the scripts that call `tell` or `broadcast`.
MESSAGES_LUA = (
    f"local LOG_ENTRIES, LOG_ENTRY_BYTES = {LOG_ENTRIES}, {LOG_ENTRY_BYTES}\n"
    + Path(__file__).with_name("messages.lua").read_text()
)

_NEWEST = """
local newest = redis.call('XREVRANGE', PREFIX .. ARGV[1], '+', '-', 'COUNT', 1)[1]
return newest and newest[1] or broadcast(ARGV[1], '')
"""
# Workers of release 0.1 leave the value empty. sessions/reply.lua tells them from newer ones by that.
_ANNOUNCE = f"redis.call('SET', KEYS[1], '2', 'PX', {PRESENCE_MS})"


@dataclass
class Feed:
    """One stream that the mailbox follows.

    `hear` gets each message, with `position` already at it. A log also has empty messages, which only take up a
    position. `restarted` is called when `position` is set to the log's end, and then `missed` if that skipped any.
    """

    hear: Callable[[bytes], object] = lambda message: None
    restarted: Callable[[], None] = lambda: None
    missed: Callable[[], None] = lambda: None
    position: bytes = b"0-0"


class Subscriber:
    """The worker's own inbox, and two logs that all workers follow."""

    def __init__(self, redis: RedisClient, worker: str) -> None:
        self.inbox, self.signals, self.changes = Feed(), Feed(), Feed()
        self.following = asyncio.Event()
        self._redis = redis
        self._presence = f"{redis.prefix}worker:{worker}"
        self._logs = dict(zip(LOGS, (self.signals, self.changes), strict=True))
        # The inbox comes first, so that a subscription is known before the change that followed it.
        self._inbox_key = f"{redis.prefix}inbox:{worker}"
        self._feeds = {self._inbox_key: self.inbox} | {redis.prefix + log: feed for log, feed in self._logs.items()}
        self._newest = redis.script(MESSAGES_LUA + _NEWEST, when_full=True)
        self._set_presence = redis.script(_ANNOUNCE, keys=1, when_full=True)

    async def be_present(self) -> None:
        """Others take a worker for dead once this key is gone."""
        try:
            while True:
                await asyncio.wait([self._announce()])
                await asyncio.sleep(PRESENCE_MS / 3000)
        finally:
            unawaited(self._redis.call("DEL", self._presence, self._inbox_key))

    def _announce(self) -> "asyncio.Future[object]":
        unawaited(answer := self._set_presence(self._presence))
        return answer

    async def run(self) -> None:
        while True:
            connection = None
            try:
                async with asyncio.timeout(ATTEMPT_TIMEOUT):
                    connection = await self._redis.address.connect()
                await self._announce()
                while True:
                    await self._read(connection)
            except Exception as error:
                logger.debug("The mailbox will reconnect: %s", error)
                await asyncio.sleep(RECONNECT_DELAY)
            finally:
                if connection:
                    await connection.disconnect(nowait=True)

    async def _read(self, connection: AbstractConnection) -> None:
        positions = [feed.position for feed in self._feeds.values()]
        block = ("BLOCK", BLOCK_MS) if self.following.is_set() else ("COUNT", 1)
        # While the last entry heard is still in a log, nothing after it was trimmed or lost in a failover.
        checks = [
            ("XRANGE", self._redis.prefix + log, feed.position, feed.position) for log, feed in self._logs.items()
        ]
        commands: list[tuple[Argument, ...]] = [("XREAD", *block, "STREAMS", *self._feeds, *positions), *checks]
        async with asyncio.timeout(BLOCK_MS / 1000 + ATTEMPT_TIMEOUT):
            streams, *intact = await exchange(connection, [pack_command(command) for command in commands])
        if isinstance(streams, Exception):
            raise streams
        news = {key.decode(): entries for key, entries in streams or ()}
        for (log, feed), found in zip(self._logs.items(), intact, strict=True):
            if not found:
                news.pop(self._redis.prefix + log, None)
                feed.position = await self._newest(log)
                feed.restarted()
                if self.following.is_set():
                    feed.missed()
        self.following.set()
        for key, entries in news.items():
            self._deliver(self._feeds[key], entries)

    def _deliver(self, feed: Feed, entries: list[tuple[bytes, tuple[bytes, bytes]]]) -> None:
        for feed.position, (_, message) in entries:
            try:
                feed.hear(message)
            except Exception:
                logger.exception("Could not handle a message from another worker")
        if feed is self.inbox:
            unawaited(self._redis.call("XTRIM", self._inbox_key, "MINID", feed.position))
