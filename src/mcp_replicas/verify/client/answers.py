"""What an answer, or the lack of one, says about whether a call was applied."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from ..checker.history import Outcome

Json = dict[str, Any]

TIMEOUT_SECONDS = 25.0
LONGEST_ERROR = 300


@dataclass
class Attempt:
    """What is known of one call so far. All its requests share one deadline."""

    timeout: float = TIMEOUT_SECONDS
    start: float = field(default_factory=time.monotonic)
    replica: str = ""
    under_way: bool = False
    lost_session: bool = False

    @property
    def deadline(self) -> float:
        return self.start + self.timeout


class CallError(Exception):
    """A call that did not end in a result."""

    def __init__(self, outcome: Outcome, message: str, status: int | None = None, *, hung: bool = False) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.status = status
        self.hung = hung


def parse(data: bytes) -> Json:
    """The JSON object in `data`, or an empty one."""
    try:
        message = json.loads(data)
    except ValueError:
        return {}
    return message if isinstance(message, dict) else {}


def error_in(status: int, body: bytes) -> CallError:
    """Judge an answer that is not a result. The server's own word on the outcome outranks the status."""
    outcome: Outcome = "failed" if 400 <= status < 500 else "unknown"
    error = parse(body).get("error")
    if not isinstance(error, dict):
        text = body.decode(errors="replace") or "an empty body"
        return CallError(outcome, f"HTTP {status} without a result: {text}", status)
    match error.get("data"):
        case {"outcome": "not_applied"}:
            outcome = "failed"
        case {"outcome": "unknown"}:
            outcome = "unknown"
    return CallError(outcome, f"HTTP {status}, error {error.get('code')}: {error.get('message')}", status)


def result_in(message: Json, request_id: int, body: bytes) -> Json:
    result = message.get("result")
    if message.get("id") != request_id or not isinstance(result, dict):
        raise error_in(200, body)
    return result


def require_success(result: Json) -> Json:
    """A tool may have had its effect before it raised, so its error is an unknown outcome."""
    match result:
        case {"isError": True, "content": [{"text": text}, *_]}:
            raise CallError("unknown", f"the tool reported an error: {text}")
        case {"isError": True}:
            raise CallError("unknown", "the tool reported an error")
        case {"content": list()} | {"structuredContent": _}:
            return result
    raise CallError("unknown", "the result is not a tool's result")


def count_in(result: Json) -> int:
    match result:
        case {"structuredContent": {"count": count}} if type(count) is int:
            return count
    raise CallError("unknown", "the result holds no count")
