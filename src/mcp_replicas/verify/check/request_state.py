"""Can a call that asked a question on one replica go on at another?"""

import re

from mcp.types import INVALID_PARAMS

from .calls import Batch, Round, Tool
from .verdict import Verdict, finding, passed, skipped
from .wire import CLIENTS

NAMES_THE_STATE = re.compile(r"request.?state", re.IGNORECASE)


async def check_request_state(tool: Tool, batch: Batch) -> Verdict:
    echoes = [each for each in batch.rounds if "requestState" in each.continuation]
    if not echoes:
        return skipped(batch.problem or f"{tool.name} issued no `requestState`: name a tool that asks a question")
    refused = [each for each in echoes if _is_refused(each)]
    if not refused:
        if batch.problem:
            return skipped(batch.problem)
        return passed(f"All {len(echoes)} rounds that sent one back were accepted")
    # The made-up answer could be what is wrong. Only a request that is refused here and accepted there rules that out.
    if not await _is_accepted_somewhere(tool, refused[0]):
        return skipped(f"No replica accepted the answers to {tool.name}: {refused[0].reply}")
    return finding(
        "A `requestState` issued by one replica is refused by others",
        f"{len(refused)} of {len(echoes)} rounds that sent one back got {refused[0].reply}",
        "A refused request was accepted when sent again unchanged",
        fix="Give every replica the same key and server name (Python SDK: request_state_security="
        "RequestStateSecurity(keys=[...])), and keep nothing that the state refers to in one process.",
    )


def _is_refused(echo: Round) -> bool:
    """Narrow on purpose: a round that failed for another reason may have had effects, and is not sent again."""
    if not echo.failed or echo.reply.inconclusive:
        return False
    return echo.reply.error.get("code") == INVALID_PARAMS or bool(NAMES_THE_STATE.search(str(echo.reply)))


async def _is_accepted_somewhere(tool: Tool, refused: Round) -> bool:
    # Twice round, so that a balancer that picks at random is also likely to reach the issuer.
    for _ in range(2 * CLIENTS):
        again = await tool.call(refused.client, refused.continuation)
        if not _is_refused(again):
            return again.reply.succeeded
    return False
