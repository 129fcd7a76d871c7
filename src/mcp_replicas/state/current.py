"""Which backend this process uses, and on which event loop."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..execution.attempt import current_call
from ..hosts.thread_pools import as_untracked
from ..redis.client import Link
from ..settings import Settings
from .backend import Backend
from .memory import MemoryBackend
from .redis import RedisBackend, RedisState

_T = TypeVar("_T")


@dataclass
class Home:
    backend: Backend
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    session: Backend | None = None  # over stdio the process is the session
    pump: "asyncio.Task[None] | None" = None

    def submit(self, operation: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Runs in a copy of the caller's context, so the current call goes along."""
        return asyncio.run_coroutine_threadsafe(operation if current_call.get() else as_untracked(operation), self.loop)


# Without Redis. It outlives each home, so that what a server writes while it is imported is there when it serves.
memory = MemoryBackend()

_home: Home | None = None
_inherited: list[Home | None] = []
_starting = threading.Lock()


def settle(home: Home | None) -> None:
    """An HTTP worker gives its own loop and link while it runs."""
    global _home
    _home = home


def find() -> Home:
    return _home or _start_alone()


def _start_alone() -> Home:
    """Over stdio, in a script or in a test, state gets a thread of its own and serves any loop or thread."""
    with _starting:
        if _home is None:
            settings = Settings.read(os.environ)
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="mcp-replicas-state", daemon=True).start()
            settle(asyncio.run_coroutine_threadsafe(_open(settings), loop).result())
        assert _home is not None
        return _home


async def _open(settings: Settings) -> Home:
    if not settings.uses_redis:
        return Home(memory)
    link = Link(settings)
    return Home(RedisBackend(RedisState(link, settings)), pump=asyncio.create_task(link.run()))


def _after_fork() -> None:
    """Threads and loops do not survive a fork. The old home is kept, since finalizing its task would warn."""
    _inherited.append(_home)
    settle(None)


os.register_at_fork(after_in_child=_after_fork)
