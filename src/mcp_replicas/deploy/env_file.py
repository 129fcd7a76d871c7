"""Reads .env as Compose does. A line that cannot be read is an error: it might be the one that turns auth on."""

import io
import os
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from ..errors import SetupError


def read(file: Path) -> dict[str, str]:
    try:
        text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not UTF-8") from None
    values: dict[str, str] = {}
    for name, value, (source, first_line), is_malformed in parse_stream(io.StringIO(text)):
        place = f"{file}, line {first_line + source[: len(source) - len(source.lstrip())].count(chr(10))}"
        if is_malformed or (name and value is None):
            raise SetupError(f"{place}: expected NAME=value, with any quote closed")
        if name and value is not None:
            is_literal = source.partition("=")[2].lstrip().startswith("'")
            values[name] = value if is_literal else _expand(value, {**os.environ, **values}, place)
    return values


def _expand(value: str, known: dict[str, str], place: str) -> str:
    parts = list(parse_variables(value))
    for part in parts:
        if isinstance(part, Variable) and part.name not in known and part.default is None:
            raise SetupError(f"{place}: it refers to a variable that is not set. Single quotes keep ${{...}} as text.")
    return "".join(part.resolve(known) for part in parts)
