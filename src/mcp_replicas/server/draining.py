"""What a worker does between SIGTERM and its exit."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..transport.timers import spawn
from .worker import Worker


@contextlib.contextmanager
def drain_before_exit(worker: Worker, grace: float, on_drained: Callable[[float], None]) -> Iterator[None]:
    """Takes SIGTERM and SIGINT before the ASGI server does, and passes them on once the worker has drained.

    uvicorn waits for open streams to end before it tells the app of a shutdown, and only the app can end them.
    `on_drained` is given the seconds that are left of the grace, just before the ASGI server gets the signal.
    """
    loop = asyncio.get_running_loop()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}

    async def drain_then_exit(number: int) -> None:
        # gunicorn repeats SIGTERM, but a second Ctrl-C means now.
        if not worker.is_draining:
            deadline = loop.time() + grace
            await worker.drain()
            on_drained(deadline - loop.time())
        elif number == signal.SIGTERM:
            return
        signal.signal(number, handlers[number])
        signal.raise_signal(number)

    for number in numbers:
        signal.signal(number, lambda number, _: loop.call_soon_threadsafe(lambda: spawn(drain_then_exit(number))))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, handlers[number])
