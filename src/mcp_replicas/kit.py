"""Where the deployment files are: the compose file, nginx/, services/ and loadtest/."""

import re
import shutil
from pathlib import Path

PACKAGE = Path(__file__).parent
SHIPPED = PACKAGE / "kit" if (PACKAGE / "kit").exists() else PACKAGE.parents[1]  # a wheel, or a checkout
VENDORED = "vendor/mcp-replicas"


def is_in(folder: Path) -> bool:
    """Whether `folder` is a checkout, or a project that `init` wrote into."""
    compose = folder / "docker-compose.yml"
    return compose.is_file() and "x-replica-environment" in compose.read_text(errors="replace")


def locate(folder: Path, name: str) -> Path:
    """The project's own copy, so that edits to it count, or else the shipped one."""
    return folder / name if is_in(folder) and (folder / name).exists() else SHIPPED / name


def default_app(folder: Path) -> str:
    """The one that plain `docker compose up` would run."""
    compose = locate(folder, "docker-compose.yml")
    text = compose.read_text()
    app_dir, app = (re.findall(rf"\$\{{{name}:-(.*?)\}}", text)[0] for name in ("APP_DIR", "APP"))
    return str(compose.parent / app_dir / app) if ".py:" in app else app


def vendor(into: Path) -> None:
    """Copies what an image needs of mcp-replicas, which no package index has, into a build context."""
    ignore = shutil.ignore_patterns("__pycache__", "kit")
    shutil.copytree(PACKAGE, into / VENDORED / "src/mcp_replicas", ignore=ignore)
    shutil.copytree(SHIPPED / "loadtest", into / VENDORED / "loadtest", ignore=ignore)
    (into / VENDORED / "services").mkdir()
    for lock in (SHIPPED / "services").glob("*.lock"):
        shutil.copy(lock, into / VENDORED / "services")
