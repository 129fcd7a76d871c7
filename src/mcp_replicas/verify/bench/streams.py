"""Streams that are held open."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from ..client.sse import SseParser
from .client import Client
from .requests import INITIALIZED, CheckFailed, Request, tool

LISTEN = Request("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, ("acknowledged",))
ANNOUNCE = tool("announce", '"announced":true')


def listen(stack: ExitStack, port: int, count: int) -> list[Iterator[bytes]]:
    """Each stream's events, after its acknowledgement."""
    streams = []
    for _ in range(count):
        response = stack.enter_context(closing(Client(port))).post(LISTEN)
        streams.append(events := SseParser().read(response.chunks()))
        LISTEN.verify(response.status, next(events, b""))
    return streams


def open_get_streams(stack: ExitStack, port: int, sessions: list[str]) -> int:
    for session in sessions:
        response = stack.enter_context(closing(Client(port))).send("GET", INITIALIZED.legacy(session).headers)
        if response.status != 200:
            raise CheckFailed(f"GET was answered with {response.status}")
    return len(sessions)


def fan_out(port: int, streams: list[Iterator[bytes]]) -> tuple[int, float]:
    """Announces one change. Returns how many heard it, and the seconds until the last did."""
    with closing(Client(port)) as client:
        started = time.perf_counter()
        client.call(ANNOUNCE)
    if not all(b"notifications/tools/list_changed" in next(events, b"") for events in streams):
        raise CheckFailed("a listener did not hear the change")
    return len(streams), time.perf_counter() - started
