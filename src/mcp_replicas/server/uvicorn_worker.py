"""gunicorn's worker class: uvicorn, with what this deployment needs of it."""

import asyncio
import os
import signal
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn_worker import UvicornWorker

_MAX_JOINED_BYTES = 2**16


class _JoiningTransport:
    """Sends a response's head together with its body.

    uvicorn writes them apart. nginx cannot fail over once it has a head, so a worker killed between the
    two writes would fail a call that another replica could have answered. It also saves a system call.
    """

    __slots__ = ("_call_soon", "_head", "_transport", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            head, self._head = self._head, b""
            if len(data) <= _MAX_JOINED_BYTES:
                self._transport.write(head + data)
            else:
                self._transport.writelines((head, data))
        elif data[:10] == b"HTTP/1.1 2":
            self._head = data
            self._call_soon(self._flush)
        else:
            self._transport.write(data)

    def _flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport)))


class Worker(UvicornWorker):  # type: ignore[misc]
    CONFIG_KWARGS = {  # noqa: RUF012
        "loop": "uvloop",
        "http": _Protocol,
        "lifespan": "on",
        "access_log": False,  # nginx has it
        "proxy_headers": False,  # the stamp names the client
        "server_header": False,
        "date_header": False,  # nginx adds its own
        "timeout_notify": 0,
        "timeout_graceful_shutdown": 2,  # starts after the app has drained
    }

    async def callback_notify(self) -> None:
        self.notify()
        if os.getppid() != self.ppid:  # the master was killed, and its successor needs the port
            signal.raise_signal(signal.SIGTERM)
