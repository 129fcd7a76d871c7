"""Replayable tools that a replay could mislead. Each holds at the `trail` steps after its first write."""

import asyncio
import contextlib
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

from workshop import Steps, mcp, perform

from mcp_replicas import Counter, OutcomeUnknown, Store, replayable

executor, plain_threads = ThreadPoolExecutor(2), ThreadPool(2)


async def hold(trail):
    for step in trail:
        await perform(*step)


@mcp.tool()
@replayable
async def order_once(name: str, trail: Steps) -> str:
    if await Store(name).get("seen"):
        return "seen"
    await Store(name).set("seen", 1)
    await hold(trail)
    await Counter(name).add()
    return "ordered"


@mcp.tool()
@replayable
async def order_later(name: str, trail: Steps) -> str:
    """Holds between its read and its only write."""
    is_closed = await Store(name).get("closed")
    await hold(trail)
    return "closed" if is_closed else f"order {await Counter(name).add()}"


@mcp.tool()
@replayable
async def pop(name: str, trail: Steps) -> str:
    taken = "empty"

    def take(items):
        nonlocal taken
        taken = items[0] if items else "empty"
        return items[1:]

    await Store(name).update("queue", take)
    await hold(trail)
    return taken


@mcp.tool()
@replayable
async def withdraw(name: str, trail: Steps) -> str:
    def debit(balance):
        if balance < 1:
            raise ValueError
        return balance - 1

    try:
        await Store(name).update("balance", debit, default=0)
    except ValueError:
        await Counter(name).add()
        await hold(trail)
        return "refused"
    return "paid"


@mcp.tool()
@replayable
async def random_key(name: str, trail: Steps) -> str:
    with contextlib.suppress(OutcomeUnknown):
        await Store(name).set(str(uuid.uuid4()), 1)
    await hold(trail)
    return "stored"


@mcp.tool()
@replayable
async def only_in_process(name: str, trail: Steps, pid: int) -> str:
    if os.getpid() == pid:
        await Counter(name).add()
        await hold(trail)
    return "done"


@mcp.tool()
@replayable
async def in_own_executor(name: str, trail: Steps) -> int:
    count = await asyncio.wrap_future(executor.submit(Counter(name).add_sync))
    await hold(trail)
    return count


@mcp.tool()
@replayable
async def in_plain_thread(name: str, before: Steps, trail: Steps) -> int:
    await hold(before)
    count = await asyncio.to_thread(plain_threads.apply, Counter(name).add_sync)
    await hold(trail)
    return count


@mcp.tool()
@replayable
async def size_of(name: str) -> int:
    return len(await Store(name).get("k"))


@mcp.tool()
@replayable
async def in_thread_that_outlives_it(name: str, folder: str) -> int:
    def add():
        while not Path(folder, "gate").exists():
            time.sleep(0.01)
        return Counter(name).add_sync()

    try:
        return await asyncio.to_thread(plain_threads.apply, add)
    except asyncio.CancelledError:
        Path(folder, "cancelled").touch()
        raise


@mcp.tool()
@replayable
async def with_late_sibling(name: str, before: Steps, after: Steps) -> None:
    async def add_later():
        await hold(before)
        with contextlib.suppress(Exception):
            await Counter(name).add()
        await hold(after)

    await asyncio.gather(Store(name).set("k", 1), add_later())


@mcp.tool()
@replayable
def blocks_then_writes(name: str, folder: str, from_bare_thread: bool) -> None:
    """It cannot be interrupted. The bare thread writes only after the tool has returned."""

    def wait_for(gate):
        while not Path(folder, gate).exists():
            time.sleep(0.01)

    def add(gate):
        wait_for(gate)
        try:
            Counter(name).add_sync()
        finally:
            Path(folder, "tried").touch()

    Counter(name).get_sync()
    Path(folder, "started").touch()
    if from_bare_thread:
        plain_threads.apply_async(add, ["second gate"])
        wait_for("gate")
    else:
        add("gate")
