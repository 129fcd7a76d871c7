"""Does the start of an event stream reach the client while the stream is still open?"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx2

from .client import Client
from .reply import is_event_stream, read_reply
from .survey import Survey
from .verdict import Verdict, finding, passed, skipped
from .wire import TOTAL_SECONDS, NoAnswer, Wire

PATIENCE_SECONDS = 1.0
STILL_OPEN_SECONDS = 0.2


@dataclass
class Probe:
    name: str
    request: httpx2.Request
    speaks_first: bool  # whether the protocol obliges the server to send an event at once
    opened: bool = False


async def check_streams(survey: Survey, client: Client) -> Verdict:
    """The first stream that allows a conclusion decides: they all pass through the same proxies."""
    reasons = []
    for probe in _probes(survey):
        verdict = await _judge(probe, client)
        if verdict.status != "skipped":
            return verdict
        reasons.append(verdict.summary)
    return skipped("; ".join(reasons))


def _probes(survey: Survey) -> list[Probe]:
    listen = {"notifications": {"toolsListChanged": True}}
    return [
        Probe("`subscriptions/listen`", client.request("subscriptions/listen", listen), speaks_first=True)
        for client in survey.modern.clients[:1]
    ] + [
        Probe("The GET stream", survey.wire.build("GET", client.headers), speaks_first=False)
        for client in survey.legacy.clients[:1]
    ]


async def _judge(probe: Probe, client: Client) -> Verdict:
    started = time.monotonic()
    watch = asyncio.create_task(_watch(probe, client.wire))
    try:
        await asyncio.wait([watch], timeout=PATIENCE_SECONDS)
        if not watch.done():
            # A busy server is late with everything. A held stream stays silent after a later request is answered.
            control = await client.wire.send(client.opening())
            if control.inconclusive:
                return skipped(f"{probe.name} was silent, but an ordinary request failed too: {control}")
            await asyncio.wait([watch], timeout=time.monotonic() - started)
        return watch.result() if watch.done() else _silent(probe, time.monotonic() - started)
    finally:
        watch.cancel()
        await asyncio.wait([watch])


async def _watch(probe: Probe, wire: Wire) -> Verdict:
    try:
        async with wire.stream(probe.request, TOTAL_SECONDS) as (response, chunks):
            if response.status_code != 200 or not is_event_stream(response):
                return skipped(f"{probe.name} is not offered ({await read_reply(response, chunks)})")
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


def _silent(probe: Probe, seconds: float) -> Verdict:
    if probe.opened and not probe.speaks_first:
        return skipped(f"{probe.name} opened, but had no event to time")
    missing = "no acknowledgement" if probe.opened else "not even its headers"
    return finding(
        "An event stream is held back on its way to the client",
        f"{probe.name} delivered {missing} in {seconds:.1f} s, while a later request was answered",
        fix="Turn off buffering and compression of text/event-stream in every proxy "
        "(nginx: proxy_buffering off; gzip off), and have the server flush its headers and each event.",
    )
