"""Servers whose handlers make a debit and then meet one of our errors, in each place where code can run."""

import contextlib
from pathlib import Path
from typing import Annotated

import anyio
from fastmcp import Context, FastMCP
from fastmcp.dependencies import Depends
from fastmcp.exceptions import ToolError
from fastmcp.server.auth.providers.jwt import StaticTokenVerifier
from fastmcp.server.middleware.error_handling import ErrorHandlingMiddleware
from fastmcp.server.sessions import UserSession
from mcp.server import MCPServer
from mcp.server.mcpserver import Resolve
from mcp.server.mcpserver.exceptions import ToolError as SdkToolError

from mcp_replicas import Counter, OutcomeUnknown, Unavailable, replayable


async def fail(how: str) -> str:
    """`how` is words joined by hyphens: `debit` to write first, `group` to fail in a task group, and the error."""
    words = how.split("-")
    if "debit" in words:
        await Counter("debits").add()
    if "group" in words:
        async with anyio.create_task_group() as outer, anyio.create_task_group() as inner:
            outer.start_soon(anyio.sleep_forever)
            inner.start_soon(fail, words[-1])
    if "session" in words:
        await Counter("visits", scope="session").add()
    if "both" in words:
        raise ExceptionGroup("two tasks failed", [ValueError(), Unavailable("a test"), OutcomeUnknown("a test")])
    raise {"unavailable": Unavailable, "unknown": OutcomeUnknown, "bug": ValueError}[words[-1]]("a test")


def furnish(server, tool_error):
    server.tool(name="tool")(replayable(fail))
    server.resource("fail://{how}")(fail)
    server.prompt(name="prompt")(fail)

    @server.tool()
    @replayable
    def sync_tool(how: str) -> str:
        return anyio.from_thread.run(fail, how)

    @server.tool()
    async def ordinary(how: str) -> str:
        return await fail(how)

    @server.tool()
    async def apologises(how: str) -> str:
        try:
            return await fail(how)
        except Exception as error:
            raise tool_error("Sorry") from error

    return server


sdk = furnish(MCPServer("failing"), SdkToolError)


@sdk.tool(name="injected")
@replayable
async def resolved(how: str, value: Annotated[str, Resolve(fail)]) -> str:
    return value


def on_fastmcp(**options):
    server = furnish(FastMCP("failing", **options), ToolError)

    async def dependency():
        return await fail("debit-unavailable")

    @server.tool
    @replayable
    async def injected(how: str, value: str = Depends(dependency)) -> str:
        return value

    return server


fast = on_fastmcp()
fast.mount(on_fastmcp(), namespace="plain")
fast.mount(on_fastmcp(mask_error_details=True, middleware=[ErrorHandlingMiddleware()]), namespace="masked")

# Ann's token before and after a refresh, another user of her client, and a user of another client. None has a subject.
CLIENTS = {"ann": "app", "ann-refreshed": "app", "bob": "app", "eve": "other"}
masked = on_fastmcp(
    mask_error_details=True,
    middleware=[ErrorHandlingMiddleware()],
    auth=StaticTokenVerifier({token: {"client_id": client} for token, client in CLIENTS.items()}),
)


@fast.tool
async def falls_back(how: str) -> str:
    with contextlib.suppress(ToolError):
        await fast.call_tool("tool", {"how": how})
    return "a fallback"


@fast.tool
@replayable
async def transfer(name: str, marks: str, gate: str, credit: str, ctx: Context) -> int:
    debits = await Counter(name).add()
    with open(marks, "a") as file:
        file.write(".")
    while not Path(gate).exists():
        await anyio.sleep(0.02)
    await (ctx.set_state("credit", 1) if credit == "state" else Counter(f"{name} credits").add())
    return debits


@masked.tool
async def order(name: str) -> int:
    return await Counter(name).add()


@masked.tool
async def swap_for_user(value: str, session: UserSession) -> list[str | None]:
    before = await session.get("value")
    await session.set("value", value)
    return [before]
