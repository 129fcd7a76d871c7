"""Tools that run the steps that they are sent, and differ only in what they promise."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.types import ToolAnnotations
from pydantic import BaseModel

from mcp_replicas import Counter, Store, Unavailable, replayable

mcp = MCPServer("workshop")
Steps = list[tuple[str, list[Any], dict[str, Any]]]


def on_state(verb, suffix, name, *arguments, scope="global", **options):
    if verb == "append":
        key, item = arguments
        verb, arguments = "update", (key, lambda old: [*old, item] if isinstance(old, list) else [item])
    handle = (Counter if verb in ("add", "count") else Store)(name, scope=scope)
    return getattr(handle, verb.replace("count", "get") + suffix)(*arguments, **options)


async def perform(verb, arguments, options):
    match verb, *arguments:
        case "mark", path:
            with open(path, "a") as marks:
                marks.write(".")
        case "wait", path:
            while not Path(path).exists():
                await asyncio.sleep(0.01)
        case "text", length:
            return "x" * length
        case "log", message:
            logging.getLogger("workshop").warning(message)
        case "fail", message:
            raise RuntimeError(message)
        case ("pid",):
            return os.getpid()
        case "add_pid", name:
            return await Counter(name).add(os.getpid())
        case "error_of", step:
            try:
                await perform(*step)
            except Unavailable as error:
                return str(error)
        case "together", *steps:
            return await asyncio.gather(*(perform(*step) for step in steps))
        case _:
            return await on_state(verb, "", *arguments, **options)
    return None


def add_runner(name, decorate=lambda tool: tool, **hints):
    @mcp.tool(name, annotations=ToolAnnotations(**hints))
    @decorate
    async def runner(steps: Steps) -> list[Any]:
        return [await perform(*step) for step in steps]


add_runner("ordinary")
add_runner("replayable", replayable)
add_runner("read_only", read_only_hint=True)
add_runner("idempotent", idempotent_hint=True)


@mcp.tool()
@replayable
def blocking(steps: Steps) -> list[Any]:
    return [on_state(verb, "_sync", *arguments, **options) for verb, arguments, options in steps]


@mcp.tool()
def in_threads(name: str, times: int) -> list[int]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: Counter(name).add_sync(), range(times)))


@mcp.tool()
def in_own_loop(name: str) -> int:
    return asyncio.run(Counter(name).add())


@mcp.tool()
def log_from_thread(message: str) -> bool:
    logging.getLogger("workshop").warning(message)
    return True


@mcp.tool()
async def request_headers(ctx: Context) -> dict[str, str]:
    return dict(ctx.headers)


@mcp.tool()
async def who() -> str:
    return get_access_token().subject


class Confirmation(BaseModel):
    sure: bool


async def ask(name: str) -> Elicit[Confirmation]:
    await Counter(f"{name} asked").add()
    return Elicit("Sure?", Confirmation)


@mcp.tool()
async def confirmed(name: str, answer: Annotated[Confirmation, Resolve(ask)]) -> list[int]:
    return [await Counter(name).add(int(answer.sure))]
