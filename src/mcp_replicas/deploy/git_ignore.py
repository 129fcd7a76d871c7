"""Keeps a project's secrets and load-test reports out of git."""

import re
import shlex
import shutil
import sys
from pathlib import Path

from ..errors import SetupError
from ..settings import PREFIX
from . import env_file
from .runtime import probe

_RULES = (".env", "*.key", "*key*.pem", "/tls/", "/reports/")


def add_rules(folder: Path) -> bool:
    """Appends the rules that the folder's .gitignore lacks, and returns whether there were any."""
    file = folder / ".gitignore"
    if file.is_symlink():
        raise SetupError(f"{file} is a symbolic link, which git does not read, so .env would not be ignored")
    rules = [*_RULES, *_tls_key_rule(folder)]
    _warn_of_tracked_secrets(folder)

    # As bytes: git asks for no encoding, and the line endings are the user's.
    own = file.read_bytes() if file.exists() else b""
    # The last match wins, so a rule above a line with "!" may have been undone.
    in_force = re.split(rb"(?m)^!.*", own)[-1].splitlines()
    missing = [rule.encode() for rule in rules if rule.encode() not in in_force]
    if not missing:
        return False
    newline = b"\r\n" if b"\r\n" in own else b"\n"
    with file.open("ab") as end:
        if own and not own.endswith(b"\n"):
            end.write(newline)
        for line in (b"# mcp-replicas: tokens, TLS keys and reports", *missing):
            end.write(line + newline)
    return True


def _tls_key_rule(folder: Path) -> list[str]:
    setting = env_file.read(folder / ".env").get(f"{PREFIX}TLS_KEY")
    if not setting:
        return []
    key = (folder / setting).resolve()
    if not key.is_relative_to(folder):
        return []
    return ["/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", str(key.relative_to(folder)))]


def _warn_of_tracked_secrets(folder: Path) -> None:
    """No rule applies to a file that is already in git's index."""
    if not shutil.which("git"):
        return
    for name in probe(["git", "-C", str(folder), "ls-files", "-z", "*.env", "*.key"]).split("\0"):
        if name:
            print(f"git already tracks {name}. If it is secret: git rm --cached {shlex.quote(name)}", file=sys.stderr)
