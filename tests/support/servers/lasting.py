"""Replayable tools that last, and one that is not replayable. Each run notes its process at the gate."""

import asyncio
import itertools
import os
import signal
import time
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic import BaseModel

from mcp_replicas import Counter, replayable

mcp = MCPServer("lasting")


class Guest(BaseModel):
    name: str


def note(gate: Path, *events: str) -> None:
    with (gate / "events").open("a") as file:
        print(*events, file=file)


def start(gate: Path) -> None:
    note(gate, "started", f"pid:{os.getpid()}")


async def wait_at(gate: Path, step: int) -> None:
    try:
        while not ((gate / str(step)).exists() or (gate / "all").exists()):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note(gate, "cancelled")
        raise


@mcp.tool(structured_output=False)
@replayable
async def work(gate: Path, ctx: Context, steps: int = 1, note_bytes: int = 0, text: str = "", times: int = 1) -> str:
    """Counts, reports step 0 at once and each other when the gate lets it, and counts again."""
    start(gate)
    first = await Counter(str(gate)).add()
    await ctx.report_progress(0, message=text or None)
    for step in range(1, steps + 1):
        await wait_at(gate, step)
        await ctx.report_progress(step, message="x" * note_bytes or None)
    last = await Counter(str(gate)).add()
    note(gate, "finished")
    return f"{first} {last}{text * times}"


@mcp.tool(structured_output=False)
async def send_mail(gate: Path, ctx: Context) -> str:
    start(gate)
    await ctx.report_progress(0)
    await wait_at(gate, 1)
    return "sent"


@mcp.tool(structured_output=False)
@replayable
async def greet(gate: Path, ctx: Context) -> str:
    start(gate)
    guest = await ctx.elicit("Who is there?", Guest)
    note(gate, "answered")
    await wait_at(gate, 1)
    return guest.data.name


@mcp.tool(structured_output=False)
@replayable
async def crash(gate: Path, ctx: Context, after: float = 0) -> str:
    start(gate)
    await ctx.report_progress(0)
    await asyncio.sleep(after)
    os.kill(os.getpid(), signal.SIGKILL)
    return ""


@mcp.tool(structured_output=False)
@replayable
async def await_cancelled_task(gate: Path, ctx: Context) -> None:
    start(gate)
    await ctx.report_progress(0)
    await wait_at(gate, 1)
    task = asyncio.create_task(asyncio.sleep(1))
    task.cancel()
    await task


@mcp.tool(structured_output=False)
async def report_from_tasks(tasks: int, seconds: float, ctx: Context) -> str:
    steps, deadline = itertools.count(), time.monotonic() + seconds

    async def report() -> None:
        while time.monotonic() < deadline:
            await ctx.report_progress(next(steps))
            await asyncio.sleep(0)

    await asyncio.gather(*(report() for _ in range(tasks)))
    return str(next(steps))


@mcp.tool(structured_output=False)
async def hang_up(gate: Path, ctx: Context) -> str:
    await ctx.report_progress(0)
    await wait_at(gate, 1)
    await ctx.close_sse_stream()
    await wait_at(gate, 2)
    note(gate, "finished")
    return "done"


@mcp.tool(structured_output=False)
async def echo(text: str) -> str:
    return text
