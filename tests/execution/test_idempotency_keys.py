"""A caller's own retries, under `Idempotency-Key`."""

import pytest

from tests.support.caller import answer
from tests.support.rig import (
    at_once,
    begin_confirmation,
    count,
    failure,
    idempotency_key,
    results,
    run,
    session,
    stamp,
    step,
    steps,
    unique,
)

INVALID_REQUEST, INVALID_PARAMS = (-32600, None), (-32602, None)


@pytest.mark.parametrize("tool", ["ordinary", "replayable", "read_only"])
def test_a_repeat_gets_the_first_result_under_its_own_id(caller, other, name, trail, tool):
    key, work = idempotency_key(), steps(trail.mark, step("add", name), step("pid"))
    first = caller.call(tool, work, id="first", headers=key | stamp()[0])
    second = caller.call(tool, work, id="second", headers=key | stamp()[0], url=other)
    assert second == first | {"id": "second"}
    assert (trail.marks, count(caller, name)) == (1, 1)
    assert results(caller.call(tool, work, headers=idempotency_key()))[1] == 2


@pytest.mark.parametrize("tool", ["ordinary", "replayable"])
def test_a_key_sent_to_two_replicas_at_once_runs_once(pair, caller, name, trail, tool):
    for expected in range(1, 6):
        key, work = idempotency_key(), (trail.mark, step("add", name), step("pid"))
        attempts = [
            lambda url=replica.url, key=key, work=work: run(caller, *work, tool=tool, headers=key, url=url)
            for replica in pair * 2
        ]
        first, *others = at_once(*attempts)
        assert others == [first] * 3
        assert first[1] == trail.marks == expected


def test_a_repeat_waits_for_a_live_owner(caller, other, trail, background):
    key, work = idempotency_key(), (trail.mark, trail.wait, step("pid"))
    first = background(run, caller, *work, tool="ordinary", headers=key)
    trail.until_marked()
    message = caller.message("tools/call", {"name": "ordinary", "arguments": steps(*work)})
    # The head comes with the first heartbeat: by then a dead owner would have been given up.
    with caller.open("POST", message, url=other, headers=key) as waiting:
        trail.open()
        assert results(answer(waiting)) == first.result()
    assert trail.marks == 1


def test_a_key_is_refused_with_other_arguments_or_another_tool(caller, other, name):
    key = idempotency_key()
    run(caller, step("add", name), headers=key)
    assert failure(caller.call("replayable", steps(step("add", name, 2)), headers=key, url=other)) == INVALID_PARAMS
    assert failure(caller.call("ordinary", steps(step("add", name)), headers=key, url=other)) == INVALID_PARAMS
    assert count(caller, name) == 1


def test_order_of_members_meta_and_quotes_do_not_make_another_call(caller, name):
    key = unique()
    run(caller, step("append", name, "k", {"a": 1, "b": 2}), headers=idempotency_key(key))
    params = {"_meta": {"progressToken": 9}, "arguments": steps(step("append", name, "k", {"b": 2, "a": 1}))}
    repeat = caller.request("tools/call", params | {"name": "replayable"}, headers=idempotency_key(f'"{key}"'))
    assert results(answer(repeat)) == [[{"a": 1, "b": 2}]]


def test_a_legacy_caller_can_retry_from_a_new_session(pair, name):
    key = idempotency_key()
    for replica in pair:
        with session(replica.url) as client:
            assert run(client, step("add", name), tool="ordinary", headers=key) == [1]


@pytest.mark.parametrize("key", ["", "1", "order-17", "a" * 33, "x" * 256])
def test_without_auth_a_key_must_be_a_uuid(caller, name, key):
    refused = caller.call("replayable", steps(step("add", name)), headers=idempotency_key(key))
    assert failure(refused) == INVALID_REQUEST
    assert "Idempotency-Key" in refused["error"]["message"]
    assert count(caller, name) == 0


def test_without_redis_a_key_is_refused_rather_than_ignored(alone, caller, trail):
    refused = caller.call("ordinary", steps(trail.mark), headers=idempotency_key(), url=alone.url)
    assert "MCP_REPLICAS_REDIS_URL" in refused["error"]["message"]
    assert trail.marks == 0


def test_a_key_set_for_a_whole_connection_does_not_disturb_other_methods(pair):
    with session(pair[0].url, idempotency_key()) as client:
        assert answer(client.request("ping"))["result"] == {}
        assert answer(client.request("tools/list"))["result"]["tools"]


def test_each_round_of_a_multi_round_call_is_replayed_on_its_own(caller, other, name):
    key = idempotency_key()
    second_round = begin_confirmation(caller, name, headers=key)
    assert begin_confirmation(caller, name, headers=key, url=other) == second_round
    assert count(caller, f"{name} asked") == 1
    for url in (other, caller.url):
        assert results(answer(caller.request("tools/call", second_round, headers=key, url=url))) == [1]

    declined = second_round | {"inputResponses": {ask: {"action": "decline"} for ask in second_round["inputResponses"]}}
    assert failure(answer(caller.request("tools/call", declined, headers=key))) == INVALID_PARAMS
    assert count(caller, name) == 1
