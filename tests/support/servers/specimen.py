"""One server with a little of everything, to put behind both transports."""

from typing import Annotated, Any

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic import Field

mcp = MCPServer("specimen", log_level="CRITICAL")


@mcp.tool()
async def echo(value: Any = None) -> dict[str, Any]:
    return {"value": value}


@mcp.tool()
def add(a: int, b: int) -> int:
    return a + b


@mcp.tool()
async def routed(
    region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})] = "none",
    shard: Annotated[int, Field(json_schema_extra={"x-mcp-header": "Shard"})] = 0,
) -> str:
    return f"{region} {shard}"


@mcp.tool()
async def chatty(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "half")
    await ctx.report_progress(2)
    return "done"


@mcp.tool()
async def refuse(code: int) -> str:
    raise MCPError(code, "Refused", {"kept": None})


@mcp.tool()
async def crash() -> str:
    raise RuntimeError("Not for the caller's eyes")


@mcp.tool()
async def facts(ctx: Context) -> str:
    return repr((ctx.protocol_version, ctx.request_id, ctx.client_capabilities, ctx.session.client_params))


@mcp.resource("notes://{title}")
async def note(title: str) -> str:
    return title


@mcp.prompt()
async def greet(who: str) -> str:
    return f"Hello, {who}"


def stock_stateless():
    return mcp.streamable_http_app(stateless_http=True)


def stock_with_sessions():
    return mcp.streamable_http_app()
