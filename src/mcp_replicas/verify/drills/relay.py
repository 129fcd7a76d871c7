"""A TCP relay that can go silent, which cuts a local process off without root or a firewall."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Self


class Relay:
    """Listens on a free loopback port while its `with` block runs, and passes each connection on to one address."""

    def __init__(self, host: str, port: int) -> None:
        self._target = (host, port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._done = asyncio.Event()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._done.set)
        self._thread.join()

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """Nothing passes and no connection is reset. What was sent meanwhile arrives afterwards, as TCP resends it."""
        try:
            self._loop.call_soon_threadsafe(self._flowing.clear)
            yield
        finally:
            self._loop.call_soon_threadsafe(self._flowing.set)

    def _run(self) -> None:
        with self._runner:  # leaving it cancels the connections that are still open
            self._runner.run(self._serve())

    async def _serve(self) -> None:
        with closing(await asyncio.start_server(self._connect, sock=self._listener)):
            await self._done.wait()

    async def _connect(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError, asyncio.CancelledError):
            from_target, to_target = await asyncio.open_connection(*self._target)
            await asyncio.gather(self._copy(from_client, to_target), self._copy(from_target, to_client))

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with closing(sink), suppress(OSError):
            while data := await source.read(2**16):
                await self._flowing.wait()
                sink.write(data)
                await sink.drain()
