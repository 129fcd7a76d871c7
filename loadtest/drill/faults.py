"""The faults. Each injects itself, marks the moments, and undoes itself even if interrupted."""

import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mcp_replicas.errors import SetupError
from mcp_replicas.stack import high_availability, status
from mcp_replicas.stack.docker import Docker
from mcp_replicas.stack.runtime import Process
from mcp_replicas.stack.stack import Stack

Mark = Callable[[str], None]
Tolerated = Literal["nothing", "calls under way", "any call"]

REPEATS = 3
DROPS = 25


@dataclass(frozen=True)
class Fault:
    inject: Callable[[Stack, Mark], None]
    may_fail: Tolerated
    needs: Literal["", "the bundled Redis", "HA=1", "Docker", "two replicas"] = ""

    def lacks(self, stack: Stack) -> bool:
        deployment = stack.deployment
        has = {
            "": True,
            "the bundled Redis": deployment.has_own_redis,
            "HA=1": deployment.ha,
            "Docker": deployment.runtime == "docker" and deployment.replicas > 1,
            "two replicas": deployment.replicas > 1,
        }
        return not has[self.needs]


def recover(stack: Stack) -> None:
    stack.health.wait(lambda _: True, may_have_crashed=True)
    if stack.deployment.ha:
        high_availability.wait_until_protected(stack.runtime)


def _kill_worker(stack: Stack, mark: Mark) -> None:
    for replica in stack.of("replica")[:REPEATS]:
        mark("kill -9 worker")
        stack.runtime.kill_worker(replica)
        time.sleep(1.5)
        recover(stack)


def _kill(stack: Stack, mark: Mark, process: Process) -> None:
    mark(f"kill -9 {process.role}")
    stack.runtime.signal(process, signal.SIGKILL)
    stack.runtime.revive(process)
    time.sleep(0.5)  # so that `recover` does not see the old process


def _kill_replica(stack: Stack, mark: Mark) -> None:
    for replica in stack.of("replica")[:REPEATS]:
        _kill(stack, mark, replica)
        recover(stack)


def _freeze(stack: Stack, mark: Mark, process: Process, seconds: float) -> None:
    mark(f"freeze {process.role}")
    stack.runtime.signal(process, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        mark("thaw")
        stack.runtime.signal(process, signal.SIGCONT)


def _freeze_replica(stack: Stack, mark: Mark) -> None:
    _freeze(stack, mark, stack.of("replica")[0], stack.deployment.settings.replica_timeout + 3)


def _freeze_replica_long(stack: Stack, mark: Mark) -> None:
    settings = stack.deployment.settings
    _freeze(stack, mark, stack.of("replica")[0], settings.record_seconds + settings.replica_timeout)


def _roll_out(stack: Stack, mark: Mark) -> None:
    mark("rollout")
    stack.rollout()
    mark("done")


def _scale(stack: Stack, mark: Mark) -> None:
    usual = stack.deployment.replicas
    try:
        for count in (usual + 2, 1):
            mark(f"scale to {count}")
            stack.scale(count)
            time.sleep(1)
    finally:
        mark(f"scale to {usual}")
        stack.scale(usual)


def _restart_nginx(stack: Stack, mark: Mark) -> None:
    _kill(stack, mark, stack.of("nginx")[0])


def _primary(stack: Stack) -> Process:
    if primary := high_availability.primary(stack.runtime):
        return primary
    raise SetupError("Redis has no single primary")


def _kill_redis(stack: Stack, mark: Mark) -> None:
    _kill(stack, mark, _primary(stack))


def _freeze_redis(stack: Stack, mark: Mark) -> None:
    _freeze(stack, mark, _primary(stack), stack.deployment.settings.redis_timeout + 4)


def _drop_replies(stack: Stack, mark: Mark) -> None:
    """Commands that waited out a pause run in order, and a kill that waited behind them discards their replies."""
    repeats = _repeats(stack)
    command = stack.runtime.redis_cli(_primary(stack))
    mark("dropping replies")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as cli:
        assert cli.stdin is not None
        for _ in range(DROPS):
            time.sleep(0.2)
            cli.stdin.write(b"CLIENT PAUSE 60 ALL\n")
            time.sleep(0.05)
            cli.stdin.write(b"CLIENT KILL TYPE normal\n")
    mark("done")
    if _repeats(stack) == repeats:
        raise SetupError("No write was resent, so this drill showed nothing")


def _repeats(stack: Stack) -> int:
    return sum(status.totals(stack, replica)["mcp_replicas_replays_total"] for replica in stack.of("replica"))


def _kill_primary(stack: Stack, mark: Mark) -> None:
    """Kept down until another has taken over, which a quick restart would forestall."""
    primary = _primary(stack)
    mark("kill -9 primary")
    stack.runtime.signal(primary, signal.SIGKILL)
    try:
        stack.runtime.remove([primary])
        high_availability.wait_for(lambda: bool(high_availability.primary(stack.runtime)), "No node took over")
        mark("failed over")
        time.sleep(3)
    finally:
        stack.runtime.start_redis([primary.name])


def _cut_network(stack: Stack, mark: Mark) -> None:
    assert isinstance(stack.runtime, Docker)
    mark("cut off")
    with stack.runtime.cut_off(stack.of("replica")[0]):
        time.sleep(stack.deployment.settings.replica_timeout + 3)
        mark("reconnect")


FAULTS = {
    "kill-worker": Fault(_kill_worker, "calls under way", "two replicas"),
    "kill-replica": Fault(_kill_replica, "calls under way", "two replicas"),
    "freeze-replica": Fault(_freeze_replica, "calls under way", "two replicas"),
    "freeze-replica-long": Fault(_freeze_replica_long, "calls under way", "two replicas"),
    "rollout": Fault(_roll_out, "nothing"),
    "scale": Fault(_scale, "nothing"),
    "restart-nginx": Fault(_restart_nginx, "any call"),
    "kill-redis": Fault(_kill_redis, "calls under way", "the bundled Redis"),
    "freeze-redis": Fault(_freeze_redis, "any call", "the bundled Redis"),
    "drop-replies": Fault(_drop_replies, "nothing", "the bundled Redis"),
    "kill-primary": Fault(_kill_primary, "calls under way", "HA=1"),
    "cut-network": Fault(_cut_network, "calls under way", "Docker"),
}
