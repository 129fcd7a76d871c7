"""An ordinary server whose slow tools wait at a gate: a folder, so that a test steers them without the stack's help."""

import asyncio
import gc
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp_types import EmptyResult, PingRequest, SamplingMessage, TextContent
from pydantic import BaseModel

from mcp_replicas import Counter, Store

POLL = 0.05

mcp = MCPServer("gated")
notes = Store("notes", scope="session")


class Guest(BaseModel):
    name: str


def note(gate: Path, event: str) -> None:
    with (gate / "events").open("a") as events:
        print(event, file=events)


def is_open(gate: Path, step: int = 1) -> bool:
    return (gate / str(step)).exists() or (gate / "all").exists()


@mcp.tool()
async def echo(text: str) -> str:
    return text


@mcp.tool()
async def visit() -> int:
    return await Counter("visits", scope="session").add()


@mcp.tool()
async def remember(text: str) -> None:
    await notes.set("text", text)


@mcp.tool()
async def recall(ctx: Context) -> dict[str, Any]:
    handshake = ctx.session.client_params.model_dump(by_alias=True, exclude_none=True)
    return {"text": await notes.get("text"), "handshake": handshake}


@mcp.tool()
async def hold(gate: Path, ctx: Context, steps: int = 1, hang_up: bool = False) -> int:
    """Reports step 0 at once and each other when the gate lets it. Returns how many calls have got through."""
    note(gate, "started")
    try:
        await ctx.report_progress(0)
        if hang_up:
            await ctx.close_sse_stream()
        for step in range(1, steps + 1):
            while not is_open(gate, step):
                await asyncio.sleep(POLL)
            await ctx.report_progress(step)
        count = await Counter(str(gate)).add()
    except asyncio.CancelledError:
        note(gate, "cancelled")
        raise
    note(gate, "finished")
    return count


@mcp.tool()
def hold_thread(gate: Path) -> str:
    note(gate, "started")
    while not is_open(gate):
        time.sleep(POLL)
    return "done"


@mcp.tool()
async def ask(method: str, ctx: Context) -> str:
    if method == "elicitation/create":
        return (await ctx.elicit("Who is there?", Guest)).data.name
    if method == "roots/list":
        return (await ctx.session.list_roots()).roots[0].name
    question = SamplingMessage(role="user", content=TextContent(text="Who is there?"))
    return (await ctx.session.create_message([question], max_tokens=9)).content.text


async def ask_who(seat: int) -> Elicit[Guest]:
    return Elicit(f"Who has seat {seat}?", Guest)


@mcp.tool()
async def book(seat: int, guest: Annotated[Guest, Resolve(ask_who)]) -> str:
    return f"Seat {seat} is for {guest.name}"


@mcp.tool()
async def chatter(ctx: Context) -> None:
    for level in ("debug", "info", "warning", "error"):
        await ctx.log(level, level)


@mcp.resource("notes://{name}")
async def read_note(name: str) -> str:
    return name


@mcp.tool()
async def announce(uris: list[str], ctx: Context, times: int = 1) -> None:
    await asyncio.gather(*(ctx.notify_resource_updated(uri) for uri in uris * times))


@mcp.tool()
async def announce_tools(ctx: Context) -> None:
    await ctx.notify_tools_changed()


@mcp.tool()
async def whisper(uris: list[str], ctx: Context) -> None:
    """To the caller's own GET stream only."""
    for uri in uris:
        await ctx.session.send_resource_updated(uri)


@mcp.tool()
async def hang_up_get_stream(ctx: Context) -> None:
    await ctx.close_standalone_sse_stream()


@mcp.tool()
async def flood(gate: Path, count: int, size: int, ctx: Context, on_get_stream: bool = False) -> int:
    for step in range(count):
        note(gate, "sending")
        if on_get_stream:
            await ctx.session.send_resource_updated(f"notes://{step}/{'x' * size}")
        else:
            await ctx.report_progress(step, message="x" * size)
    return count


@mcp.tool()
async def report(size: int, ctx: Context) -> str:
    await ctx.report_progress(0)
    return "x" * size


@mcp.tool()
async def ask_in_a_flood(gate: Path, count: int, size: int, ctx: Context, on_get_stream: bool = False) -> str:
    """Hangs up, asks, and while it waits for the answer floods the stream that has the question."""
    await ctx.report_progress(0)
    await ctx.close_sse_stream()
    while not is_open(gate):
        await asyncio.sleep(POLL)
    asking = asyncio.create_task(ctx.session.list_roots())
    await asyncio.sleep(POLL)
    await flood(gate, count, size, ctx, on_get_stream)
    note(gate, "flooded")
    return (await asking).roots[0].name


@mcp.tool()
async def ask_with_progress(ctx: Context) -> list[float]:
    heard = []

    async def on_progress(progress: float, *_: object) -> None:
        heard.append(progress)

    await ctx.session.send_request(PingRequest(), EmptyResult, progress_callback=on_progress)
    return heard


@mcp.tool()
async def live_objects() -> int:
    """Unlike the process's size, this falls again when memory is freed."""
    gc.collect()
    return sys.getallocatedblocks()
