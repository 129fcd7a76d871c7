"""Cuts one replica off from Redis, while nginx still reaches it.

On Docker, the replica leaves Redis's network. A local process cannot be cut off without root or a firewall, so there
an extra replica reaches Redis through a relay that can go silent.
"""

import select
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any
from urllib.parse import quote

from ...deploy.docker import DockerRuntime
from ...deploy.runtime import StackProcess
from ...deploy.stack import Stack
from ...settings import PREFIX

Cut = Callable[[], AbstractContextManager[None]]


@contextmanager
def replica_to_cut_from_redis(stack: Stack, primary: StackProcess) -> Iterator[tuple[StackProcess, Cut]]:
    """A replica that nginx uses, and a context manager within which its packets to and from Redis vanish."""
    runtime = stack.runtime
    if isinstance(runtime, DockerRuntime):
        replica = stack.of("replica")[0]
        yield replica, lambda: runtime.cut_off(replica, "data")
    else:
        with Relay(primary.address) as relay, _with_redis_at(stack, relay.port).extra_replica() as replica:
            yield replica, relay.silenced


def _with_redis_at(stack: Stack, port: int) -> Stack:
    """The same local stack, except that the replicas which it starts find Redis at this port."""
    deployment = stack.deployment.model_copy(deep=True)
    password_file = quote(str(deployment.state_folder / "data/secrets/redis-password"))
    deployment.environment[f"{PREFIX}REDIS_URL"] = f"redis://127.0.0.1:{port}?password_file={password_file}"
    if deployment.ha:  # the URL names no Sentinels, but they must wait for a Redis replica as the others do
        deployment.environment.setdefault(f"{PREFIX}REDIS_ACKS", "1")
    return Stack(deployment)


class Relay(socketserver.ThreadingTCPServer):
    """Listens on a free loopback port until its `with` block ends, and passes each connection on to one address."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port = self.server_address[1]
        host, _, port = address.rpartition(":")
        self._target = (host, int(port))
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """Nothing passes and no connection is reset. What was sent meanwhile arrives afterwards, as TCP resends it."""
        try:
            self._flowing.clear()
            yield
        finally:
            self._flowing.set()

    def finish_request(self, client: Any, _: object) -> None:
        """socketserver calls this in a thread for each connection, which it closes afterwards."""
        with suppress(OSError), socket.create_connection(self._target) as target:
            other_end = {client: target, target: client}
            for end in other_end:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                readable, _, _ = select.select(other_end, (), ())
                for source in readable:
                    data = source.recv(2**16)
                    if not data:
                        return
                    self._flowing.wait()
                    other_end[source].sendall(data)
