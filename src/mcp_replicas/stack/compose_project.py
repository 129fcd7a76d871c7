"""Which Compose project is this folder's."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from .. import kit
from ..settings import PROFILES
from .runtime import probe, run

_LABEL = "com.docker.compose."
_OWNER = "mcp-replicas.folder"


def containers(label: str, value: str | Path) -> list[dict[str, Any]]:
    """Oldest first."""
    filters = [f"--filter=label={_LABEL}{label}={value}", f"--filter=label={_LABEL}oneoff=False"]
    ids = run(["docker", "ps", "--all", "--quiet", *filters], "Docker does not answer").split()
    # Not `run`: a container may be gone by now, and the others are still listed.
    listing = subprocess.run(["docker", "inspect", *ids], capture_output=True).stdout if ids else b"[]"
    return sorted(json.loads(listing), key=lambda container: container["Created"])


def label_of(container: dict[str, Any], name: str) -> str:
    return str(container["Config"]["Labels"][_LABEL + name])


def choose_name(folder: Path) -> str:
    """The name that plain `docker compose` would use, so that both see one stack, unless another folder has it."""
    name = re.sub(r"[^a-z0-9_-]", "", folder.name.lower()).lstrip("_-")
    if name and kit.is_in(folder):
        owner = probe(["docker", "volume", "inspect", f'--format={{{{index .Labels "{_OWNER}"}}}}', f"{name}_owner"])
        users = {label_of(container, "project.working_dir") for container in containers("project", name)}
        if users | {owner.strip()} <= {"", str(folder)}:
            return os.environ.get("COMPOSE_PROJECT_NAME") or name
    return (
        os.environ.get("COMPOSE_PROJECT_NAME") or f"mcp-replicas-{name}-{hashlib.sha256(bytes(folder)).hexdigest()[:6]}"
    )


def mark(name: str, folder: Path) -> None:
    """An empty volume, since a stack that is down has no container to say whose data it is."""
    probe(["docker", "volume", "create", f"--label={_OWNER}={folder}", f"{name}_owner"])


def as_running(folder: Path) -> dict[str, Any]:
    """What the containers of this folder's compose file show, whoever started them."""
    found = [(label_of(container, "service"), container) for container in containers("project.working_dir", folder)]
    shown: dict[str, Any] = {}
    for service, container in found:
        shown |= {"compose_project": label_of(container, "project")}
        if service in PROFILES:
            shown |= {"profile": service, "replicas": sum(other == service for other, _ in found)}
            shown |= {"ha": any(other.startswith("sentinel") for other, _ in found)}
        for binding in (container["HostConfig"]["PortBindings"] or {}).get("8080/tcp", ()):
            shown |= {"port": int(binding["HostPort"])}
    return shown
