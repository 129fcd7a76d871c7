"""Finds the assets: the compose file, the Makefile, nginx/, services/, loadtest/ and the Kubernetes manifests."""

import re
import shutil
from pathlib import Path

from ..errors import SetupError

PACKAGE = Path(__file__).parents[1]
# A wheel has the assets in a folder of the package, and a checkout has them at its root.
SHIPPED = PACKAGE / "assets" if (PACKAGE / "assets").exists() else PACKAGE.parents[1]
VENDORED = "vendor/mcp-replicas"


def is_in(folder: Path) -> bool:
    """Whether `folder` is a checkout, or a project that `init` wrote into."""
    compose = folder / "docker-compose.yml"
    return compose.is_file() and "x-replica-environment" in compose.read_text(errors="replace")


def locate(folder: Path, name: str) -> Path:
    """The project's own copy, so that edits to it count, or else the shipped one."""
    return folder / name if is_in(folder) and (folder / name).exists() else SHIPPED / name


def default_app(folder: Path) -> str:
    """The server that plain `docker compose up` would run."""
    compose = locate(folder, "docker-compose.yml")
    text = compose.read_text()
    try:
        app_dir, app = (re.findall(rf"\$\{{{name}:-(.*?)\}}", text)[0] for name in ("APP_DIR", "APP"))
    except IndexError:
        raise SetupError(f"{compose} has no default for APP or APP_DIR, so name the server") from None
    return str(compose.parent / app_dir / app) if ".py:" in app else app


def ignore_rules(folder: Path) -> str:
    """The project's .dockerignore, and after it ours, which keeps secrets out of an image."""
    rules = [file.read_text() for file in (folder / ".dockerignore", SHIPPED / ".dockerignore") if file.is_file()]
    return "\n".join([*rules, f"!{VENDORED}\n"])


def vendor(into: Path) -> None:
    """Copies what an image needs of mcp-replicas, which no package index has, into a build context."""
    ignore = shutil.ignore_patterns("__pycache__", "assets")
    shutil.copytree(PACKAGE, into / VENDORED / "src/mcp_replicas", ignore=ignore)
    shutil.copytree(SHIPPED / "loadtest", into / VENDORED / "loadtest", ignore=ignore)
    (into / VENDORED / "services").mkdir()
    for name in ("requirements.lock", "loadtest.lock", "install.sh"):
        shutil.copy(SHIPPED / "services" / name, into / VENDORED / "services")
