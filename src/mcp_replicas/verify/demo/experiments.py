"""Six experiments on where an MCP server's state lives. `main` performs them, and prints each with its lesson."""

import json
import select
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import httpx2
from mcp.server import MCPServer

from ...deploy.launcher import START_SECONDS, treat_sigterm_as_ctrl_c
from ..checker.history import ADD, SESSION_ADD
from ..client.answers import CallError, count_in, parse_object
from ..client.blocking import TIMEOUT_SECONDS, McpClient
from ..client.protocol import LEGACY, POST_HEADERS, Conversation, Json
from ..client.sse import SseParser
from ..client.target import Target
from . import servers


class Observation(NamedTuple):
    """One thing that an experiment saw, beside what its lesson says that it should see."""

    what: str
    seen: object
    expected: object


@dataclass(frozen=True)
class Experiment:
    """`perform` starts its own servers and stops them again, so experiments can run together."""

    title: str
    perform: Callable[[], list[Observation]]
    lesson: str


def stdio() -> list[Observation]:
    with servers.stdio() as first, servers.stdio() as second:
        answers = [count_twice(server) for server in (first, second)]
        for server in (first, second):
            server.communicate(timeout=TIMEOUT_SECONDS)  # closes its stdin
        pids = [answer["pid"] for answer in answers]
        return [
            Observation("two clients call twice each, and see", [answer["count"] for answer in answers], [2, 2]),
            Observation(f"the pids {pids[0]} and {pids[1]} differ", pids[0] != pids[1], True),
            Observation("exit codes after stdin closes", [first.returncode, second.returncode], [0, 0]),
        ]


def stateful() -> list[Observation]:
    with servers.replica("a", profile="sticky") as url, McpClient(Target(url), "legacy") as client:
        status, _ = post(url, Conversation(LEGACY).message("tools/call", {"name": SESSION_ADD}))
        client.open()
        counts = [count_in(client.call(SESSION_ADD, {})) for _ in range(3)]
        return [
            Observation("HTTP status of a call without Mcp-Session-Id", status, 400),
            Observation("three calls with it count", counts, [1, 2, 3]),
        ]


def stateless() -> list[Observation]:
    with servers.replica("a", profile="stateless") as url, McpClient(Target(url), "legacy") as client:
        client.open()
        return [
            Observation("a session was issued", bool(client.session_id), False),
            Observation("three calls count", count_at([url] * 3), [1, 2, 3]),
        ]


def replicas_apart() -> list[Observation]:
    return [Observation("calls to a, b, a, b count", count_in_turn(), [1, 1, 2, 2])]


def replicas_on_redis() -> list[Observation]:
    with servers.redis() as redis_url:
        return [Observation("calls to a, b, a, b count", count_in_turn(redis_url=redis_url), [1, 2, 3, 4])]


def stock_sdk() -> list[Observation]:
    with servers.asgi(MCPServer("stock", log_level="WARNING").streamable_http_app(stateless_http=True)) as url:
        refused, _ = post(url, Conversation(LEGACY).opening(), accept="application/json")
        accepted, body = post(url, Conversation(LEGACY).opening(), accept="*/*")
    unwrapped = next(SseParser().read([body]), b"")
    return [
        Observation("HTTP status for Accept: application/json", refused, 406),
        Observation("HTTP status for Accept: */*", accepted, 200),
        Observation(f"the body {body[:32].decode()!r}... parses as JSON", bool(parse_object(body)), False),
        Observation("its data line parses as a JSON-RPC result", "result" in parse_object(unwrapped), True),
    ]


def count_twice(server: subprocess.Popen[bytes]) -> Json:
    def exchange(message: Json) -> Json:
        assert server.stdin and server.stdout
        server.stdin.write(json.dumps(message).encode() + b"\n")
        server.stdin.flush()
        if "id" in message and select.select([server.stdout], [], [], START_SECONDS)[0]:
            return parse_object(server.stdout.readline())
        return {}

    conversation = Conversation(LEGACY)
    exchange(conversation.opening())
    exchange(conversation.message("notifications/initialized"))
    exchange(conversation.message("tools/call", {"name": ADD}))
    match exchange(conversation.message("tools/call", {"name": ADD})):
        case {"result": {"structuredContent": dict(answer)}}:
            return answer
        case other:
            raise ConnectionError(f"the stdio server answered {other or 'nothing'}")


def count_in_turn(**settings: str) -> list[int]:
    settings["profile"] = "stateless"
    with servers.replica("a", **settings) as a, servers.replica("b", **settings) as b:
        return count_at([a, b, a, b])


def count_at(urls: Sequence[str]) -> list[int]:
    counts = []
    for url in urls:
        with McpClient(Target(url), "legacy") as client:
            client.open()
            counts.append(count_in(client.call(ADD, {})))
    return counts


def post(url: str, message: Json, **headers: str) -> tuple[int, bytes]:
    """One bare POST, for a request that `McpClient` would not send. Returns the status and the body."""
    response = httpx2.post(url, json=message, headers=POST_HEADERS | headers, timeout=TIMEOUT_SECONDS, trust_env=False)
    return response.status_code, response.content


EXPERIMENTS = [
    Experiment(
        "Over stdio",
        stdio,
        "Each client starts a process of its own, so state in memory is private and ends with the client.",
    ),
    Experiment(
        "Stateful HTTP",
        stateful,
        "One process serves many clients and tells them apart by session id. Each call must reach that session.",
    ),
    Experiment(
        "Stateless HTTP, one process",
        stateless,
        "Stateless means no sessions, not no state. The process's memory still counts, which hides the next bug.",
    ),
    Experiment(
        "Stateless HTTP, two replicas",
        replicas_apart,
        "Each replica counts in its own memory. Every call succeeds, and the answers are wrong.",
    ),
    Experiment(
        "Two replicas on Redis",
        replicas_on_redis,
        "With the state outside the processes, the same code behaves as one server.",
    ),
    Experiment(
        "The stock SDK's HTTP answers",
        stock_sdk,
        "A client must accept event streams and unwrap them. A load test that trusts HTTP 200 has checked nothing.",
    ),
]


def main(experiments: Sequence[Experiment] = EXPERIMENTS) -> int:
    """Return 1 if any observation differs from what its lesson rests on."""
    treat_sigterm_as_ctrl_c()
    surprises = 0
    # They share nothing, and most of their time goes on starting and stopping servers.
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(experiment.perform) for experiment in experiments]
        for number, (experiment, future) in enumerate(zip(experiments, futures, strict=True), 1):
            print(f"{number}. {experiment.title}", flush=True)
            if not narrate(future):
                surprises += 1
            print(f"   Lesson: {experiment.lesson}\n", flush=True)
    print(f"{len(experiments) - surprises} of {len(experiments)} experiments went as described.")
    return 1 if surprises else 0


def narrate(future: Future[list[Observation]]) -> bool:
    """Prints an experiment's observations, and returns whether all were as expected."""
    try:
        observations = future.result()
    except (CallError, OSError, httpx2.HTTPError, subprocess.TimeoutExpired) as error:
        print(f"   UNEXPECTED: {error}")
        return False
    for what, seen, expected in observations:
        surprise = "" if seen == expected else f"  UNEXPECTED: should be {show(expected)}"
        print(f"   {what}: {show(seen)}{surprise}")
    return all(seen == expected for _, seen, expected in observations)


def show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
