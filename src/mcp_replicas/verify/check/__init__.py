"""`mcp-replicas check`: examines any MCP deployment, over plain HTTP, for the faults of scaling out.

`discovery` first opens many conversations with the server. `_examine` below then runs the checks in order, and each
returns a `Conclusion`. docs/check.md lists them. The load test's judge is another package, `checker`.
"""

import asyncio
import sys
import time
from collections.abc import Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

from ...errors import SetupError
from ..client.asynchronous import AsyncMcpClient
from ..client.protocol import Conversation
from ..client.target import Redactor, Target, public_url
from .buffering import check_streams
from .conclusions import CheckReport, Conclusion, skipped
from .discovery import CLIENTS, Discovery, discover
from .opening_checks import check_accept, check_eras, check_host, check_redirects, check_sessions, nothing_served
from .state_checks import check_process_state, check_request_state
from .tool_calls import Tool, call_in_turn
from .tool_lists import Listing, check_tool_lists, list_tools

TOOL_CHECKS = ("process-state", "request-state")
CLIENT_CHECKS = ("streams", "tool-lists", *TOOL_CHECKS)


def run(
    url: str,
    *,
    tool: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: Path | None = None,
    as_json: bool = False,
) -> int:
    """Print a report on the deployment at `url`. Return 0 for no findings, 1 for findings, 2 if it was not examined.

    No tool is called unless `tool` names one, and that one is called many times.
    """
    report = CheckReport()
    try:
        target = Target(url, headers, ca_file)
        report = CheckReport(public_url(target.url), Redactor(target.secrets))
        report.conclusions, report.replicas = asyncio.run(_examine(target, tool, arguments or {}))
    except SetupError as error:
        report.error = str(error)
    if as_json:
        print(report.as_json())
    else:
        print(report.as_text(), file=sys.stderr if report.error else sys.stdout)
    return report.exit_code


async def _examine(
    target: Target, tool_name: str | None, arguments: Mapping[str, Any]
) -> tuple[dict[str, Conclusion], list[str]]:
    """Return each check's conclusion, and the names that replicas gave in `X-Replica`.

    A check is skipped where an earlier fault would make it blame the wrong thing.
    """
    async with aclosing(AsyncMcpClient(target, delete_attempts=CLIENTS)) as client:
        discovery = await discover(client)
        conclusions = {
            "host": check_host(discovery),
            "accept": await check_accept(discovery),
            "slash-redirect": await check_redirects(discovery),
            "protocol-eras": check_eras(discovery) if discovery.served else nothing_served(discovery),
            "sessions": await check_sessions(client, discovery.legacy),
        }
        conversations = _working_conversations(discovery, conclusions["sessions"])
        if conversations:
            conclusions["streams"] = await check_streams(discovery, conversations[0])
            listings = await list_tools(client, conversations)
            conclusions["tool-lists"] = check_tool_lists(listings)
            conclusions |= await _check_tool(client, listings, tool_name, arguments)
        else:
            conclusions |= dict.fromkeys(CLIENT_CHECKS, skipped("Neither protocol era works on every request"))
        return conclusions, sorted(client.replicas)


def _working_conversations(discovery: Discovery, sessions: Conclusion) -> list[Conversation]:
    if discovery.modern.served_everywhere:
        return discovery.modern.conversations
    return discovery.legacy.conversations if discovery.legacy.served_everywhere and sessions.status == "passed" else []


async def _check_tool(
    client: AsyncMcpClient, listings: list[Listing], name: str | None, arguments: Mapping[str, Any]
) -> dict[str, Conclusion]:
    if name is None:
        return dict.fromkeys(TOOL_CHECKS, skipped("No tool was named (--tool), so none was called"))
    # A tool that is not listed is still called: servers may hide tools, and their own error says the most.
    schema = next((listing.tools[name].get("inputSchema") for listing in listings if name in listing.tools), None)
    tool, conversations = Tool(client, name, arguments, schema), [listing.conversation for listing in listings]
    started = time.monotonic()
    batch = await call_in_turn(tool, conversations)
    return {
        "process-state": await check_process_state(tool, conversations, batch, time.monotonic() - started),
        "request-state": await check_request_state(tool, batch),
    }
