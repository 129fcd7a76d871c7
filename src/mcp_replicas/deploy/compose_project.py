"""Chooses this folder's Compose project, and reads what its containers run, even if plain Compose started them."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any, cast

from ..settings import PREFIX, PROFILES, ProfileName
from . import assets, environment
from .deployment import STATE, Deployment, implied_settings
from .launcher import probe, run

_LABEL = "com.docker.compose."
_OWNER = "mcp-replicas.folder"
# Compose names images after the project, and Docker allows "_", "__" or hyphens between two words.
_NOT_IN_IMAGE_NAMES = re.compile(r"[_-]*(_-|-_|___)[_-]*")
TRIAL_LABEL = "mcp-replicas.trial"
REVISION = "STACK_REVISION"  # a variable and not a label, so that a project's own compose file needs no line for it


class Container:
    """One container of a Compose project. `details` is all that `docker inspect` says of it."""

    def __init__(self, details: dict[str, Any]) -> None:
        self.details = details
        self.labels: dict[str, str] = details["Config"]["Labels"]
        self.service = self.labels.get(f"{_LABEL}service", "")
        self.is_trial = TRIAL_LABEL in self.labels
        variables = (line.partition("=") for line in details["Config"]["Env"] or ())
        self.environment = {name: value for name, _, value in variables}
        self.revision: str = self.environment.get(REVISION, "")


def containers(label: str, value: str | Path) -> list[Container]:
    """The containers with this Compose label, oldest first. Of those that `docker compose run` made, only trials."""
    command = ["docker", "ps", "--all", "--quiet", f"--filter=label={_LABEL}{label}={value}"]
    ids = run(command, "Docker does not answer").split()
    # Not `run`: a container may be gone by now, and the others are still listed.
    listing = subprocess.run(["docker", "inspect", *ids], capture_output=True).stdout if ids else b"[]"
    found = map(Container, sorted(json.loads(listing), key=lambda details: details["Created"]))
    # One that plain `docker run` made has no "oneoff" label, though it gets Compose's other labels from the image.
    return [each for each in found if each.is_trial or each.labels.get(f"{_LABEL}oneoff") == "False"]


def choose_name(folder: Path) -> str:
    """The name that plain `docker compose` would use, so that both see one stack, unless another folder has it."""
    name = re.sub(r"[^a-z0-9_-]", "", folder.name.lower()).lstrip("_-")
    if name and assets.is_in(folder) and not _NOT_IN_IMAGE_NAMES.search(f"{name}-"):
        owner = probe(["docker", "volume", "inspect", f'--format={{{{index .Labels "{_OWNER}"}}}}', f"{name}_owner"])
        users = {container.labels[f"{_LABEL}project.working_dir"] for container in containers("project", name)}
        if users | {owner.strip()} <= {"", str(folder)}:
            return os.environ.get("COMPOSE_PROJECT_NAME") or name
    own_name = f"mcp-replicas-{name}-{hashlib.sha256(bytes(folder)).hexdigest()[:6]}"
    return os.environ.get("COMPOSE_PROJECT_NAME") or _NOT_IN_IMAGE_NAMES.sub("-", own_name)


def record_owner(name: str, folder: Path) -> None:
    """Records the project's folder on an empty volume, since a stack that is down has no container to say it."""
    probe(["docker", "volume", "create", f"--label={_OWNER}={folder}", f"{name}_owner"])


def correct(saved: Deployment, found: list[Container]) -> None:
    """Changes `saved` to what its folder's containers show, if their replicas are not those of the saved stack."""
    saved.compose_project = found[-1].labels[f"{_LABEL}project"]
    replicas = [container for container in found if container.service in PROFILES and not container.is_trial]
    plain = [replica for replica in replicas if not replica.revision]
    if not plain or (saved.revision and any(replica.revision == saved.revision for replica in replicas)):
        return
    saved.revision = ""
    saved.profile = cast(ProfileName, plain[-1].service)
    saved.replicas = sum(replica.service == saved.profile for replica in plain)
    saved.ha = any(container.service.startswith("sentinel") for container in found)
    settings = _settings_of(plain[-1])
    for container in found:
        for binding in (container.details["HostConfig"]["PortBindings"] or {}).get("8080/tcp", ()):
            saved.port = int(binding["HostPort"])
            settings |= _certificate_of(container, saved.folder)
    # A setting that .env does not have came from the shell that ran Compose.
    in_files = saved.read_env_files()
    saved.variables |= {name: value for name, value in settings.items() if name not in in_files}
    saved.environment |= settings | implied_settings(saved.profile)


def _settings_of(replica: Container) -> dict[str, str]:
    """The replica's settings that `up` must keep, less those that the compose file fills in by itself."""
    settings = environment.settings_in(replica.environment)
    kept = environment.kept_after_down(settings)
    if kept.get(f"{PREFIX}REDIS_URL", "").endswith("redis?password_file=/secrets/redis-password"):
        del kept[f"{PREFIX}REDIS_URL"]
    if settings.get(f"{PREFIX}BIND", "127.0.0.1") != "127.0.0.1":
        kept[f"{PREFIX}BIND"] = settings[f"{PREFIX}BIND"]
    return kept


def _certificate_of(nginx: Container, folder: Path) -> dict[str, str]:
    """The settings that stand for Compose's TLS_DIR."""
    for mount in nginx.details["Mounts"]:
        source = Path(mount["Source"])
        is_users = mount["Destination"] == "/tls" and mount["Type"] == "bind" and source != folder / STATE / "tls"
        if is_users and os.path.exists(source / "tls.crt"):
            return {f"{PREFIX}TLS_CERT": str(source / "tls.crt"), f"{PREFIX}TLS_KEY": str(source / "tls.key")}
    return {}
