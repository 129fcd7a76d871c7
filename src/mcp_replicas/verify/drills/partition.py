"""Cuts one replica off from Redis, while nginx still reaches it.

On Docker, the replica leaves Redis's network. A local process cannot be cut off without root or a firewall, so there
an extra replica reaches Redis through a relay that can go silent.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Self
from urllib.parse import quote

from ...deploy.docker import DockerRuntime
from ...deploy.launcher import run
from ...deploy.runtime import StackProcess
from ...deploy.stack import SETTLE_SECONDS, Stack
from ...settings import PREFIX

Cut = Callable[[], AbstractContextManager[None]]


@contextmanager
def replica_to_cut_from_redis(stack: Stack, primary: StackProcess) -> Iterator[tuple[StackProcess, Cut]]:
    """A replica that nginx uses, and a context manager within which its packets to and from Redis vanish."""
    if isinstance(stack.runtime, DockerRuntime):
        replica, network = stack.of("replica")[0], f"{stack.runtime.project_name}_data"
        yield replica, lambda: _disconnected(replica, network)
    else:
        host, _, port = primary.address.rpartition(":")
        with Relay(host, int(port)) as relay, _extra_replica(stack, relay.port) as replica:
            yield replica, relay.silenced


@contextmanager
def _disconnected(replica: StackProcess, network: str) -> Iterator[None]:
    try:
        run(["docker", "network", "disconnect", network, replica.handle], "Could not cut off")
        yield
    finally:
        networks = run(
            ["docker", "inspect", "--format={{json .NetworkSettings.Networks}}", replica.handle], "No replica"
        )
        if f'"{network}"' not in networks:
            run(["docker", "network", "connect", network, replica.handle], "Could not reconnect")


@contextmanager
def _extra_replica(stack: Stack, redis_port: int) -> Iterator[StackProcess]:
    """One more local replica, which finds Redis at this port. The others and the saved settings stay as they are."""
    deployment = stack.deployment
    password_file = quote(str(deployment.state_folder / "data/secrets/redis-password"))
    environment = deployment.environment | {
        f"{PREFIX}REDIS_URL": f"redis://127.0.0.1:{redis_port}?password_file={password_file}"
    }
    if deployment.ha:  # its URL names no Sentinels, but it must wait for a Redis replica as the others do
        environment.setdefault(f"{PREFIX}REDIS_ACKS", "1")
    usual = {replica.handle for replica in stack.of("replica")}

    def is_extra(process: StackProcess) -> bool:
        return process.role == "replica" and process.handle not in usual

    try:
        Stack(deployment.model_copy(update={"environment": environment})).runtime.add_replicas(1)
        stack.health.wait(is_extra)
        stack.runtime.rebalance()
        time.sleep(SETTLE_SECONDS)
        yield next(filter(is_extra, stack.runtime.processes()))
    finally:
        stack.runtime.remove(list(filter(is_extra, stack.runtime.processes())))
        stack.runtime.rebalance()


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
