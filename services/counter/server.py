"""The counter service: an ordinary MCP server whose state lives in `Counter`."""

import os
import socket
from typing import Annotated, Any

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.mcpserver import Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import INVALID_PARAMS, ToolAnnotations
from pydantic import BaseModel, Field

from mcp_replicas import Counter, replayable

REPLICA = os.environ.get("MCP_REPLICAS_REPLICA") or socket.gethostname()

Name = Annotated[str, Field(min_length=1, max_length=200)]


class Count(BaseModel):
    count: int
    replica: str
    pid: int


class Confirmation(BaseModel):
    confirm: bool


async def refuse_unknown_arguments(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
    """The SDK drops arguments it does not know, so a misspelt `name` would raise the default counter."""
    if ctx.method == "tools/call" and ctx.params and isinstance(arguments := ctx.params.get("arguments"), dict):
        for argument in arguments:
            if argument != "name" or ctx.params.get("name") == "session_counter":
                raise MCPError(INVALID_PARAMS, f"Unknown argument {argument[:100]!r}")
    return await call_next(ctx)


mcp = MCPServer("counter", middleware=[refuse_unknown_arguments])
steps = Counter("steps", scope="session")


def counted(count: int) -> Count:
    return Count(count=count, replica=REPLICA, pid=os.getpid())


@mcp.tool()
@replayable
async def counter(name: Name = "default") -> Count:
    """Add one to a counter."""
    return counted(await Counter(name).add())


@mcp.tool(annotations=ToolAnnotations(read_only_hint=True))
async def read_counter(name: Name = "default") -> Count:
    """Read a counter without changing it."""
    return counted(await Counter(name).get())


@mcp.tool()
@replayable
async def session_counter() -> Count:
    """Add one to a counter that lives and dies with this session."""
    return counted(await steps.add())


async def ask_first(name: str) -> Elicit[Confirmation]:
    return Elicit(f"Add one to {name}?", Confirmation)


@mcp.tool()
@replayable
async def confirmed_counter(answer: Annotated[Confirmation, Resolve(ask_first)], name: Name = "default") -> Count:
    """Ask the user, then add one to a counter."""
    if not answer.confirm:
        raise ToolError("Not confirmed")
    return await counter(name)
