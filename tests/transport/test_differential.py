"""The same requests go to our transport and to the SDK's own, in front of the same server."""

import contextlib
import http.client
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests.support.processes import Replica
from tests.support.rig import SERVERS, Uvicorn, together
from tests.transport.deliberate_differences import EVERYWHERE, LENIENCIES, WITH_SESSIONS
from tests.transport.generated_requests import BOTH, HANDSHAKE, SESSION, Case, generate

REQUESTS_A_PROFILE = 2000


class Answer(NamedTuple):
    status: int
    opens_session: bool
    messages: list[Any]


class Side:
    """`http.client`, because it sends any header as often as it is told to."""

    def __init__(self, port):
        self._http = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        self._session = None

    def close(self):
        self._http.close()

    def ask(self, case):
        if SESSION in case.values("mcp-session-id"):
            self._session = self._session or self._new_session()
        response = self._send(case)
        is_handshake = case.verb == "POST" and case.message.get("method") == "initialize"
        opens_session = is_handshake and response.status == 200 and "mcp-session-id" in response.headers
        answer = Answer(response.status, opens_session, self._read(case, response))
        if case.verb != "POST" or is_handshake:
            self._session = None  # it may have changed or ended
        return answer

    def _new_session(self):
        headers = [("accept", BOTH), ("content-type", "application/json")]
        case = Case("POST", headers, {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HANDSHAKE})
        self._read(case, response := self._send(case))
        session = response.headers.get("mcp-session-id", "none")
        case = Case("POST", headers, {"jsonrpc": "2.0", "method": "notifications/initialized"})
        self._send(case.with_header("mcp-session-id", session)).read()
        return session

    def _send(self, case):
        self._http.putrequest(case.verb, "/mcp", skip_host=bool(case.values("host")))
        for name, value in [*case.headers, ("content-length", len(case.payload))]:
            self._http.putheader(name, self._session if value == SESSION else value)
        self._http.endheaders(case.payload)
        return self._http.getresponse()

    def _read(self, case, response):
        media_type = response.headers.get("content-type", "")
        if not media_type.startswith("text/event-stream"):
            body = response.read()
            return [json.loads(body)] if body and media_type.startswith("application/json") else []
        found = []
        for line in response if case.verb == "POST" else ():
            if line.startswith(b"data: {"):
                found.append(json.loads(line[5:]))
                if found[-1].get("method") == "notifications/subscriptions/acknowledged":
                    break
        if not response.isclosed():  # a stream that never ends
            response.close()
            self.close()
        return found


@pytest.fixture(scope="module")
def ports(folder, redis):
    """For each profile, our port and the SDK's."""
    app = SERVERS / "specimen.py"
    with together(
        Replica(folder, app),
        Replica(folder, app, profile="sticky"),
        Replica(folder, app, profile="shared", redis_url=redis.url, name="differential"),
        Uvicorn(folder, "specimen:stock_stateless", "--factory"),
        Uvicorn(folder, "specimen:stock_with_sessions", "--factory"),
    ) as processes:
        stateless, sticky, shared, without_sessions, with_sessions = (process.port for process in processes)
        yield {
            "stateless": (stateless, without_sessions),
            "sticky": (sticky, with_sessions),
            "shared": (shared, with_sessions),
        }


def explain(case, ours, sdk, allowances):
    """The rules that lead from the SDK's answer to ours. Raises if there are none."""
    used, asked, theirs = set(), case, sdk.ask(case)
    while ours != theirs:
        if rule := next((rule for rule in allowances if rule(case, ours, theirs)), None):
            return used | {rule}
        rule = next((rule for rule in LENIENCIES if rule(asked, theirs)), None)
        if rule is None:
            raise LookupError(f"{case.verb} {case.headers} {case.payload[:600]}\n  ours: {ours}\n  SDK:  {theirs}")
        used.add(rule)
        asked = rule(asked, theirs)
        theirs = sdk.ask(asked)
    return used


@pytest.mark.parametrize("profile", ["stateless", "sticky", "shared"])
def test_answers_are_the_sdks_but_for_the_deliberate_differences(ports, profile):
    allowances = EVERYWHERE + WITH_SESSIONS * (profile != "stateless")
    used, unexplained = set(), []
    with contextlib.closing(Side(ports[profile][0])) as us, contextlib.closing(Side(ports[profile][1])) as sdk:
        for case in itertools.islice(generate(profile), REQUESTS_A_PROFILE):
            try:
                used |= explain(case, us.ask(case), sdk, allowances)
            except LookupError as difference:
                unexplained.append(str(difference))
    assert not unexplained, f"{len(unexplained)} differ:\n" + "\n".join(unexplained[:10])
    if profile != "stateless":
        assert used == {*LENIENCIES, *allowances}, "a rule that explains nothing should go"


@pytest.mark.parametrize("rule", LENIENCIES + EVERYWHERE + WITH_SESSIONS)
def test_each_deliberate_difference_is_documented(rule):
    assert f"| {rule.__doc__} |" in (Path(__file__).parents[2] / "docs/differences.md").read_text()
