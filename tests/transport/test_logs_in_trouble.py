"""A followed call's log when Redis is short of room, is away, or loses its data."""

import signal
import time

import pytest

from tests.support.caller import MODERN
from tests.support.field_helpers import Client, restart
from tests.support.lasting import APP, begin, text_of
from tests.support.processes import eventually
from tests.support.rig import bearer, idempotency_key

pytestmark = pytest.mark.slow

MIB = 2**20
TOKENS = [f"token-{number}" for number in range(12)]
SETTINGS = {
    "app": APP,
    "replicas": 1,
    "workers": 1,
    "replica_timeout": 2,
    "redis_timeout": 1,
    "record_bytes": 20 * MIB,
    "result_bytes": 16 * MIB,
    "tokens": ",".join(TOKENS),
}


def held(stack, quota):
    return int(stack.redis("HGET", f"mcpr1:{{default}}:held:{quota}", "*") or 0)


def test_many_callers_together_stay_within_the_quota(stack, gate):
    gate.open()
    size = 3 * MIB
    for token in TOKENS * 2:
        with Client(stack.url, MODERN, bearer(token)) as client:
            assert len(text_of(client.call("work", gate.arguments | {"text": "x", "times": size}))) > size
        assert held(stack, "results") <= SETTINGS["record_bytes"]


def test_a_result_that_the_log_has_lost_comes_from_the_record(stack, connect, gate):
    arguments = gate.arguments | {"text": "x", "times": 14 * MIB}
    response = begin(connect(MODERN), "work", arguments, headers=idempotency_key())
    gate.open()
    id = response.headers["x-request-id"]
    eventually(lambda: stack.redis("HGET", f"mcpr1:{{default}}:call:{id}", "ending") == "result")
    stack.redis("DEL", f"mcpr1:{{default}}:result:{id}")  # as an eviction would
    restart(stack, stack.inner.of("replica"))
    assert response.read().count(b'"isError":false') == 1
    assert gate.count("started") == 1


def test_a_resumed_stream_gets_a_result_that_came_while_redis_was_away(stack, client, gate):
    call = client.start("hang_up", gate.arguments)
    gate.open(1)
    assert call.rest() == [0]
    resumed = client.get(call.last_id)
    (redis,) = stack.inner.of("redis")
    stack.inner.runtime.signal(redis, signal.SIGSTOP)
    try:
        gate.open(2)
        gate.wait_for("finished")
        time.sleep(4)  # the write of the result has failed by then
    finally:
        stack.inner.runtime.signal(redis, signal.SIGCONT)
    assert [text_of(message) for message in resumed] == ["done"]


def test_a_tool_that_is_not_replayable_does_not_run_again_when_redis_loses_its_data(stack, connect, new_gate):
    client, gates, calls = connect(MODERN), [new_gate() for _ in range(12)], []
    for gate in gates:  # one after another, so that they renew their leases at different times
        calls.append(client.start("send_mail", gate.arguments))
    stack.redis("FLUSHALL")
    time.sleep(2 * SETTINGS["replica_timeout"])
    for gate in gates:
        gate.open()
    assert all(len(call.rest()) == 2 for call in calls)
    assert [gate.count("started") for gate in gates] == [1] * len(gates)
