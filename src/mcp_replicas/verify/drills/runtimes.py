"""The parts of faults that are done differently on Docker and with local processes."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from urllib.parse import quote

from ...deploy.docker import DockerRuntime
from ...deploy.launcher import run
from ...deploy.runtime import StackProcess
from ...deploy.stack import SETTLE_SECONDS, Stack
from ...errors import SetupError
from ...settings import PREFIX
from .relay import Relay

Cut = Callable[[], AbstractContextManager[None]]


def empty_folder(stack: Stack, node: StackProcess) -> None:
    """Delete every file of a Redis node. It runs on unaware, since the files that it has open stay usable."""
    if isinstance(stack.runtime, DockerRuntime):
        find = ["docker", "exec", node.handle, "find", "/data"]
    else:
        find = ["find", f"{stack.deployment.state_folder / 'data' / node.name}/"]
    deleted = run([*find, "-mindepth", "1", "-delete", "-print"], f"Could not empty the folder of {node.name}")
    if ".aof" not in deleted:
        raise SetupError(f"The folder of {node.name} held no data, so this drill would show nothing")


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
