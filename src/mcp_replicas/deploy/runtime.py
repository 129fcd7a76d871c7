"""The interface that Docker and local processes share."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from ..errors import SetupError

# A trial is a replica that nginx does not know, by which `up` finds out whether a change can start.
Role = Literal["nginx", "replica", "trial", "redis", "sentinel"]
STOP_ORDER: tuple[Role, ...] = ("trial", "replica", "nginx", "sentinel", "redis")

REDIS_NODES = ("redis", "redis-2", "redis-3")
SENTINELS = ("sentinel-1", "sentinel-2", "sentinel-3")
PROBE_SECONDS = 3


@dataclass(frozen=True)
class Process:
    role: Role
    name: str
    pid: int | None
    address: str
    handle: str  # the runtime's own name for it
    has_crashed: bool = False
    is_stopping: bool = False
    revision: str = ""  # of the deployment that a replica was started for


class Runtime(Protocol):
    def prepare(self) -> None:
        """Builds the image, or installs the programs and the server's dependencies."""

    def discard_other_builds(self) -> None:
        """Deletes what was prepared for other deployments, as far as no replica needs it."""

    def check_app(self, *options: str) -> None:
        """Runs `serve` with options that only check, without touching what runs."""

    def check_nginx(self) -> None:
        """Has nginx test its config, without touching what runs."""

    def start_trial(self) -> None: ...

    def start_redis(self, names: Sequence[str]) -> None:
        """Those of `REDIS_NODES` and `SENTINELS` that are not running. Generates the secrets first."""

    def add_replicas(self, count: int) -> None: ...

    def start_nginx(self) -> None: ...

    def rebalance(self) -> None:
        """Lets nginx know that the replicas have changed."""

    def remove(self, processes: Sequence[Process]) -> None:
        """Stops them gracefully, together."""

    def erase(self, names: Sequence[str]) -> None:
        """The data of these Redis nodes and Sentinels."""

    def down(self, *, wipe: bool) -> None: ...

    def has_orphans(self) -> bool:
        """Whether processes run that `processes` cannot list, since their supervisor is gone. `down` stops them."""

    def processes(self) -> list[Process]:
        """Oldest first."""

    def fetch(self, replica: Process, path: Literal["/readyz", "/metrics"]) -> str:
        """The body, or "" if there is no answer."""

    def redis_cli(self, process: Process) -> list[str]:
        """A command line, which takes more arguments or commands on stdin."""

    def log_of(self, process: Process) -> str: ...

    def show_logs(self, *, follow: bool) -> None: ...

    def signal(self, process: Process, number: int) -> None:
        """To the process and all its children."""

    def kill_worker(self, replica: Process) -> None: ...

    def revive(self, process: Process) -> None:
        """Starts it again after it was killed, unless the runtime does that itself."""


def run(
    command: Sequence[str | Path],
    failure: str,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    is_daemon: bool = False,
) -> str:
    """Unless it is a daemon, the program inherits the folder's lock."""
    done = subprocess.run(
        command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, close_fds=is_daemon
    )
    if done.returncode:
        lines = [line.removeprefix("Error: ") for line in (done.stdout + done.stderr).strip().splitlines()]
        raise SetupError("\n".join([f"{failure}:", *lines[-25:]]))
    return done.stdout


def probe(command: Sequence[str], seconds: float = PROBE_SECONDS) -> str:
    """Its output, or "" if it hangs."""
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds).stdout
    except subprocess.TimeoutExpired:
        return ""
