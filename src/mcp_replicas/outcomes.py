"""The errors that tell a caller what is known about a call. Uncaught, each becomes a JSON-RPC error."""

from mcp.shared.exceptions import MCPError

# Outside -32768..-32000, which JSON-RPC and MCP reserve.
OUTCOME_UNKNOWN = -31001
UNAVAILABLE = -31002
NO_SESSION = -31003


class OutcomeUnknown(MCPError):
    """The write or the call may or may not have taken effect. It has not taken effect twice."""

    def __init__(self, cause: str) -> None:
        super().__init__(OUTCOME_UNKNOWN, f"Outcome unknown: {cause}", {"outcome": "unknown"})


class Unavailable(MCPError):
    """The operation certainly did not take effect, and may be tried again."""

    def __init__(self, cause: str, *, is_whole_call: bool = True) -> None:
        message = f"Not applied: {cause}" if is_whole_call else f"A step failed, and others may have applied: {cause}"
        super().__init__(UNAVAILABLE, message, {"outcome": "not_applied"})
        self.cause = cause


class NoSession(MCPError):
    """Session-scoped state was used without a session."""

    def __init__(self, cause: str) -> None:
        super().__init__(NO_SESSION, f"No session: {cause}")
