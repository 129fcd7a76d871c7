"""Tools that block their worker in each way, and their neighbours. Each run notes its start at the gate, if any."""

import asyncio
import ctypes
import os
import time
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic import BaseModel

from mcp_replicas import replayable

mcp = MCPServer("blocking")


class Guest(BaseModel):
    name: str


def note(gate: Path | None, event: str) -> None:
    if gate:
        with (gate / "events").open("a") as file:
            print(event, f"pid:{os.getpid()}", file=file)


def is_open(gate: Path | None) -> bool:
    return gate is None or (gate / "all").exists()


async def wait_at(gate: Path | None) -> None:
    while not is_open(gate):
        await asyncio.sleep(0.02)


def stall(seconds: float, how: str) -> None:
    if how == "sleep":
        time.sleep(seconds)
    else:
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # this keeps the GIL


async def block(
    ctx: Context,
    seconds: float,
    gate: Path | None = None,
    how: str = "sleep",
    reports: bool = False,
    times: int = 1,
    size: int = 0,
) -> str:
    note(gate, "started")
    for step in range(times):
        if reports:
            await ctx.report_progress(step)
            await wait_at(gate)
        note(gate, "blocking")
        stall(seconds, how)
    return "done" + "x" * size


@replayable
async def block_replayably(
    ctx: Context, seconds: float, gate: Path | None = None, how: str = "sleep", reports: bool = False, times: int = 1
) -> str:
    return await block(ctx, seconds, gate, how, reports, times)


async def wait(ctx: Context, gate: Path) -> str:
    note(gate, "started")
    await ctx.report_progress(0)
    await wait_at(gate)
    await ctx.report_progress(1)
    return "done"


@replayable
async def wait_replayably(ctx: Context, gate: Path) -> str:
    return await wait(ctx, gate)


async def greet(ctx: Context, gate: Path) -> str:
    note(gate, "started")
    return (await ctx.elicit("Who is there?", Guest)).data.name


async def quick(gate: Path | None = None) -> str:
    note(gate, "started")
    return "done"


async def on_loop(seconds: float, how: str) -> str:
    stall(seconds, how)
    return "done"


async def in_child_task(seconds: float, how: str) -> str:
    return await asyncio.create_task(on_loop(seconds, how))


def in_thread(seconds: float, how: str) -> str:
    stall(seconds, how)
    return "done"


def poll_in_thread(gate: Path) -> str:
    note(gate, "started")
    while not is_open(gate):
        time.sleep(0.02)
    return "done"


async def poll_on_loop(gate: Path, seconds: float = 0.02) -> str:
    """Is on the loop nearly all the time, but never for longer than `seconds`."""
    note(gate, "started")
    while not is_open(gate):
        time.sleep(seconds)
        note(gate, "polled")
        await asyncio.sleep(0)
    return "done"


WITHOUT_CONTEXT = [quick, on_loop, in_child_task, in_thread, poll_in_thread, poll_on_loop]
for tool in (block, block_replayably, wait, wait_replayably, greet, *WITHOUT_CONTEXT):
    mcp.tool(structured_output=False)(tool)
