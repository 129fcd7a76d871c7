"""Puts together the Lua scripts in scripts/. Redis's Lua has no `require`, so shared code is put before a script.

Three kinds of line in a file's header are read here:

    -- KEYS[1]  the call's record       one such line for each key that the script is given
    -- Includes: clock, workers         files in scripts/shared/, which may include others
    -- Constants: PREFIX, KEY_MS        values from Python, which become local variables

Redis runs every definition again on each call, so a script should include only what it uses.
"""

import re
from collections.abc import Mapping
from pathlib import Path

Constants = Mapping[str, str | int]

_FOLDER = Path(__file__).with_name("scripts")
FILES = {file.relative_to(_FOLDER).with_suffix("").as_posix(): file.read_text() for file in _FOLDER.rglob("*.lua")}


def source_of(name: str, constants: Constants, *, allow_oom: bool) -> str:
    """The whole script, without its comment lines. `allow_oom` lets it run when Redis is at its maxmemory."""
    files = _with_includes(name)
    used = sorted({constant for file in files for constant in _listed(file, "Constants")})
    lines = ["#!lua flags=allow-oom"] if allow_oom else []
    lines += [f"local {constant} = {constants[constant]!r}" for constant in used]
    lines += [line for file in files for line in FILES[file].splitlines() if not line.startswith("--")]
    return "\n".join(lines)


def key_count(name: str) -> int:
    return FILES[name].count("\n-- KEYS[")


def _with_includes(name: str) -> list[str]:
    """Each file once, after those that it needs."""
    included = [file for shared in _listed(name, "Includes") for file in _with_includes(f"shared/{shared}")]
    return [*dict.fromkeys(included), name]


def _listed(name: str, label: str) -> list[str]:
    line = re.search(rf"^-- {label}: (.*)", FILES[name], re.MULTILINE)
    return line[1].split(", ") if line else []
