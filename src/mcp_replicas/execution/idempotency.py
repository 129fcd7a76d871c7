"""Turns a caller's idempotency key into the name of a record."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


class IdempotencyKey(NamedTuple):
    """This is the text of a key, together with who sent it and for which request.

    Keys belong to `scope` where there is one, and otherwise to `principal`.
    """

    text: str
    principal: str
    scope: str | None
    is_from_one_user: bool  # otherwise several users share its owner, and must not guess each other's keys
    method: str
    params: Mapping[str, Any]
    is_modern: bool

    def check(self) -> None:
        if not 0 < len(_unquoted(self.text)) <= 255:
            raise MCPError(INVALID_REQUEST, "Idempotency-Key must have 1 to 255 characters")
        if not self.is_from_one_user and not _UUID.fullmatch(_unquoted(self.text)):
            raise MCPError(INVALID_REQUEST, "Idempotency-Key must be a UUID, unless a token says which user is calling")

    def identify_under(self, owner: str) -> tuple[str, str]:
        """The name of the record, and the fingerprint that a repeat must match.

        A modern tool asks for input by ending its request, and the client sends it again with the answers. Each such
        round has a record of its own.
        """
        answers = self.params.get("inputResponses")
        this_round = (self.params.get("requestState"), sorted(answers) if isinstance(answers, dict) else None)
        arguments = {name: value for name, value in self.params.items() if name != "_meta"}
        record = "key:" + _digest(owner, _unquoted(self.text), this_round)
        return record, _digest(self.method, arguments, self.is_modern)


def _unquoted(key: str) -> str:
    """The header's draft standard writes it as a quoted string."""
    return key.strip('"')


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
