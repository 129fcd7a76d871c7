"""The calls made outside the load: a first look at the server, and the final count."""

import time
import uuid
from contextlib import suppress
from dataclasses import replace

from ...errors import SetupError
from ..checker.history import ADD, CONFIRMED_ADD, ORDER_TOOLS, READ, SESSION_ADD, STORED_ADD
from ..client.answers import CallError, count_in
from ..client.blocking import McpClient
from ..client.protocol import Json, tool_headers
from ..client.target import Target, public_url
from .plan import Plan
from .workload import Workload

ADVICE = {
    401: "The server wants credentials: pass a valid Authorization header.",
    403: "The server does not allow these credentials.",
    421: "The server does not accept this Host: add it to the server's allowed hosts, or pass a Host header.",
}
MOST_PAGES = 1000


def survey(plan: Plan) -> Workload:
    """Find out what the server speaks and offers, changing nothing. Raises SetupError where no load could work."""
    try:
        endpoint = Target(plan.url, plan.headers, plan.ca_file)
        modern, legacy = McpClient(endpoint), McpClient(endpoint, "legacy")
    except ValueError as error:
        raise SetupError(f"Cannot start the load test: {error}.") from None
    url = public_url(plan.url)
    with modern, legacy:
        try:
            clients = speakers(plan, modern, legacy)
            workload = choose_workload(plan, clients, list_tools(clients[0]))
            if not workload.tool:
                count_in(clients[0].call(READ, workload.arguments))
        except CallError as error:
            advice = ADVICE.get(error.status or 0, "")
            raise SetupError(f"Cannot load {url}: {str(error).rstrip('.')}. {advice}".strip()) from None
        if plan.profile in ("sticky", "shared") and not legacy.session_id:
            raise SetupError(f"{url} issued no session, so it does not run the {plan.profile} profile.")
    return workload


def speakers(plan: Plan, modern: McpClient, legacy: McpClient) -> list[McpClient]:
    """The clients whose era the server speaks. Every profile speaks both; a stranger may refuse one."""
    clients: list[McpClient] = []
    try:
        modern.request("server/discover", {})
        clients.append(modern)
    except CallError as error:
        if plan.profile or not refuses_era(error):
            raise
    try:
        legacy.open()
    except CallError as error:
        if plan.profile or not clients or not refuses_era(error):
            raise
        # A server that loses the session it has just issued does speak the era, and the load will show the fault.
        if not (legacy.trace.lost_session or legacy.session_id):
            return clients
    return [*clients, legacy]


def refuses_era(error: CallError) -> bool:
    return error.status is not None and error.status < 500 and error.status not in ADVICE


def list_tools(client: McpClient) -> dict[str, Json]:
    tools: dict[str, Json] = {}
    params: Json = {}
    for _ in range(MOST_PAGES):
        page = client.request("tools/list", params)
        tools |= {tool["name"]: tool for tool in page.get("tools", [])}
        if not page.get("nextCursor"):
            break
        params = {"cursor": page["nextCursor"]}
    return tools


def choose_workload(plan: Plan, clients: list[McpClient], tools: dict[str, Json]) -> Workload:
    for needed in [plan.tool] if plan.tool else [ADD, READ]:
        if needed not in tools:
            offered = ", ".join(sorted(tools)[:20]) or "none"
            raise SetupError(
                f"{public_url(plan.url)} has no tool {needed!r}. Choose one with --tool and --args. It has: {offered}."
            )
    workload = Workload(
        url=plan.url,
        headers=dict(plan.headers),
        ca_file=str(plan.ca_file) if plan.ca_file else None,
        eras=[client.era for client in clients],
        arguments=dict(plan.arguments) if plan.tool else {"name": f"loadtest-{uuid.uuid4().hex}"},
    )
    if plan.tool:
        routing = tool_headers(plan.tool, tools[plan.tool].get("inputSchema"), plan.arguments)
        return replace(workload, tool=plan.tool, routing=routing)
    # Each `naive` process seals a call's rounds with a key of its own, and those failures would bury the lost counts.
    wanted = [SESSION_ADD, STORED_ADD] if plan.profile == "naive" else [SESSION_ADD, STORED_ADD, CONFIRMED_ADD]
    if all(tool in tools for tool in ORDER_TOOLS):  # an order that is written must also be read and deleted
        wanted += ORDER_TOOLS
    return replace(workload, extras=[tool for tool in wanted if tool in tools])


def read_final_count(workload: Workload, patience: float) -> int | None:
    """Unlike the users' calls this is tried again, for `patience` seconds: a read changes nothing."""
    deadline = time.monotonic() + patience
    while True:
        with McpClient(workload.endpoint(), workload.eras[0]) as client, suppress(CallError):
            client.open()
            return count_in(client.call(READ, workload.arguments))
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.2)
