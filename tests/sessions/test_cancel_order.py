"""A cancellation stops its call in whatever order the two arrive, and spares a later call that reuses the id."""

import http.client
import json
import signal

import pytest
from mcp.server.streamable_http import REQUEST_CANCELLED

from tests.support.caller import answer
from tests.support.field_helpers import gist, in_profiles

SETTINGS = {"replicas": 2}
CANCELLED = {"error": REQUEST_CANCELLED}

pytestmark = [in_profiles("sticky", "shared"), pytest.mark.slow]


def send_without_waiting(connection, client, message):
    connection.request("POST", "/mcp", json.dumps(message), client.headers | {"content-type": "application/json"})


def cancellation(id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}


def hold(client, gate, id):
    return client.message("tools/call", {"name": "hold", "arguments": gate.arguments}, id)


def test_no_call_outlives_a_cancellation_sent_straight_after_it(stack, client, gate):
    client.headers["accept"] = "application/json"
    calling, cancelling = (http.client.HTTPConnection("127.0.0.1", stack.port, timeout=10) for _ in range(2))
    for id in range(100, 200):
        send_without_waiting(calling, client, hold(client, gate, id))
        send_without_waiting(cancelling, client, cancellation(id))
        assert cancelling.getresponse().read() == b""
        response = calling.getresponse()
        assert response.getheader("content-length"), f"call {id} ran until its first heartbeat"
        assert gist(json.load(response)) == CANCELLED
    calling.close()
    cancelling.close()


def test_a_call_that_arrives_after_its_cancellation_never_starts_and_its_id_can_be_used_again(client, connect, gate):
    gate.open()
    for id in ("first", "second", "third"):
        client.cancel(id)
        assert "result" in connect().call("echo", {"text": "in another session"}, id=id)
        assert gist(answer(client.post(hold(client, gate, id)))) == CANCELLED
        assert "result" in client.call("echo", {"text": "again"}, id=id)
    assert gate.count("started") == 0


def test_an_id_is_free_again_after_the_cancellation_of_a_finished_call(client):
    for number in range(50):
        assert client.value("visit", id="only") == number + 1
        client.cancel("only")


def test_an_id_is_free_again_after_its_call_was_cancelled(client, new_gate):
    for _ in range(10):
        gate = new_gate()
        call = client.hold(gate, id="only")
        client.cancel("only")
        assert call.rest() == [CANCELLED]


def test_a_worker_that_hears_a_cancellation_late_spares_the_call_that_reused_the_id(stack, profile, client, gate):
    if profile == "sticky":
        pytest.skip("one process has the whole session")
    late, runtime = stack.inner.of("replica")[1], stack.inner.runtime
    a = stack.replica_urls[0]
    client.value("visit", id="only", url=a)
    runtime.signal(late, signal.SIGSTOP)
    try:
        client.cancel("only", url=a)
        host, port = late.address.split(":")
        connection = http.client.HTTPConnection(host, int(port), timeout=10)
        client.headers["accept"] = "application/json"
        send_without_waiting(connection, client, hold(client, gate, "only"))
    finally:
        runtime.signal(late, signal.SIGCONT)
    gate.wait_for("started")
    gate.open()
    assert gist(json.load(connection.getresponse())) == {"result": 1}
    connection.close()
