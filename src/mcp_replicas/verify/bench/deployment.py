"""One contender's nginx, replicas and Redis, started by the scripts that the real stack uses."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import redis

from ...deploy.assets import SHIPPED
from ...deploy.launcher import run
from ...deploy.ports import free_port
from ...deploy.programs import find
from ...server.serve import KEEP_ALIVE
from ..client.blocking_http import HttpConnection, NotSent
from ..client.target import Target
from ..demo.servers import WAIT_SECONDS, accepts, answers_ready, process
from .setups import TOKEN, VARIABLE, Setup

APPS = f"{__package__}.apps"
REDIS_SCRIPT = SHIPPED / "services/redis.sh"


@dataclass(frozen=True)
class Deployment:
    setup: Setup
    port: int
    pids: dict[str, list[int]]
    """By role: "replica", "redis" and "nginx"."""

    def cpu_seconds(self) -> dict[str, float]:
        """User and system time, with that of ended children, such as Redis's rewrites of its log."""
        return {role: sum(sum(member.cpu_times()[:4]) for member in self._tree(role)) for role in self.pids}

    def memory_bytes(self) -> dict[str, int]:
        with redis.Redis.from_url(self.setup.redis_url) as client:
            in_redis = client.info("memory")["used_memory"]
        return {"replica": sum(member.memory_info().rss for member in self._tree("replica")), "redis": in_redis}

    def open_files(self) -> int:
        return sum(member.num_fds() for member in self._tree("replica"))

    def _tree(self, role: str) -> list[psutil.Process]:
        roots = [psutil.Process(pid) for pid in self.pids[role]]
        # Redis's children are short-lived, and could end between being listed and being read.
        return roots if role == "redis" else [member for root in roots for member in (root, *root.children())]


@contextmanager
def deploy(setup: Setup) -> Iterator[Deployment]:
    """Each has a Redis of its own, so that none pays for the expiry of another's keys."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run(["sh", REDIS_SCRIPT, "secrets"], "Could not generate the secrets", cwd=folder)
        pids: dict[str, list[int]] = {"replica": [], "redis": [], "nginx": []}

        def start(role: str, command: list[str], is_ready: Callable[[], bool]) -> None:
            pids[role].append(stack.enter_context(process(command, is_ready)).pid)

        redis_port, port, replica_ports = free_port(), free_port(), [free_port() for _ in range(setup.replicas)]
        start("redis", redis_command(folder, redis_port), partial(accepts, redis_port))
        setup = setup.but(redis_url=f"redis://:{(folder / 'redis-password').read_text()}@127.0.0.1:{redis_port}")
        for number in replica_ports:
            is_ready = answers_ready if setup.app == "ours" else answers
            start("replica", replica_command(setup, folder, number), partial(is_ready, number))
        start("nginx", nginx_command(setup, folder, port, replica_ports), partial(answers, port))
        yield Deployment(setup, port, pids)


def redis_command(folder: Path, port: int) -> list[str]:
    path = f"{find('redis-server').parent}:/usr/bin:/bin"
    return [*env(PATH=path, SECRETS=folder, BIND="127.0.0.1", PORT=port, HA=""), "sh", str(REDIS_SCRIPT), "server"]


def nginx_command(setup: Setup, folder: Path, port: int, replica_ports: list[int]) -> list[str]:
    variables = env(
        NGINX_BINARY=find("nginx"),
        RUN_DIR=folder / "nginx",
        LISTEN=f"127.0.0.1:{port}",
        UPSTREAM=" ".join(f"127.0.0.1:{number}" for number in replica_ports),
        PROXY_SECRET_FILE=folder / "proxy-secret",
        # The SDK pings a stream every 15 s, so nginx's default here would cut the idle ones.
        REPLICA_TIMEOUT="" if setup.app == "ours" else 60,
    )
    return [*variables, "sh", str(SHIPPED / "nginx/start.sh")]


def replica_command(setup: Setup, folder: Path, port: int) -> list[str]:
    common = env(PYTHONDONTWRITEBYTECODE="", **{VARIABLE: setup.model_dump_json()})
    if setup.app == "ours":
        settings = env(
            MCP_REPLICAS_PROFILE=setup.profile,
            MCP_REPLICAS_REPLICA=f"replica-{port}",
            MCP_REPLICAS_METRICS_PORT=free_port(),
            MCP_REPLICAS_REDIS_URL=setup.redis_url,
            MCP_REPLICAS_PROXY_SECRET_FILE=folder / "proxy-secret",
            MCP_REPLICAS_TOKENS=TOKEN if setup.has_auth else "",
        )
        return [*common, *settings, sys.executable, "-m", "mcp_replicas", "serve", f"{APPS}.ours:mcp", f"--port={port}"]
    worker = f"{APPS}.peers.TunedWorker" if setup.is_tuned else "uvicorn_worker.UvicornWorker"
    options = [f"--bind=127.0.0.1:{port}", f"--worker-class={worker}", f"--keep-alive={KEEP_ALIVE}"]
    options += ["--graceful-timeout=2", "--no-control-socket"]
    module = "floor" if setup.app == "floor" else "peers"
    return [*common, sys.executable, "-m", "gunicorn", *options, f"{APPS}.{module}:{setup.app}()"]


def env(**variables: object) -> list[str]:
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


def answers(port: int) -> bool:
    """With any status. gunicorn accepts connections before its worker has loaded the app."""
    try:
        with closing(HttpConnection(Target(f"http://127.0.0.1:{port}/"))) as connection:
            connection.send("GET", {}, b"", time.monotonic() + WAIT_SECONDS)
    except (NotSent, OSError):
        return False
    return True
