"""An ordinary server for real clients to talk to. It knows nothing of replicas or of protocol eras."""

from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from pydantic import BaseModel

mcp = MCPServer("clients")


class Guest(BaseModel):
    name: str


@mcp.tool()
async def add(a: int, b: int) -> int:
    return a + b


async def ask_who(seat: int) -> Elicit[Guest]:
    return Elicit(f"Who has seat {seat}?", Guest)


@mcp.tool()
async def book(seat: int, guest: Annotated[Guest, Resolve(ask_who)]) -> str:
    return f"Seat {seat} is for {guest.name}"


@mcp.tool()
async def climb(steps: int, ctx: Context) -> int:
    for step in range(1, steps + 1):
        await ctx.report_progress(step, steps, f"Step {step}")
    return steps


@mcp.resource("seats://{seat}")
async def seat_label(seat: int) -> str:
    return f"Seat {seat}"


@mcp.tool()
async def announce(seat: int, ctx: Context) -> int:
    # Nobody subscribed to the next seat, so this one must not arrive.
    await ctx.notify_resource_updated(f"seats://{seat + 1}")
    await ctx.notify_resource_updated(f"seats://{seat}")
    await ctx.notify_tools_changed()
    await ctx.notify_prompts_changed()
    await ctx.notify_resources_changed()
    return seat
