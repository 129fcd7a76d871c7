"""Legacy sessions through nginx, which must behave alike in `sticky` and `shared`."""

import itertools
import os
import secrets
import signal
from collections import Counter

import pytest

from tests.support.caller import CAPABILITIES, CLIENT_INFO, MODERN, answer, messages
from tests.support.field_helpers import (
    ANSWERS,
    LISTS_CHANGED,
    OUTCOME_UNKNOWN,
    TOOLS_CHANGED,
    gist,
    in_profiles,
    probe,
    promptly,
    refusal,
    replica_of,
    restart,
    wait_for_successors,
)
from tests.support.processes import eventually

REPLICAS = 3
SETTINGS = {"replicas": REPLICAS, "tokens": "token-of-ada,token-of-bob"}
AS_BOB = {"authorization": "Bearer token-of-bob"}
MORE_THAN_A_LOG = {"count": 40, "size": 64 * 1024}


@pytest.fixture(params=["sticky", "shared"])
def profile(request):
    return request.param


def every_kind_of_request(client, headers):
    notification = {"jsonrpc": "2.0", "method": "notifications/roots/list_changed"}
    yield client.request("tools/call", {"name": "visit"}, headers=headers)
    yield client.post(notification, headers=headers)
    yield client.post({"jsonrpc": "2.0", "id": 1, "result": {}}, headers=headers)
    yield client.send("GET", headers=headers)
    yield client.send("DELETE", headers=headers)


def assert_all_refused(client, status, headers=None):
    for response in every_kind_of_request(client, headers):
        assert "session" in refusal(response, status)["message"].lower()


def levels_logged(client):
    response = client.request("tools/call", {"name": "chatter"})
    return [gist(message) for message in messages(response)][:-1]


def test_a_request_without_a_session_id_gets_400(client):
    assert_all_refused(client, 400, {"mcp-session-id": None})


@pytest.mark.parametrize("invented", ["nonsense", secrets.token_hex(16)], ids=["malformed", "well formed"])
def test_an_invented_session_id_gets_404(client, invented):
    assert_all_refused(client, 404, {"mcp-session-id": invented})


def test_a_deleted_session_gets_404(client):
    assert client.send("DELETE").status_code == 200
    assert_all_refused(client, 404)


def test_another_principals_session_gets_404_and_is_unharmed(client):
    assert client.value("visit") == 1
    assert_all_refused(client, 404, AS_BOB)
    assert client.value("visit") == 2


def test_300_sessions_from_one_address_all_work_and_spread_over_the_replicas(connect):
    client, homes = connect(initialize=False), Counter()
    for _ in range(300):
        client.http.cookies.clear()
        session = {"mcp-session-id": client.ask_for_session().headers["mcp-session-id"]}
        assert client.value("visit", headers=session) == 1
        response = client.request("tools/call", {"name": "visit"}, headers=session)
        assert gist(answer(response)) == {"result": 2}
        homes[response.headers["x-replica"]] += 1
        assert client.send("DELETE", headers=session).status_code == 200
    assert len(homes) == REPLICAS
    assert min(homes.values()) >= 50


def test_overlapping_calls_with_one_id_each_get_their_own_result(client, gate, pool):
    slow = pool.submit(client.call, "hold", gate.arguments, id=1)
    gate.wait_for("started")
    for _ in range(2 * REPLICAS):  # so that some share the slow call's worker
        fast = client.call("echo", {"text": "fast"}, id=1)
        assert (fast["id"], gist(fast)) == (1, {"result": "fast"})
    gate.open()
    assert (slow.result()["id"], gist(slow.result())) == (1, {"result": 1})


def test_a_second_get_stream_takes_over_from_one_that_was_never_closed(client):
    first = client.watch("notes://a")
    second = client.get()
    client.value("whisper", {"uris": ["notes://mine"]})
    assert second.take(1) == ["notes://mine"]
    client.announce("notes://a")
    assert second.take(1) == ["notes://a"]
    assert first.rest() == []


def test_delete_ends_the_sessions_calls_and_streams_at_once_and_no_others(stack, connect, new_gate):
    client, other, gate, others_gate = connect(), connect(), new_gate(), new_gate()
    calls = [client.hold(gate) for _ in range(REPLICAS)]
    stream, others_call = client.get(), other.hold(others_gate)
    with promptly():
        assert client.send("DELETE").status_code == 200
        assert [call.rest() for call in calls] == [[{"error": OUTCOME_UNKNOWN}]] * REPLICAS
        assert stream.rest() == []
        gate.wait_for("cancelled", REPLICAS)
    assert [client.ping(url=url).status_code for url in stack.replica_urls] == [404] * REPLICAS
    others_gate.open()
    assert others_call.rest() == [1, {"result": 1}]


@pytest.mark.parametrize("method", ANSWERS)
def test_a_tool_can_elicit_sample_and_list_roots(client, method):
    call = client.start("ask", {"method": method})
    question = next(call)
    assert question["method"] == method
    assert client.reply(question).status_code == 202
    assert call.rest() == [{"result": "Ada"}]


def test_the_log_level_holds_for_its_own_session_only(connect):
    quiet, other = connect(), connect()
    assert answer(quiet.request("logging/setLevel", {"level": "warning"}))["result"] == {}
    for _ in range(REPLICAS):
        assert levels_logged(quiet) == ["warning", "error"]
    assert levels_logged(other) == ["debug", "info", "warning", "error"]


def test_logging_and_subscriptions_are_advertised(connect):
    capabilities = answer(connect(initialize=False).ask_for_session())["result"]["capabilities"]
    assert "logging" in capabilities
    assert capabilities["resources"] == {"subscribe": True, "listChanged": True}


