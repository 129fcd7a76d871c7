"""Single requests, for what comes before, after and between the loads."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..client.blocking_http import HttpConnection, HttpResponse
from ..client.target import Target
from .requests import INITIALIZE, INITIALIZED, CheckFailed, Request

TIMEOUT_SECONDS = 300  # also for the whole life of a stream


class Client:
    def __init__(self, port: int) -> None:
        self._connection = HttpConnection(Target(f"http://127.0.0.1:{port}/mcp"))

    def send(self, method: str, headers: dict[str, str], body: bytes = b"") -> HttpResponse:
        return self._connection.send(method, headers, body, time.monotonic() + TIMEOUT_SECONDS)

    def post(self, request: Request) -> HttpResponse:
        return self.send("POST", request.headers, request.body)

    def call(self, request: Request) -> tuple[dict[str, str], bytes]:
        response = self.post(request)
        request.verify(response.status, body := response.read())
        return response.headers, body

    def open_session(self) -> str:
        session = self.call(INITIALIZE)[0]["mcp-session-id"]
        self.call(INITIALIZED.legacy(session))
        return session

    def close(self) -> None:
        self._connection.close()


def open_sessions(port: int, count: int) -> list[str]:
    with closing(Client(port)) as client:
        return [client.open_session() for _ in range(count)]


@contextmanager
def final_count_checked(port: int, request: Request) -> Iterator[list[int]]:
    """Add to the list how many calls succeeded. Where `request` counts, its counter must have risen by their sum."""

    def add_one() -> int:
        with closing(Client(port)) as client:
            return int(re.findall(rb'"count":(\d+)', client.call(request)[1])[-1])

    successes: list[int] = []
    before = add_one() if request.counts else None
    yield successes
    if before is not None and (risen := add_one() - before - 1) != sum(successes):
        raise CheckFailed(f"{sum(successes):,} calls succeeded, but the count rose by {risen:,}")
