"""What a server has around its tools works as under the SDK's own transport."""

import signal
import uuid

import pytest
from mcp.server.request_state import AESGCMRequestStateCodec

from tests.support.caller import LEGACY, MODERN, Caller, answer, messages
from tests.support.processes import Replica
from tests.support.rig import SERVERS, bearer, behind_nginx, get, idempotency_key, session, stamp, together

ANN = bearer("ann")


def furnished(folder, redis):
    return Replica(
        folder, SERVERS / "furnished.py", redis_url=redis.url, profile="shared", name="furnished", state_keys="k" * 32
    )


@pytest.fixture(scope="module")
def replicas(folder, redis):
    low_level = behind_nginx(folder, redis.url, f"{SERVERS}/low_level.py:server", profile="shared", name="low")
    with together(furnished(folder, redis), furnished(folder, redis), low_level) as replicas:
        yield replicas


def connect(url, version, headers=None):
    return session(url, headers) if version == LEGACY else Caller(url, headers=headers)


@pytest.fixture(params=[MODERN, LEGACY])
def version(request):
    return request.param


@pytest.fixture
def ann(replicas, version):
    with connect(replicas[0].url, version, ANN) as caller:
        yield caller


def test_a_tool_sees_the_lifespans_state_and_its_caller(replicas, ann):
    assert ann.value("surroundings", url=replicas[1].url) == ["open", "ann"]


def test_middleware_sees_each_request_and_its_headers(ann):
    refused = answer(ann.request("tools/list", headers={"x-shout": "!"}))
    assert refused["error"] == {"code": 1, "message": "No shouting at tools/list"}


def test_an_extension_has_its_methods_and_its_lifespan(ann):
    assert answer(ann.request("weather/today"))["result"]["sky"] == "sunny"


def test_a_call_continues_its_callers_trace(replicas, ann):
    trace_id = uuid.uuid4().hex
    ann.request("tools/call", {"name": "surroundings", "_meta": {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}})
    assert get(f"{replicas[0].base}/spans/{trace_id}").json() == ["inside", "tools/call surroundings"]


def test_custom_routes_are_served_and_others_are_not(replicas):
    found, missing = (get(replicas[0].base + path) for path in ("/spans/0", "/nothing"))
    assert (found.status_code, found.json(), missing.status_code) == (200, [], 404)
    assert "x-replica" in found.headers


@pytest.mark.parametrize(("token", "status"), [(None, 401), ("Bearer nobody", 401), ("Bearer guest", 403)])
def test_the_servers_own_auth_guards_every_way_in(ann, token, status):
    for url in (ann.url, ann.url + "/"):
        options = {"url": url, "headers": {"authorization": token}}
        refusals = [
            ann.request("tools/call", {"name": "surroundings"}, **options),
            ann.post({"jsonrpc": "2.0", "method": "notifications/initialized"}, **options),
            ann.send("GET", **options),
            ann.send("DELETE", **options),
        ]
        assert [refusal.status_code for refusal in refusals] == [status] * 4
        assert "resource_metadata" in refusals[0].headers["www-authenticate"]


def test_the_servers_own_metadata_is_served(replicas):
    metadata = get(f"{replicas[0].base}/.well-known/oauth-protected-resource/mcp").json()
    assert metadata["resource"] == "https://furnished.invalid/mcp"


def test_sessions_and_keys_belong_to_the_servers_own_principals(replicas):
    key = idempotency_key("1")
    with session(replicas[0].url, ANN) as ann, session(replicas[1].url, bearer("bob")) as bob:
        assert ann.request("ping", headers=bearer("bob")).status_code == 404
        assert [caller.value("surroundings", headers=key)[1] for caller in (ann, bob)] == ["ann", "bob"]


def test_the_servers_own_request_state_key_wins(replicas):
    with Caller(replicas[0].url, headers=ANN) as ann:
        sealed = ann.call("in_two_rounds")["result"]["requestState"]
        params = {"name": "in_two_rounds", "arguments": {}, "requestState": sealed}
        assert (
            answer(ann.request("tools/call", params, url=replicas[1].url))["result"]["content"][0]["text"]
            == "remembered"
        )
    assert b"remembered" in AESGCMRequestStateCodec(["the server's own key for requestState"]).unseal(sealed)


def test_the_servers_own_bus_carries_each_change_once(replicas, redis, ann):
    uris = ["notes://1", "notes://2"]
    if ann.session:
        for uri in uris:
            ann.request("resources/subscribe", {"uri": uri})
        listening = ann.open("GET")
    else:
        listening = ann.open(
            "POST", ann.message("subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}})
        )
    with listening as stream:
        heard = (message["params"]["uri"] for message in messages(stream) if message["method"].endswith("/updated"))
        for uri, replica in zip(uris, replicas, strict=False):
            ann.value("touch", {"uri": uri}, url=replica.url)
            assert next(heard) == uri
    assert "notes://" not in str(redis.client.xrange("mcpr1:{furnished}:changes"))


def test_the_lifespan_runs_once_and_ends_on_sigterm(folder, redis):
    with furnished(folder, redis) as replica:
        for version in (MODERN, LEGACY, LEGACY):
            with connect(replica.url, version, ANN) as ann:
                ann.value("surroundings")
        replica.popen.send_signal(signal.SIGTERM)
        assert replica.popen.wait(30) == 0
    log = replica.log.read_text()
    assert (log.count("lifespan entered"), log.count("lifespan left")) == (1, 1)


def test_a_low_level_server_counts_once_and_may_count_in_its_lifespan(replicas, version, name):
    with connect(replicas[2].url, version) as caller:
        counted = [caller.value("count", {"name": name}, headers=headers) for headers in (*stamp(), {})]
    assert counted == [{"count": count, "starts": 1} for count in (1, 1, 2)]


def test_a_low_level_servers_param_headers_are_checked(replicas, name):
    with Caller(replicas[2].url) as caller:
        arguments = {"name": name, "region": "eu"}
        assert caller.call("count", arguments, headers={"mcp-param-region": "us"})["error"]["code"] == -32020
        assert caller.value("count", arguments, headers={"mcp-param-region": "eu"})["count"] == 1
