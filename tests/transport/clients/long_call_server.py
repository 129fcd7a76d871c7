"""A replayable tool that streams through two kills. It waits at a gate, as those of support/servers/lasting.py do."""

import asyncio
import itertools
import zlib
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Context

from mcp_replicas import Counter, replayable

mcp = MCPServer("long-call")

LARGE_MESSAGE = "x" * 2**19  # the Python client refuses an event of over 1 MiB
STUCK_SECONDS = 2


def note(gate: Path, event: str) -> None:
    with (gate / "events").open("a") as file:
        print(event, file=file)


def is_open(gate: Path, step: int) -> bool:
    return (gate / str(step)).exists() or (gate / "all").exists()


@mcp.tool(structured_output=False)
@replayable
async def flood(gate: Path, ctx: Context, ballast: str = "") -> str:
    """Reports 1, 2, 3... in large events until step 1 opens. It then reports 1001, and after step 2 it reports 1002.

    A client that does not read makes a report wait, once every buffer on the way is full. That is noted as "stuck".
    """
    note(gate, "started")
    count = await Counter(str(gate)).add()
    for step in itertools.takewhile(lambda _: not is_open(gate, 1), range(1, 1000)):
        timer = asyncio.get_running_loop().call_later(STUCK_SECONDS, note, gate, "stuck")
        await ctx.report_progress(step, message=LARGE_MESSAGE)
        timer.cancel()
    await ctx.report_progress(1001)
    while not is_open(gate, 2):
        await asyncio.sleep(0.02)
    await ctx.report_progress(1002)
    return f"{count} {zlib.crc32(ballast.encode())}"


@mcp.tool(structured_output=False)
async def count_of(gate: Path) -> str:
    return str(await Counter(str(gate)).get())