def test_progress_arrives_in_order_before_the_result(client, gate):
    gate.open()
    assert client.hold(gate, steps=50).rest() == [*range(1, 51), {"result": 1}]


def test_a_cancelled_call_stops(client, gate):
    call = client.hold(gate, id="job")
    client.cancel("job")
    gate.wait_for("cancelled")
    assert not any("result" in message for message in call)


def test_a_legacy_call_outlives_its_connection_and_its_result_can_be_fetched(client, gate):
    call = client.hold(gate, steps=2)
    call.cut()
    gate.open()
    gate.wait_for("finished")
    assert client.get(call.last_id).rest() == [1, 2, {"result": 1}]


def test_a_tool_can_close_its_stream_and_the_client_gets_the_rest_later(client, gate):
    call = client.hold(gate, steps=2, hang_up=True)
    assert call.rest() == []
    resumed = client.get(call.last_id)
    gate.open()
    assert resumed.rest() == [1, 2, {"result": 1}]


def test_a_tool_can_close_the_get_stream(client):
    stream = client.get()
    client.value("hang_up_get_stream")
    assert stream.rest() == []
    client.value("whisper", {"uris": ["notes://later"]})
    assert client.get(stream.last_id).take(1) == ["notes://later"]


def test_a_get_stream_brings_only_what_its_session_subscribed_to(client, connect):
    stream, other = client.watch("notes://a"), connect()
    other.value("whisper", {"uris": ["notes://a"]})
    other.announce("notes://b", "notes://a")
    assert stream.take(1) == ["notes://a"]
    assert answer(client.request("resources/unsubscribe", {"uri": "notes://a"}))["result"] == {}
    other.announce("notes://a")
    other.value("announce_tools")
    assert stream.take(1) == [TOOLS_CHANGED]


def test_a_resumed_get_stream_replays_what_was_missed_once(client, connect):
    stream, announcer = client.watch("notes://a"), connect(MODERN)
    client.subscribe("notes://b")
    client.value("whisper", {"uris": ["notes://seen"]})
    announcer.announce("notes://a")
    assert set(stream.take(2)) == {"notes://seen", "notes://a"}
    stream.cut()
    client.value("whisper", {"uris": ["notes://missed"]})
    announcer.announce("notes://b", "notes://unwanted", "notes://a")
    resumed = client.get(stream.last_id)
    announcer.value("announce_tools")
    assert resumed.take(4) == ["notes://missed", "notes://b", "notes://a", TOOLS_CHANGED]


def test_a_get_stream_that_resumes_past_its_log_hears_that_everything_changed(client, gate):
    stream = client.watch("notes://a")
    stream.next_event()
    stream.cut()
    client.value("whisper", {"uris": ["notes://a"]})
    client.value("flood", gate.arguments | MORE_THAN_A_LOG | {"on_get_stream": True})
    resumed = client.get(stream.last_id)
    news = (heard for heard in map(gist, resumed) if not heard.endswith("xxx"))
    assert list(itertools.islice(news, 4)) == [*LISTS_CHANGED, "notes://a"]


def test_a_call_that_resumes_past_its_log_gets_the_newest_events_and_its_result(client, gate):
    count = MORE_THAN_A_LOG["count"]
    call = client.start("flood", gate.arguments | MORE_THAN_A_LOG)
    call.next_event()
    start = call.last_id
    assert call.rest()[-1] == {"result": count}
    *steps, result = client.get(start).rest()
    assert 0 < len(steps) < count
    assert (steps, result) == (list(range(count))[-len(steps) :], {"result": count})


def test_sessions_survive_a_restart_of_nginx(stack, connect):
    clients = [connect() for _ in range(4 * REPLICAS)]
    assert {client.value("visit") for client in clients} == {1}
    restart(stack, stack.inner.of("nginx"))
    # nginx has forgotten each session's replica, and any kind of request may be the first to show it.
    calling, streaming, notifying, deleting = (clients[start::4] for start in range(4))
    assert {client.value("visit") for client in calling} == {2}
    for client in streaming:
        client.get().cut()
    for client in notifying:
        client.cancel(1)
    assert {client.send("DELETE").status_code for client in deleting} == {200}
    assert {client.value("visit") for client in streaming + notifying} == {2}


@in_profiles("shared")
def test_a_shared_session_outlives_every_replica_and_nginx(stack, client):
    client.request("logging/setLevel", {"level": "error"})
    client.subscribe("notes://a")
    client.value("remember", {"text": "kept"})
    assert client.value("visit") == 1
    restart(stack, stack.inner.of("replica") + stack.inner.of("nginx"))
    handshake = {"protocolVersion": client.version, "capabilities": CAPABILITIES, "clientInfo": CLIENT_INFO}
    for count, url in enumerate([stack.url, *stack.replica_urls], 2):
        assert client.value("recall", url=url) == {"text": "kept", "handshake": handshake}
        assert client.value("visit", url=url) == count
    assert levels_logged(client) == ["error"]
    stream = client.get()
    client.announce("notes://a")
    assert stream.take(1) == ["notes://a"]


@in_profiles("sticky")
def test_a_leaving_sticky_replica_takes_no_new_sessions_but_serves_its_own(stack, client, connect, gate):
    call = client.hold(gate)
    home = replica_of(stack, call.response)
    os.kill(home.pid, signal.SIGTERM)
    eventually(lambda: probe(f"http://{home.address}", "/readyz") == 503)
    assert home.name not in {connect().ping().headers["x-replica"] for _ in range(3 * REPLICAS)}
    assert client.value("visit") == 1
    question = client.start("ask", {"method": "roots/list"})
    client.reply(next(question))
    assert question.rest() == [{"result": "Ada"}]
    gate.open()
    assert call.rest() == [1, {"result": 1}]
    wait_for_successors(stack, [home])
