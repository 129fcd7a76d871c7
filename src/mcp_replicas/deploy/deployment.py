"""What was asked for with `up`, remembered in .mcp-replicas/ for the commands that follow."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, ValidationError

from ..errors import SetupError
from ..settings import PREFIX, ProfileName, Settings, bracketed, is_loopback
from . import env_file
from .project import Project
from .remembered import PROFILE, settings_in

STATE = ".mcp-replicas"
STACK_FILE = "stack.json"
TRIAL_FILE = "trial.json"  # exists while `up` tries a deployment beside the running one
DEFAULT_WORKERS = 2
EXIT_SECONDS = 10  # beyond the grace, before a replica is killed

RuntimeName = Literal["docker", "native"]


class Deployment(BaseModel):
    """All that decides what a stack runs. A field that a saved file lacks has its default."""

    ONE_WORKER: ClassVar = {f"{PREFIX}WORKERS": "1"}

    folder: Path
    runtime: RuntimeName
    project: Project
    profile: ProfileName = "stateless"
    replicas: int = 3
    port: int = 8931
    ha: bool = False
    is_up: bool = False  # from `up` until `down`, even if its processes have died
    revision: str = ""  # new with each change; empty for replicas that were started without one
    variables: dict[str, str] = {}  # the settings that commands were given, which go before those of .env
    env_file_settings: dict[str, str] | None = None  # as last read, to tell which lines were edited since
    environment: dict[str, str] = {}  # the replicas'
    code: str = ""  # the project's two fingerprints
    dependencies: str = ""
    compose_project: str = ""

    @classmethod
    def load(cls, folder: Path, name: str = STACK_FILE) -> "Deployment | None":
        file = folder / STATE / name
        try:
            saved = cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise SetupError(
                f"{file} is damaged. Delete it, then run `down`. The data is not in it, "
                "but settings from the shell are, such as tokens: give them again."
            ) from None
        if saved.folder != folder and (saved.folder / STATE).exists():
            saved.compose_project, saved.is_up = "", False  # this is a copy, and that stack is the original's
        if saved.project.root.is_relative_to(saved.folder):
            saved.project = Project(folder / saved.project.root.relative_to(saved.folder), saved.project.app)
        return saved.model_copy(update={"folder": folder})

    def save(self, name: str = STACK_FILE) -> None:
        write_private(self.state / name, self.model_dump_json(indent=2))

    @property
    def state(self) -> Path:
        return state_folder(self.folder)

    def read_env_files(self) -> dict[str, str]:
        """The project's .env, and over it this folder's."""
        values: dict[str, str] = {}
        for file in dict.fromkeys((self.project.root / ".env", self.folder / ".env")):
            lines = env_file.read(file)
            values |= {name: value for name, value in lines.items() if not name.upper().startswith(PREFIX)}
            values |= settings_in(lines)
        return values

    def refreshed(self, variables: Mapping[str, str]) -> "Deployment":
        """A new revision, with the project's files and .env as they are now, and `variables` over .env."""
        in_files = self.read_env_files()
        values = {f"{PREFIX}WORKERS": str(DEFAULT_WORKERS), **in_files, **variables}
        profile = Settings.read({PROFILE: values.get(PROFILE, "")}).profile
        values[PROFILE] = profile
        if profile == "sticky":
            values |= self.ONE_WORKER
        values.pop(f"{PREFIX}REPLICA", None)  # each has its own
        Settings.read(values)
        return self.model_copy(
            update={
                "is_up": True,
                "revision": secrets.token_hex(6),
                "profile": profile,
                "variables": dict(variables),
                "env_file_settings": settings_in(in_files),
                "environment": values,
                "code": self.project.fingerprint(),
                "dependencies": self.project.dependency_fingerprint(),
            }
        )

    def with_settings_of(self, other: "Deployment | None") -> "Deployment":
        """With no other deployment, it has no settings."""
        names = ("variables", "env_file_settings", "environment")
        return self.model_copy(update={name: getattr(other, name) if other else {} for name in names})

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
