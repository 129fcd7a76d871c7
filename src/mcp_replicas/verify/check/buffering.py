"""`streams`: does the start of an event stream reach the client while the stream is still open?"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import httpx2

from ..client.asynchronous import TOTAL_SECONDS, AsyncMcpClient, NoAnswer, read_answer
from ..client.protocol import Conversation
from ..client.sse import is_event_stream
from .conclusions import Conclusion, finding, passed, skipped
from .discovery import Discovery

PATIENCE_SECONDS = 1.0
STILL_OPEN_SECONDS = 0.2


@dataclass
class Probe:
    """A request that should open an event stream."""

    name: str
    request: httpx2.Request
    speaks_first: bool  # whether the protocol obliges the server to send an event at once
    opened: bool = False


async def check_streams(discovery: Discovery, conversation: Conversation) -> Conclusion:
    """The first stream that allows a conclusion decides: they all pass through the same proxies."""
    reasons = []
    for probe in _probes(discovery):
        conclusion = await _judge(probe, discovery.client, conversation)
        if conclusion.status != "skipped":
            return conclusion
        reasons.append(conclusion.summary)
    return skipped("; ".join(reasons))


def _probes(discovery: Discovery) -> Iterator[Probe]:
    client = discovery.client
    if discovery.modern.conversations:
        modern = discovery.modern.conversations[0]
        listen = modern.message("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        yield Probe("`subscriptions/listen`", client.build(modern, listen), speaks_first=True)
    if discovery.legacy.conversations:
        yield Probe("The GET stream", client.build(discovery.legacy.conversations[0]), speaks_first=False)


async def _judge(probe: Probe, client: AsyncMcpClient, conversation: Conversation) -> Conclusion:
    started = time.monotonic()
    watch = asyncio.create_task(_watch(probe, client))
    try:
        await asyncio.wait([watch], timeout=PATIENCE_SECONDS)
        if not watch.done():
            # A busy server is late with everything. A held stream stays silent after a later request is answered.
            control = await client.send(client.build(conversation, conversation.opening()))
            if control.inconclusive:
                return skipped(f"{probe.name} was silent, but an ordinary request failed too: {control}")
            await asyncio.wait([watch], timeout=time.monotonic() - started)
        return watch.result() if watch.done() else _silent(probe, time.monotonic() - started)
    finally:
        watch.cancel()
        await asyncio.wait([watch])


async def _watch(probe: Probe, client: AsyncMcpClient) -> Conclusion:
    try:
        async with client.stream(probe.request, TOTAL_SECONDS) as (response, chunks):
            if response.status_code != 200 or not is_event_stream(response.headers):
                return skipped(f"{probe.name} is not offered ({await read_answer(response, chunks)})")
            probe.opened = True
            if await anext(chunks, None) and await _stays_open(chunks):
                return passed(f"{probe.name} delivered while it was still open")
            return skipped(f"{probe.name} ended at once, which would empty any buffer")
    except NoAnswer as error:
        return skipped(f"{probe.name} failed ({error})")


async def _stays_open(chunks: AsyncIterator[bytes]) -> bool:
    try:
        async with asyncio.timeout(STILL_OPEN_SECONDS):
            async for _ in chunks:
                pass
    except TimeoutError:
        return True
    return False


def _silent(probe: Probe, seconds: float) -> Conclusion:
    if probe.opened and not probe.speaks_first:
        return skipped(f"{probe.name} opened, but had no event to time")
    missing = "no acknowledgement" if probe.opened else "not even its headers"
    return finding(
        "An event stream is held back on its way to the client",
        f"{probe.name} delivered {missing} in {seconds:.1f} s, while a later request was answered",
        fix="Turn off buffering and compression of text/event-stream in every proxy "
        "(nginx: proxy_buffering off; gzip off), and have the server flush its headers and each event.",
    )
