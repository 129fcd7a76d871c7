"""An error of ours that a handler does not catch reaches the caller as a JSON-RPC error, judged for the whole call."""

import hashlib
import json
import sys

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters

from mcp_replicas.execution.idempotency import IdempotencyKey
from tests.support.caller import Caller, answer
from tests.support.processes import Redis, Replica, eventually
from tests.support.rig import NOT_APPLIED, SERVERS, UNKNOWN, bearer, failure, idempotency_key, together, unique

NO_SESSION = (-31003, None)
CASES = {
    "unavailable": NOT_APPLIED,
    "debit-unavailable": UNKNOWN,
    "unknown": UNKNOWN,
    "session": NO_SESSION,
    "group-unavailable": NOT_APPLIED,
    "debit-group-unavailable": UNKNOWN,
    "group-session": NO_SESSION,
    "both": UNKNOWN,
}


@pytest.fixture(scope="module")
def callers(folder, redis):
    names = ("sdk", "fast", "masked")
    replicas = [Replica(folder, f"{SERVERS}/failing.py:{name}", redis_url=redis.url, name="failing") for name in names]
    with (
        together(*replicas),
        Caller(replicas[0].url) as sdk,
        Caller(replicas[1].url) as fast,
        Caller(replicas[2].url, headers=bearer("ann")) as masked,
    ):
        yield dict(zip(names, (sdk, fast, masked), strict=True))


def ask(caller, handler, how, namespace=""):
    prefix = namespace and f"{namespace}_"
    if handler == "resource":
        return answer(caller.request("resources/read", {"uri": f"fail://{namespace and namespace + '/'}{how}"}))
    if handler == "prompt":
        return answer(caller.request("prompts/get", {"name": f"{prefix}prompt", "arguments": {"how": how}}))
    return caller.call(prefix + handler, {"how": how})


@pytest.mark.parametrize("handler", ["tool", "sync_tool", "resource", "prompt"])
@pytest.mark.parametrize("server", ["sdk", "fast", "masked"])
def test_it_comes_out_as_itself(callers, server, handler):
    assert {how: failure(ask(callers[server], handler, how)) for how in CASES} == CASES


@pytest.mark.parametrize("handler", ["tool", "resource", "prompt"])
@pytest.mark.parametrize("namespace", ["plain", "masked"])
def test_it_comes_out_of_a_mounted_server(callers, namespace, handler):
    for how in ("debit-unavailable", "debit-group-unavailable"):
        assert failure(ask(callers["fast"], handler, how, namespace)) == UNKNOWN
    assert failure(ask(callers["fast"], handler, "session", namespace)) == NO_SESSION


@pytest.mark.parametrize("server", ["sdk", "fast", "masked"])
def test_it_comes_out_of_a_resolver_or_a_dependency(callers, server):
    assert failure(ask(callers[server], "injected", "debit-group-unavailable")) == UNKNOWN


@pytest.mark.parametrize("server", ["sdk", "fast", "masked"])
def test_a_tool_that_may_have_other_effects_is_never_not_applied(callers, server):
    key = idempotency_key()
    for headers in ({}, key, key):
        assert failure(callers[server].call("ordinary", {"how": "unavailable"}, headers=headers)) == UNKNOWN


@pytest.mark.parametrize("server", ["sdk", "fast"])
def test_what_a_tool_makes_of_it_stays_the_tools(callers, server):
    for how in ("unavailable", "group-unknown"):
        result = ask(callers[server], "apologises", how)["result"]
        assert result["isError"]
        assert result["content"][0]["text"].endswith("Sorry")
    assert ask(callers[server], "tool", "group-bug")["result"]["isError"]


def test_a_tool_that_calls_another_catches_what_fastmcp_documents(callers):
    assert callers["fast"].value("falls_back", {"how": "unavailable"}) == "a fallback"


@pytest.mark.slow
@pytest.mark.parametrize("credit", ["counter", "state"])
def test_redis_goes_down_between_a_debit_and_a_credit_on_fastmcp(tmp_path, name, trail, background, credit):
    arguments = {"name": name, "marks": trail.path, "gate": trail.wait[1][0], "credit": credit}
    key = idempotency_key()
    with (
        Redis(tmp_path) as redis,
        Replica(tmp_path, f"{SERVERS}/failing.py:fast", redis_url=redis.url, redis_timeout=2) as replica,
        Caller(replica.url) as caller,
    ):
        first = background(caller.call, "transfer", arguments, headers=key)
        trail.until_marked()
        redis.kill()
        eventually(lambda: not replica.is_ready())
        trail.open()
        assert failure(first.result()) == UNKNOWN
        redis.start()
        eventually(replica.is_ready)
        assert caller.value("transfer", arguments, headers=key) == 1


def order(callers, token, name, key):
    return callers["masked"].call("order", {"name": name}, headers=bearer(token) | idempotency_key(key))


def test_on_fastmcp_a_key_outlasts_the_refresh_of_a_token_without_a_subject(callers, name):
    key = unique()
    counts = [
        order(callers, token, name, key)["result"]["structuredContent"] for token in ("ann", "ann-refreshed", "eve")
    ]
    assert counts == [{"result": 1}, {"result": 1}, {"result": 2}]


@pytest.mark.parametrize("old_key", [unique(), "order 1"], ids=["a UUID", "any text"])
def test_on_fastmcp_a_key_that_was_stored_under_the_token_is_still_found(callers, redis, name, old_key):
    def record(scope, key):
        return IdempotencyKey(key, scope, None, False, "tools/call", {}, is_modern=True).identify_under(scope)[0]

    key = unique()
    first = order(callers, "ann", name, key)["result"]
    principal = json.dumps(["app", None, None, hashlib.sha256(b"ann").hexdigest()], separators=(",", ":"))
    now = record(repr(("app", None, None)), key)
    before = record(hashlib.sha256(principal.encode()).hexdigest()[:32], old_key)
    [stored] = redis.client.keys(f"*{now}")
    redis.client.rename(stored, stored.decode().replace(now, before))
    assert order(callers, "ann", name, old_key)["result"] == first


def test_on_fastmcp_users_without_a_subject_share_no_guessable_key_and_no_state(callers, name):
    assert "must be a UUID" in order(callers, "ann", name, "1")["error"]["message"]
    for token in ("ann", "bob"):
        assert callers["masked"].value("swap_for_user", {"value": token}, headers=bearer(token)) == [None]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["sdk", "fast"])
def test_over_stdio_a_call_with_a_debit_is_unknown(server):
    async def call():
        command = ["-m", "mcp_replicas", "serve", f"{SERVERS}/failing.py:{server}", "--stdio"]
        async with Client(StdioServerParameters(command=sys.executable, args=command)) as client:
            with pytest.raises(MCPError) as raised:
                await client.call_tool("tool", {"how": "debit-unavailable"})
        return raised.value.error

    error = anyio.run(call)
    assert (error.code, error.data["outcome"]) == UNKNOWN
