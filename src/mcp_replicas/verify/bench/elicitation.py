"""Legacy calls that ask a question, whose answer is a POST of its own that may reach any replica."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ..client.protocol import CONFIRMATION
from ..client.sse import SseParser
from .client import Client, final_count_checked, open_sessions
from .deployment import Deployment
from .measures import Measure, cost
from .requests import CheckFailed, Request, counter
from .results import Sample

CALLERS = 8
CALL = counter("confirmed_counter")


def eliciting(deployment: Deployment) -> Measure:
    port = deployment.port
    calls = [CALL.legacy(session) for session in open_sessions(port, CALLERS)]

    def measure(seconds: float) -> Sample:
        crossings: list[bool] = []

        def work() -> tuple[int, float]:
            started = time.monotonic()
            with ThreadPoolExecutor(CALLERS) as pool:
                for some in pool.map(lambda call: confirm_until(started + seconds, port, call), calls):
                    crossings.extend(some)
            return len(crossings), time.monotonic() - started

        with final_count_checked(port, counter()) as successes:
            count, sample = cost(deployment, work)
            successes.append(count)
        return sample | {"across replicas %": 100 * sum(crossings) / count}

    return measure


def confirm_until(deadline: float, port: int, call: Request) -> list[bool]:
    with closing(Client(port)) as caller, closing(Client(port)) as answerer:
        crossings = [confirm(caller, answerer, call)]
        while time.monotonic() < deadline:
            crossings.append(confirm(caller, answerer, call))
    return crossings


def confirm(caller: Client, answerer: Client, call: Request) -> bool:
    """Whether the answer reached another replica than the call."""
    response = caller.post(call)
    events = SseParser().read(response.chunks())
    question = json.loads(next(events, b"{}"))
    if question.get("method") != "elicitation/create":
        raise CheckFailed(f"expected a question, but got {response.status} {question}")
    answer = {"jsonrpc": "2.0", "id": question["id"], "result": CONFIRMATION}
    receipt = answerer.send("POST", call.headers, json.dumps(answer).encode())
    call.verify(receipt.status, b"".join(events))
    return receipt.headers.get("x-replica") != response.headers.get("x-replica")
