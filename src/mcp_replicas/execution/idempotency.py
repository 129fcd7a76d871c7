"""Turns a caller's `Idempotency-Key` into the identity of one round of one call."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def check(key: str, *, is_own_scope: bool) -> None:
    if not 0 < len(_unquoted(key)) <= 255:
        raise MCPError(INVALID_REQUEST, "Idempotency-Key must have 1 to 255 characters")
    if not is_own_scope and not _UUID.fullmatch(_unquoted(key)):
        raise MCPError(INVALID_REQUEST, "Idempotency-Key must be a UUID, unless a token says which user is calling")


def identify(key: str, principal: str, method: str, params: Mapping[str, Any], modern: bool) -> tuple[str, str]:
    """The name of the call's record, and the fingerprint that a repeat must match."""
    answers = params.get("inputResponses")
    this_round = (params.get("requestState"), sorted(answers) if isinstance(answers, dict) else None)
    arguments = {name: value for name, value in params.items() if name != "_meta"}
    return "key:" + _digest(principal, _unquoted(key), this_round), _digest(method, arguments, modern)


def _unquoted(key: str) -> str:
    """The header's draft standard writes it as a quoted string."""
    return key.strip('"')


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
