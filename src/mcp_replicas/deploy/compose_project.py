"""Chooses this folder's Compose project, and reads what its containers run, even if plain Compose started them."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from ..settings import PREFIX, PROFILES
from . import assets, environment
from .deployment import STATE
from .launcher import probe, run

_LABEL = "com.docker.compose."
_OWNER = "mcp-replicas.folder"
# Compose names images after the project, and Docker allows "_", "__" or hyphens between two words.
_NOT_IN_IMAGE_NAMES = re.compile(r"[_-]*(_-|-_|___)[_-]*")
TRIAL_LABEL = "mcp-replicas.trial"
REVISION = "STACK_REVISION"  # a variable and not a label, so that a project's own compose file needs no line for it


def containers(label: str, value: str | Path) -> list[dict[str, Any]]:
    """The containers with this Compose label, oldest first. Of those that `docker compose run` made, only trials."""
    command = ["docker", "ps", "--all", "--quiet", f"--filter=label={_LABEL}{label}={value}"]
    ids = run(command, "Docker does not answer").split()
    # Not `run`: a container may be gone by now, and the others are still listed.
    listing = subprocess.run(["docker", "inspect", *ids], capture_output=True).stdout if ids else b"[]"
    found = [each for each in json.loads(listing) if is_trial(each) or not _is_one_off(each)]
    return sorted(found, key=lambda container: container["Created"])


def is_trial(container: dict[str, Any]) -> bool:
    return TRIAL_LABEL in container["Config"]["Labels"]


def _is_one_off(container: dict[str, Any]) -> bool:
    """Also true of one that plain `docker run` made, which gets Compose's other labels from the image."""
    return bool(container["Config"]["Labels"].get(f"{_LABEL}oneoff") != "False")


def revision_of(container: dict[str, Any]) -> str:
    return _environment_of(container).get(REVISION, "")


def _environment_of(container: dict[str, Any]) -> dict[str, str]:
    return {name: value for name, _, value in (line.partition("=") for line in container["Config"]["Env"] or ())}


def label_of(container: dict[str, Any], name: str) -> str:
    return str(container["Config"]["Labels"][_LABEL + name])


def choose_name(folder: Path) -> str:
    """The name that plain `docker compose` would use, so that both see one stack, unless another folder has it."""
    name = re.sub(r"[^a-z0-9_-]", "", folder.name.lower()).lstrip("_-")
    if name and assets.is_in(folder) and not _NOT_IN_IMAGE_NAMES.search(f"{name}-"):
        owner = probe(["docker", "volume", "inspect", f'--format={{{{index .Labels "{_OWNER}"}}}}', f"{name}_owner"])
        users = {label_of(container, "project.working_dir") for container in containers("project", name)}
        if users | {owner.strip()} <= {"", str(folder)}:
            return os.environ.get("COMPOSE_PROJECT_NAME") or name
    own_name = f"mcp-replicas-{name}-{hashlib.sha256(bytes(folder)).hexdigest()[:6]}"
    return os.environ.get("COMPOSE_PROJECT_NAME") or _NOT_IN_IMAGE_NAMES.sub("-", own_name)


def record_owner(name: str, folder: Path) -> None:
    """Records the project's folder on an empty volume, since a stack that is down has no container to say it."""
    probe(["docker", "volume", "create", f"--label={_OWNER}={folder}", f"{name}_owner"])


def as_running(folder: Path, saved_revision: str) -> dict[str, Any]:
    """What the containers of this folder's compose file show, if their replicas are not those of the saved stack."""
    found = [(label_of(container, "service"), container) for container in containers("project.working_dir", folder)]
    if not found:
        return {}
    shown: dict[str, Any] = {"compose_project": label_of(found[-1][1], "project")}
    replicas = [container for service, container in found if service in PROFILES and not is_trial(container)]
    plain = [replica for replica in replicas if not revision_of(replica)]
    if not plain or (saved_revision and saved_revision in map(revision_of, replicas)):
        return shown
    profile = label_of(plain[-1], "service")
    shown["profile"] = profile
    shown["replicas"] = sum(label_of(replica, "service") == profile for replica in plain)
    shown["ha"] = any(service.startswith("sentinel") for service, _ in found)
    shown["settings"] = _settings_of(plain[-1])
    for _, container in found:
        for binding in (container["HostConfig"]["PortBindings"] or {}).get("8080/tcp", ()):
            shown["port"] = int(binding["HostPort"])
            shown["settings"] |= _certificate_of(container, folder)
    return shown


def _settings_of(replica: dict[str, Any]) -> dict[str, str]:
    """The replica's settings that `up` must keep, less those that the compose file fills in by itself."""
    settings = environment.settings_in(_environment_of(replica))
    kept = environment.kept_after_down(settings)
    if kept.get(f"{PREFIX}REDIS_URL", "").endswith("redis?password_file=/secrets/redis-password"):
        del kept[f"{PREFIX}REDIS_URL"]
    if settings.get(f"{PREFIX}BIND", "127.0.0.1") != "127.0.0.1":
        kept[f"{PREFIX}BIND"] = settings[f"{PREFIX}BIND"]
    return kept


def _certificate_of(nginx: dict[str, Any], folder: Path) -> dict[str, str]:
    """The settings that stand for Compose's TLS_DIR."""
    for mount in nginx["Mounts"]:
        source = Path(mount["Source"])
        is_users = mount["Destination"] == "/tls" and mount["Type"] == "bind" and source != folder / STATE / "tls"
        if is_users and os.path.exists(source / "tls.crt"):
            return {f"{PREFIX}TLS_CERT": str(source / "tls.crt"), f"{PREFIX}TLS_KEY": str(source / "tls.key")}
    return {}
