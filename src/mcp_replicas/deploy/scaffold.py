"""`init`: gives a project its own copy of the deployment files."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import SetupError
from . import assets, git_ignore
from .project import Project

_FILES = (
    "docker-compose.yml",
    "Makefile",
    ".dockerignore",
    "nginx/nginx.conf",
    "nginx/start.sh",
    "services/Dockerfile",
    "services/redis.sh",
    *(str(file.relative_to(assets.SHIPPED)) for file in sorted(assets.SHIPPED.glob("[ns]*/kustomization.yaml"))),
    *(str(file.relative_to(assets.SHIPPED)) for file in sorted(assets.SHIPPED.glob("deploy/**/*.yaml"))),
)


def write(folder: Path, app: str) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it was written. What exists is left as it is, except that .gitignore may grow."""
    project = Project.of(app, folder)
    if not project.root.is_relative_to(folder):
        raise SetupError(f"{app} is outside this folder, so an image built here cannot hold it")
    app_dir = str(project.root.relative_to(folder))
    if set(app_dir + project.app) & set('$"\\{}#\n'):
        raise SetupError(f"{app} has a character that a compose file would misread")
    had_rules = (folder / ".gitignore").exists()
    were_added = git_ignore.add_rules(folder)
    yield "rules at the end of .gitignore" if had_rules and were_added else ".gitignore", were_added
    defaults = {
        "${APP_DIR:-services/counter}": f"${{APP_DIR:-{app_dir}}}",
        "${APP:-server.py:mcp}": f"${{APP:-{project.app}}}",
        "${LIBRARY:-.}": f"${{LIBRARY:-{assets.VENDORED}}}",
        "ARG APP_DIR=services/counter": f'ARG APP_DIR="{app_dir}"',
        "ARG LIBRARY=.": f"ARG LIBRARY={assets.VENDORED}",
        'CMD ["server.py:mcp"': f'CMD ["{project.app}"',
    }
    texts = {name: (assets.SHIPPED / name).read_text() for name in _FILES}
    own_rules = folder / ".dockerignore"
    if own_rules.is_file() and not set(texts[".dockerignore"].split()) <= set(own_rules.read_text().split()):
        # Docker prefers this file. Without our rules, .env and keys would go into the image.
        texts["services/Dockerfile.dockerignore"] = assets.ignore_rules(folder)
    for name, text in texts.items():
        target = folder / name
        for shipped, own in defaults.items():
            text = text.replace(shipped, own)
        is_new = not (target.exists() or target.is_symlink())
        if is_new:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
        yield name, is_new
    if is_new := not (folder / assets.VENDORED).exists():
        assets.vendor(folder)
    yield f"{assets.VENDORED}/", is_new
