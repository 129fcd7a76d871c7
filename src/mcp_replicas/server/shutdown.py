"""uvicorn waits for open streams before it tells the app of a shutdown, so get ahead of its signal handlers."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..transport.reply import spawn
from .worker import Worker

# Together less than the 2 s that uvicorn waits for its connections at the least.
SIBLINGS_SECONDS = 0.3  # for the replica's other workers to stop listening too
IDLE_SECONDS = 1.0


@contextlib.contextmanager
def drain_before_exit(worker: Worker, on_drained: Callable[[float], None]) -> Iterator[None]:
    """`on_drained` is given the seconds that are left of the grace, just before the ASGI server gets the signal."""
    loop = asyncio.get_running_loop()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}

    async def drain_then_exit(number: int) -> None:
        # gunicorn repeats SIGTERM, but a second Ctrl-C means now.
        if not worker.traffic.is_draining:
            deadline = loop.time() + worker.settings.grace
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


def announcing_close(protocol: Any) -> type:
    """uvicorn's HTTP `protocol`, changed so that a shutdown does not close a connection that nginx is about to use.

    nginx never repeats a POST that it has sent on a connection which then closed. So each connection ends with a
    response that says `Connection: close`, or after nginx has left it unused for a while.
    """

    class Protocol(protocol):  # type: ignore[misc]
        def shutdown(self) -> None:
            # Not at once: nginx would connect anew, and a listener that closes resets what it has not accepted yet.
            self.loop.call_later(SIBLINGS_SECONDS, self._close_after_next_response)

        def _close_after_next_response(self) -> None:
            self.retire(within=IDLE_SECONDS)
            self.timeout_keep_alive = IDLE_SECONDS
            if self.cycle is None or self.cycle.response_complete:
                self.loop.call_later(IDLE_SECONDS, super().shutdown)

    return Protocol
