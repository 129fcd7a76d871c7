"""Make a line that holds a server's words safe to print."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

LONGEST_LINE = 400


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def clean(self, line: str) -> str:
        # Secrets go first: once the line is cut, the half of one that is left would no longer match.
        for secret in self._secrets:
            line = line.replace(secret, "***")
        line = re.sub(r"[ \t\r\n]+", " ", line).strip()
        if len(line) > LONGEST_LINE:
            line = line[:LONGEST_LINE] + "..."
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def _spellings(secret: str) -> set[str]:
    """The secret as it would come back in plain text, in a URL and in JSON."""
    in_json = json.dumps(secret)[1:-1]
    return {secret, quote(secret), quote(secret, safe=""), in_json, in_json.replace("/", r"\/")}
