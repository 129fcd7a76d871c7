"""What was asked for with `up`, remembered in .mcp-replicas/ for the commands that follow."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ..errors import SetupError
from ..settings import PREFIX, Profile, Settings, bracketed, is_loopback
from . import env_file
from .project import Project

STATE = ".mcp-replicas"
DEFAULT_WORKERS = 2
EXIT_SECONDS = 10  # beyond the grace, before a replica is killed

RuntimeName = Literal["docker", "native"]


class Deployment(BaseModel):
    folder: Path
    runtime: RuntimeName
    project: Project
    profile: Profile = "stateless"
    replicas: int = 3
    port: int = 8931
    ha: bool = False
    variables: dict[str, str] = {}  # the shell's settings, so that a rollout from another shell keeps them
    environment: dict[str, str] = {}  # the replicas'
    code: str = ""  # the project's two fingerprints
    dependencies: str = ""
    compose_project: str = ""

    @classmethod
    def load(cls, folder: Path) -> "Deployment | None":
        file = folder / STATE / "stack.json"
        try:
            saved = cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise SetupError(f"{file} is damaged. Delete it, then run `down`: the data is not in it.") from None
        if saved.folder != folder and (saved.folder / STATE).exists():
            saved.compose_project = ""  # this is a copy, and that stack is the original's
        return saved.model_copy(update={"folder": folder})

    def save(self) -> None:
        write_private(self.state / "stack.json", self.model_dump_json(indent=2))

    @property
    def state(self) -> Path:
        return state_folder(self.folder)

    def refreshed(self, variables: Mapping[str, str], asked_profile: Profile | None) -> "Deployment":
        """With the project's .env as it is now, under the shell's `variables`, under what `up` was told."""
        values = {f"{PREFIX}WORKERS": str(DEFAULT_WORKERS)}
        for file in dict.fromkeys((self.project.root / ".env", self.folder / ".env")):
            values |= _present(env_file.read(file))
        values |= variables
        name = f"{PREFIX}PROFILE"
        values[name] = profile = asked_profile or Settings.read({name: values.get(name, "")}).profile
        if profile == "sticky":
            values[f"{PREFIX}WORKERS"] = "1"
        values.pop(f"{PREFIX}REPLICA", None)  # each has its own
        Settings.read(values)
        prints = {"code": self.project.fingerprint(), "dependencies": self.project.dependency_fingerprint()}
        return self.model_copy(
            update={"profile": profile, "variables": dict(variables), "environment": values, **prints}
        )

    @property
    def settings(self) -> Settings:
        return Settings.read(self.environment)

    @property
    def has_own_redis(self) -> bool:
        return self.settings.redis_url is None

    @property
    def stop_seconds(self) -> int:
        return round(self.settings.grace) + EXIT_SECONDS

    @property
    def host(self) -> str:
        """Where this machine reaches nginx."""
        bind = {"0.0.0.0": "127.0.0.1", "::": "::1", "localhost": "127.0.0.1"}.get(
            self.settings.bind, self.settings.bind
        )
        return bracketed(bind)

    @property
    def url(self) -> str:
        if not self.settings.tls_cert:
            return f"http://{self.host}:{self.port}/mcp"
        # Certificates name hosts, rarely addresses.
        return f"https://{'localhost' if is_loopback(self.host.strip('[]')) else self.host}:{self.port}/mcp"

    @property
    def replica_environment(self) -> dict[str, str]:
        return {f"{PREFIX}PUBLIC_URL": self.url} | self.environment


def shell_settings() -> dict[str, str]:
    return _present({name: value for name, value in os.environ.items() if name.upper().startswith(PREFIX)})


def without_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(PREFIX)}


def state_folder(folder: Path) -> Path:
    state = folder / STATE
    if not state.exists():
        state.mkdir(mode=0o700, exist_ok=True)
        (state / ".gitignore").write_text("*\n")
    return state


def write_private(file: Path, text: str) -> None:
    file.parent.mkdir(exist_ok=True)
    draft = file.with_name(f".{file.name}.new")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(file)


def _present(values: Mapping[str, str]) -> dict[str, str]:
    """Settings get their proper case, and an empty one counts as unset."""
    settings = {name.upper(): value for name, value in values.items() if name.upper().startswith(PREFIX) and value}
    others = {name: value for name, value in values.items() if not name.upper().startswith(PREFIX)}
    return others | settings
