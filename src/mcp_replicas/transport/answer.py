"""How a request ended, in the form that is sent, stored and counted."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mcp.shared.jsonrpc_dispatcher import handler_exception_to_error_data
from mcp_types import INTERNAL_ERROR, ErrorData

from ..execution.attempt import Call
from ..outcomes import OUTCOME_UNKNOWN, UNAVAILABLE, Unavailable
from . import wire

logger = logging.getLogger(__name__)


class Answer(NamedTuple):
    status: int
    member: bytes
    outcome: str


def of_result(result: Mapping[str, Any]) -> Answer:
    return Answer(200, wire.result_member(result), "tool_error" if result.get("isError") is True else "ok")


def of_failure(cause: Exception, call: Call, status_of: Callable[[ErrorData], int]) -> Answer:
    if isinstance(cause, wire.Refusal):
        if call.was_tried:
            cause.error.data = cause.error.data or {"outcome": "unknown"}
        return Answer(cause.count(), wire.error_member(cause.error), "error")
    error = handler_exception_to_error_data(call.verdict_on(cause) if isinstance(cause, Unavailable) else cause)
    if error is None:
        logger.error("A handler raised", exc_info=cause)
        error = ErrorData(code=INTERNAL_ERROR, message="Internal server error")
    outcome = {OUTCOME_UNKNOWN: "unknown", UNAVAILABLE: "unavailable"}.get(error.code, "error")
    return Answer(status_of(error), wire.error_member(error), outcome)
