"""What the commands do to a stack, the same on either runtime."""

import contextlib
import fcntl
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .. import kit
from ..errors import SetupError
from ..settings import PREFIX
from . import certificate, compose_project, docker, high_availability
from .deployment import Deployment, RuntimeName, shell_settings, state_folder
from .health import Health
from .native import Native
from .ports import require_free
from .project import Project
from .runtime import REDIS_NODES, SENTINELS, Process, Role, Runtime

# For nginx to learn of a new replica: Docker's DNS is asked each second, and a reloaded nginx's old
# workers serve for keepalive_min_timeout.
SETTLE_SECONDS = 2.2

_STOP_ORDER: tuple[Role, ...] = ("replica", "nginx", "sentinel", "redis")


class Stack:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.runtime: Runtime = docker.Docker(deployment) if deployment.runtime == "docker" else Native(deployment)
        self.health = Health(deployment, self.runtime)

    @classmethod
    def running(cls, folder: Path) -> "Stack":
        deployment = last_deployment(folder)
        if deployment is None or not (stack := cls(deployment)).runtime.processes():
            raise SetupError("No stack is up in this folder. Start one with `make up` or `mcp-replicas up`.")
        return stack

    def of(self, role: Role) -> list[Process]:
        return [process for process in self.runtime.processes() if process.role == role]

    def up(self, before: "Stack | None") -> None:
        """Replaces what `before` runs. Whatever can be refused is refused before that is touched."""
        deployment = self.deployment
        was_up = bool(before and before.runtime.processes())
        if before and was_up and self._is_same_as(before) and not any(self.health.obstacles(self.runtime.processes())):
            self.scale(deployment.replicas)
            return
        if deployment.ha and not deployment.has_own_redis:
            raise SetupError(f"HA=1 runs the bundled Redis: unset it or {PREFIX}REDIS_URL")
        if not (before and before.of("nginx") and before.deployment.port == deployment.port):
            require_free(deployment.settings.bind, deployment.port)
        certificate.check(deployment)
        self.runtime.prepare()
        if before and was_up and before.deployment.runtime == deployment.runtime:
            with self._undoing_prepare():
                self.runtime.check_app("--check", *([] if deployment.has_own_redis else ["--ping-redis"]))
        try:
            if before:
                before._make_way_for(deployment)
            self.deployment.save()
            self._start()
        except BaseException:
            self.down()
            raise

    def _is_same_as(self, other: "Stack") -> bool:
        mine, theirs = (stack.deployment.model_dump(exclude={"replicas"}) for stack in (self, other))
        return mine == theirs and certificate.is_installed(self.deployment) and bool(self.of("nginx"))

    def _make_way_for(self, new: Deployment) -> None:
        old = self.deployment
        self._remove("replica", "nginx")
        if old.ha and not (new.ha and new.runtime == old.runtime):
            self._start_redis()
            high_availability.leave(self.runtime)
        if (old.runtime, old.ha, old.has_own_redis) != (new.runtime, new.ha, new.has_own_redis):
            self.down()

    def _start(self) -> None:
        certificate.install(self.deployment)
        self._start_redis()
        self._add_replicas(self.deployment.replicas)
        self.runtime.start_nginx()
        self.health.wait(lambda process: process.role == "nginx")

    def _start_redis(self) -> None:
        deployment = self.deployment
        running = {process.handle for process in self.runtime.processes()}
        self.runtime.start_redis(REDIS_NODES[: 3 if deployment.ha else int(deployment.has_own_redis)])
        self.health.wait(lambda process: process.role == "redis" and process.handle not in running)
        if deployment.ha:
            self.runtime.start_redis(SENTINELS)
            high_availability.wait_until_protected(self.runtime)

    def down(self, *, wipe: bool = False) -> None:
        self._remove(*_STOP_ORDER)
        self.runtime.down(wipe=wipe)
        if wipe:
            update = {"ha": False, "variables": {}, "environment": {}}
            self.deployment.model_copy(update=update).save()
            (self.deployment.state / "replica.env").unlink(missing_ok=True)
            shutil.rmtree(self.deployment.state / "tls", ignore_errors=True)

    def scale(self, count: int) -> None:
        replicas = self.of("replica")
        if count > len(replicas):
            self._add_replicas(count - len(replicas))
            self._let_nginx_learn()
        elif count < len(replicas):
            self.runtime.remove(replicas[count:])
            self.runtime.rebalance()
        self.deployment.replicas = count
        self.deployment.save()

    def rollout(self) -> None:
        """Starts each new replica before an old one leaves, so capacity never drops."""
        old = self.deployment
        new = Stack(old.refreshed(old.variables | shell_settings(), old.profile))
        if old.settings.has_auth and not new.deployment.settings.has_auth:
            raise SetupError("This rollout would turn auth off. If you mean that, use `up`.")
        for name in ("bind", "tls_cert", "tls_key", "replica_timeout", "redis_url"):
            if getattr(old.settings, name) != getattr(new.deployment.settings, name):
                raise SetupError(f"{PREFIX}{name.upper()} has changed, which needs `up`, not a rollout")
        new.runtime.prepare()
        with new._undoing_prepare():
            for number, replica in enumerate(replicas := self.of("replica"), 1):
                new._add_replicas(1)
                new._let_nginx_learn()
                new.runtime.remove([replica])
                new.runtime.rebalance()
                print(f"Replaced {replica.name} ({number} of {len(replicas)})", file=sys.stderr)
        new.deployment.save()

    def _add_replicas(self, count: int) -> None:
        """All of them, healthy, or none."""
        handles = {replica.handle for replica in self.of("replica")}

        def is_new(process: Process) -> bool:
            return process.role == "replica" and process.handle not in handles

        try:
            self.runtime.add_replicas(count)
            self.health.wait(is_new)
        except BaseException:
            self.runtime.remove(list(filter(is_new, self.runtime.processes())))
            raise

    def _let_nginx_learn(self) -> None:
        self.runtime.rebalance()
        time.sleep(SETTLE_SECONDS)

    def _remove(self, *roles: Role) -> None:
        for role in roles:
            self.runtime.remove(self.of(role))

    @contextlib.contextmanager
    def _undoing_prepare(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.runtime.undo_prepare()
            raise


def last_deployment(folder: Path) -> Deployment | None:
    """What `up` was last told here, corrected by what plain `docker compose` has started since."""
    saved = Deployment.load(folder)
    if not kit.is_in(folder) or (saved and saved.runtime == "native") or not docker.engine_answers():
        return saved
    if not (running := compose_project.as_running(folder)):
        return saved
    if saved is None:
        project = Project.of(kit.default_app(folder), folder)
        saved = Deployment(folder=folder, runtime="docker", project=project).refreshed({}, running.get("profile"))
    return saved.model_copy(update=running)


def choose_runtime(asked: RuntimeName | None, before: Deployment | None) -> RuntimeName:
    """Each runtime has its own data, so it changes only when asked."""
    runtime = asked or (before.runtime if before else None)
    if runtime == "native" or docker.engine_answers():
        return runtime or "docker"
    if runtime == "docker":
        raise SetupError(
            "No Docker engine with Compose answers. Start it, or use RUNTIME=native (--runtime native), "
            "which has data of its own."
        )
    print("No Docker engine answers, so the stack runs as local processes.", file=sys.stderr)
    return "native"


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """One command at a time changes a folder's stack, and cleans up on SIGTERM as on Ctrl-C."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (state_folder(folder) / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
