"""The checks in order, each skipped where an earlier fault would make it blame the wrong thing."""

import time
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from .calls import Tool, call_in_turn
from .client import Client
from .eras import check_eras
from .front_door import check_accept, check_host, check_redirects, nobody_let_in
from .process_state import check_process_state
from .request_state import check_request_state
from .sessions import check_sessions
from .streams import check_streams
from .survey import Survey, take_survey
from .target import Target
from .tool_lists import Listing, check_tool_lists, list_tools
from .verdict import Verdict, skipped
from .wire import Wire

TOOL_CHECKS = ("process-state", "request-state")
CLIENT_CHECKS = ("streams", "tool-lists", *TOOL_CHECKS)


async def examine(
    target: Target, tool_name: str | None, arguments: Mapping[str, Any]
) -> tuple[dict[str, Verdict], list[str]]:
    """Return each check's verdict, and the names that replicas gave in `X-Replica`."""
    async with aclosing(Wire(target)) as wire:
        survey = await take_survey(wire)
        verdicts = {
            "host": check_host(survey),
            "accept": await check_accept(survey),
            "slash-redirect": await check_redirects(survey),
            "protocol-eras": check_eras(survey) if survey.served else nobody_let_in(survey),
            "sessions": await check_sessions(survey.legacy),
        }
        if clients := _working_clients(survey, verdicts["sessions"]):
            verdicts["streams"] = await check_streams(survey, clients[0])
            listings = await list_tools(clients)
            verdicts["tool-lists"] = check_tool_lists(listings)
            verdicts |= await _check_tool(listings, tool_name, arguments)
        else:
            verdicts |= dict.fromkeys(CLIENT_CHECKS, skipped("Neither protocol era works on every request"))
        return verdicts, sorted(wire.replicas)


def _working_clients(survey: Survey, sessions: Verdict) -> list[Client]:
    if survey.modern.served_everywhere:
        return survey.modern.clients
    return survey.legacy.clients if survey.legacy.served_everywhere and sessions.status == "passed" else []


async def _check_tool(listings: list[Listing], name: str | None, arguments: Mapping[str, Any]) -> dict[str, Verdict]:
    if name is None:
        return dict.fromkeys(TOOL_CHECKS, skipped("No tool was named (--tool), so none was called"))
    # A tool that is not listed is still called: servers may hide tools, and their own error says the most.
    schema = next((listing.tools[name].get("inputSchema") for listing in listings if name in listing.tools), None)
    tool, clients = Tool(name, arguments, schema), [listing.client for listing in listings]
    started = time.monotonic()
    batch = await call_in_turn(tool, clients)
    return {
        "process-state": await check_process_state(tool, clients, batch, time.monotonic() - started),
        "request-state": await check_request_state(tool, batch),
    }
