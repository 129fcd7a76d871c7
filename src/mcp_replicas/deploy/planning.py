"""Works out the deployment that a command asks for, from what it was told and what the last one left."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..errors import SetupError
from ..settings import ProfileName
from . import assets, compose_project, docker, remembered
from .deployment import Deployment, RuntimeName
from .project import Project


@dataclass(frozen=True)
class Request:
    """What `up` was told. None means that it was not told."""

    app: str | None
    profile: ProfileName | None
    runtime: RuntimeName | None
    replicas: int | None
    port: int | None
    ha: bool | None
    unset: Collection[str]


def last_deployment(folder: Path) -> Deployment | None:
    """What `up` was last told here, corrected by what plain `docker compose` has started since."""
    saved = Deployment.load(folder)
    if not assets.is_in(folder) or (saved and saved.runtime == "native") or not docker.engine_answers():
        return saved
    running = compose_project.as_running(folder, saved.revision if saved else "")
    if not running:
        return saved
    if saved is None:
        project = Project.of(assets.default_app(folder), folder)
        saved = Deployment(folder=folder, runtime="docker", project=project).refreshed({})
    if "settings" not in running:
        return saved.model_copy(update=running)
    # A setting that .env does not have came from the shell that ran Compose.
    settings = running.pop("settings")
    in_files = saved.read_env_files()
    variables = saved.variables | {name: value for name, value in settings.items() if name not in in_files}
    environment = saved.environment | settings | {remembered.PROFILE: running["profile"]}
    if running["profile"] == "sticky":
        environment |= Deployment.ONE_WORKER
    return saved.model_copy(update=running | {"variables": variables, "environment": environment, "revision": ""})


def for_up(folder: Path, request: Request, last: Deployment | None, *, is_up: bool) -> Deployment:
    """A stack that is up keeps all that the request leaves out. One that is down keeps only what guards its data."""
    runtime = _choose_runtime(request.runtime, last)
    if last and is_up:
        base = last.model_copy(update={"runtime": runtime})
        base.variables = last.variables | {remembered.PROFILE: last.profile}
        if last.profile == "naive":  # it gives wrong counts, so nobody should get it without asking
            del base.variables[remembered.PROFILE]
        if request.app:
            base.project = Project.of(request.app, folder)
    else:
        project = Project.of(request.app or assets.default_app(folder), folder)
        base = Deployment(folder=folder, runtime=runtime, project=project)
        if last:
            base.variables = remembered.outlasting_down(last.variables)
            base.env_file_settings, base.compose_project = last.env_file_settings, last.compose_project
    options = {"replicas": request.replicas, "port": request.port, "ha": request.ha}
    base = base.model_copy(update={name: value for name, value in options.items() if value is not None})
    return _with_settings(base, last, request.profile, request.unset)


def for_rollout(running: Deployment, unset: Collection[str]) -> Deployment:
    base = running.model_copy(update={"variables": running.variables | {remembered.PROFILE: running.profile}})
    return _with_settings(base, running, None, unset)


def _with_settings(
    base: Deployment, last: Deployment | None, profile: ProfileName | None, unset: Collection[str]
) -> Deployment:
    unset = remembered.full_names(unset)
    given = remembered.shell_settings() | ({remembered.PROFILE: profile} if profile else {})
    in_files = remembered.settings_in(base.read_env_files())
    new = base.refreshed(remembered.merge(base.variables, given, unset, base.env_file_settings, in_files))
    if last:
        remembered.refuse_silent_loss(last.settings, new.settings, unset)
    return new


def _choose_runtime(asked: RuntimeName | None, last: Deployment | None) -> RuntimeName:
    """Each runtime has its own data, so it changes only when asked."""
    runtime = asked or (last.runtime if last else None)
    if runtime == "native" or docker.engine_answers():
        return runtime or "docker"
    if runtime == "docker":
        raise SetupError(
            "No Docker engine with Compose answers. Start it, or use RUNTIME=native (--runtime native), "
            "which has data of its own."
        )
    print("No Docker engine answers, so the stack runs as local processes.", file=sys.stderr)
    return "native"
