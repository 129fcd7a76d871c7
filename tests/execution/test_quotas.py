"""One caller cannot spend another's share, and its own old results make room for its new ones."""

import pytest

from tests.support.caller import Caller
from tests.support.rig import (
    NOT_APPLIED,
    UNKNOWN,
    at_once,
    bearer,
    behind_nginx,
    failure,
    idempotency_key,
    run,
    stamp,
    step,
    steps,
    unique,
)

RECORD_BYTES = 100_000


@pytest.fixture(scope="module")
def url(folder, redis):
    limits = {"record_bytes": RECORD_BYTES, "max_idempotency_keys": 200, "max_calls": 8}
    with behind_nginx(folder, redis.url, name="quotas", tokens="ann,bob", **limits) as replica:
        yield replica.url


@pytest.fixture
def ann(url, redis):
    for kind in ("quota", "kept", "call"):
        for key in redis.client.keys(f"mcpr1:{{quotas}}:{kind}:*"):
            redis.client.delete(key)
    with Caller(url, headers=bearer("ann")) as caller:
        yield caller


@pytest.fixture
def bob(url):
    with Caller(url, headers=bearer("bob")) as caller:
        yield caller


def keyed():
    return [idempotency_key()] * 2


@pytest.mark.parametrize("attempts", [stamp, keyed])
def test_a_flood_of_results_drops_only_the_flooders_oldest(ann, bob, redis, trail, attempts):
    work = steps(trail.mark, step("text", 2000))

    def call(caller):
        first, again = attempts()
        assert "result" in caller.call("ordinary", work, headers=first)
        assert "result" in caller.call("ordinary", work, headers=again)
        return lambda: caller.call("ordinary", work, headers=again)

    bobs_before, anns, bobs_after = call(bob), [call(ann) for _ in range(60)], call(bob)
    assert all("result" in repeat() for repeat in (bobs_before, bobs_after, *anns[-10:]))
    assert failure(anns[0]()) == UNKNOWN
    assert trail.marks == 62
    kept = sum(redis.client.hstrlen(record, "result") for record in redis.client.keys("mcpr1:{quotas}:call:*"))
    assert RECORD_BYTES / 2 < kept <= RECORD_BYTES


def test_a_flood_of_journaled_reads_stays_within_its_quota_and_the_newest_still_replay(ann, redis, name):
    work = step("get", name, "k"), step("set", name, "k", "x" * 5000)
    for _ in range(60):
        first, again = stamp()
        before = run(ann, *work, headers=first)
    run(ann, step("delete", name, "k"))
    assert run(ann, *work, headers=again) == before
    records = map(redis.client.hvals, redis.client.keys("mcpr1:{quotas}:call:*"))
    assert RECORD_BYTES / 2 < sum(len(value) for record in records for value in record) <= RECORD_BYTES


def test_many_small_reads_count_against_the_quota_too(ann, redis, name):
    run(ann, step("set", name, "k", "x" * 400))
    work, keys = [*[step("get", name, "k")] * 20, step("add", name)], [idempotency_key() for _ in range(30)]
    for key in keys:
        run(ann, *work, headers=key)
    records = map(redis.client.hgetall, redis.client.keys("mcpr1:{quotas}:call:*"))
    kept = sum(len(value) for record in records for field, value in record.items() if field.startswith(b"read"))
    assert RECORD_BYTES / 2 < kept <= RECORD_BYTES


def test_a_replay_whose_reads_were_dropped_says_so(ann, name):
    work = step("get", name, "k"), step("set", name, "k", "x" * 30_000)
    attempts = [stamp() for _ in range(6)]
    for first, _ in attempts:
        run(ann, *work, headers=first)
    refused = ann.call("replayable", steps(*work), headers=attempts[1][1])
    assert failure(refused) == UNKNOWN
    assert "RECORD_BYTES" in refused["error"]["message"]


def test_a_flood_of_keys_leaves_keys_for_others(ann, bob):
    answers = [ann.call("ordinary", steps(), headers=idempotency_key()) for _ in range(201)]
    assert sum("result" in answer for answer in answers) == 150
    assert failure(answers[-1]) == NOT_APPLIED
    assert run(bob, headers=idempotency_key()) == []


def test_a_flood_of_long_calls_leaves_places_for_others(ann, bob, trail, background):
    held = [background(run, ann, trail.mark, trail.wait) for _ in range(6)]
    trail.until_marked(6)
    assert ann.request("tools/list").status_code == 503
    assert run(bob) == []
    trail.open()
    assert all(call.result() for call in held)


@pytest.mark.slow
def test_by_default_a_steady_stream_of_large_keyed_results_keeps_its_guarantee(folder, redis):
    """What 100 calls a second with 50 KiB results bring in half a minute, which is more than the quota."""
    name, work = unique(), steps(step("text", 25 * 2**10))  # a result holds its text twice
    with behind_nginx(folder, redis.url, name=name, tokens="ann,bob") as replica, Caller(replica.url) as caller:

        def call_and_repeat(user, times):
            for _ in range(times):
                headers = bearer(user) | idempotency_key()
                first, repeat = (caller.call("ordinary", work, headers=headers) for _ in range(2))
                assert first["result"] == repeat.get("result"), repeat

        before = redis.client.info("memory")["used_memory"]
        at_once(*[lambda: call_and_repeat("ann", 750)] * 4)
        call_and_repeat("bob", 10)
    assert redis.client.info("memory")["used_memory"] - before < 140 * 2**20
    redis.client.delete(*redis.client.keys(f"*{name}*"))
