"""`process-state` and `request-state`: the checks that call the user's tool."""

import asyncio
import re

from mcp.types import INVALID_PARAMS

from ..client.protocol import Conversation
from .conclusions import Conclusion, finding, passed, skipped
from .counting import Series, is_one_count, series_in, suspected_steps, tallies_go_on
from .discovery import CLIENTS
from .tool_calls import Batch, Round, Tool, call_in_turn

NAMES_THE_STATE = re.compile(r"request.?state", re.IGNORECASE)


async def check_process_state(
    tool: Tool, conversations: list[Conversation], batch: Batch, batch_seconds: float
) -> Conclusion:
    """Does the tool count in one place, or once in every process?"""
    if batch.problem:
        return skipped(batch.problem)
    series = series_in(batch.results)
    suspects = [(place, step) for place, values in series.items() for step in suspected_steps(values)]
    if suspects:
        # A clock that moved during the calls moves further during a pause twice as long. A count stands still.
        await asyncio.sleep(min(2 * batch_seconds, tool.client.seconds_left))
        more = await call_in_turn(tool, conversations * 2)
        if more.problem:
            return skipped(more.problem)
        later = series_in(more.results)
        for place, step in suspects:
            if place in later and tallies_go_on(series[place], later[place], step):
                return _kept_per_process(tool, place, series[place], later[place])
    for place, values in series.items():
        if is_one_count(values):
            return passed(f"{len(values)} calls of {tool.name} counted {_listed(values)} in {place}")
    return skipped(f"No number in the results of {tool.name} moves by one step a call, so they show no state")


def _kept_per_process(tool: Tool, place: str, before_pause: Series, after_pause: Series) -> Conclusion:
    return finding(
        f"{tool.name} keeps its state in each process, so the answer depends on the replica",
        f"Calls made one after another gave {_listed(before_pause)} in {place}",
        f"After a pause, they went on with {_listed(after_pause)}",
        fix="Move the state to a store that all replicas share, such as Redis (mcp-replicas: Counter or Store).",
    )


def _listed(values: Series) -> str:
    return ", ".join(f"{value:.15g}" for value in values)


async def check_request_state(tool: Tool, batch: Batch) -> Conclusion:
    """Can a call that asked a question on one replica go on at another?"""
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
        return skipped(f"No replica accepted the answers to {tool.name}: {refused[0].answer}")
    return finding(
        "A `requestState` issued by one replica is refused by others",
        f"{len(refused)} of {len(echoes)} rounds that sent one back got {refused[0].answer}",
        "A refused request was accepted when sent again unchanged",
        fix="Give every replica the same key and server name (Python SDK: request_state_security="
        "RequestStateSecurity(keys=[...])), and keep nothing that the state refers to in one process.",
    )


def _is_refused(echo: Round) -> bool:
    """Narrow on purpose: a round that failed for another reason may have had effects, and is not sent again."""
    if not echo.failed or echo.answer.inconclusive:
        return False
    return echo.answer.error.get("code") == INVALID_PARAMS or bool(NAMES_THE_STATE.search(str(echo.answer)))


async def _is_accepted_somewhere(tool: Tool, refused: Round) -> bool:
    # Twice round, so that a balancer that picks at random is also likely to reach the issuer.
    for _ in range(2 * CLIENTS):
        again = await tool.call(refused.conversation, refused.continuation)
        if not _is_refused(again):
            return again.answer.succeeded
    return False
