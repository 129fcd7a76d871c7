"""Redis loses replies, dies, freezes or fills up. Each error must be true, and nothing may need a restart."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.caller import Caller, answer
from tests.support.lossy_proxy import LossyProxy
from tests.support.processes import Redis, eventually
from tests.support.rig import (
    NOT_APPLIED,
    UNKNOWN,
    at_once,
    begin_confirmation,
    behind_nginx,
    count,
    failure,
    get,
    idempotency_key,
    results,
    run,
    session,
    stamp,
    step,
    steps,
    together,
)


@pytest.fixture(scope="module")
def redis_of_its_own(folder):
    with Redis(folder) as redis:
        yield redis


@pytest.fixture(scope="module")
def proxy(redis):
    with LossyProxy(redis.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def replicas(folder, redis_of_its_own, proxy):
    with together(
        behind_nginx(folder, proxy.url, profile="shared", name="lossy", redis_timeout=2),
        behind_nginx(folder, redis_of_its_own.url, profile="shared", redis_timeout=0.5),
    ) as replicas:
        yield replicas


@pytest.fixture
def lossy(replicas):
    with session(replicas[0].url) as client:
        yield client


@pytest.fixture
def replica(replicas):
    eventually(replicas[1].is_ready)
    return replicas[1]


@pytest.fixture
def caller(replica):
    with Caller(replica.url) as caller:
        yield caller


@pytest.mark.parametrize("scope", ["global", "session"])
def test_a_write_whose_reply_is_lost_applies_once(lossy, proxy, name, scope):
    proxy.lose(name, itertools.cycle([True, False]))
    work = [("add",), ("set", "k", [0]), ("append", "k", 1), ("get", "k"), ("delete", "k"), ("count",)]
    done = run(lossy, *(step(verb, name, *rest, scope=scope) for verb, *rest in work))
    assert done == [1, None, [0, 1], [0, 1], True, 1]
    assert proxy.lost >= len(work)


@pytest.mark.parametrize("attempts", [stamp, lambda: [idempotency_key()] * 2], ids=["stamp", "key"])
def test_a_claim_whose_reply_is_lost_runs_once(lossy, proxy, trail, attempts):
    proxy.lose(":call:", [True, False, True])
    for headers in attempts():
        assert run(lossy, trail.mark, tool="ordinary", headers=headers) == [None]
    assert (trail.marks, proxy.lost) == (1, 2)


def test_a_write_that_is_never_confirmed_is_unknown_and_its_key_finds_out(lossy, proxy, name):
    key, add = idempotency_key(), step("add", name)
    proxy.lose(f"counter:{name}", itertools.repeat(True))
    assert failure(lossy.call("replayable", steps(add), headers=key)) == UNKNOWN
    proxy.lose("", [])
    assert count(lossy, name) == 1
    assert run(lossy, add, headers=key) == [1]


def test_a_call_that_was_told_not_applied_can_be_retried_with_its_key(lossy, proxy, trail):
    key = idempotency_key()
    proxy.lose(":call:key:", itertools.repeat(True))
    assert failure(lossy.call("ordinary", steps(trail.mark), headers=key)) == NOT_APPLIED
    proxy.lose("", [])
    assert run(lossy, trail.mark, tool="ordinary", headers=key) == [None]
    assert trail.marks == 1


@contextlib.contextmanager
def down(redis):
    redis.kill()
    try:
        yield
    finally:
        redis.start()


@contextlib.contextmanager
def frozen(redis):
    redis.signal_all(signal.SIGSTOP)
    try:
        yield
    finally:
        redis.signal_all(signal.SIGCONT)


@pytest.mark.parametrize("fault", [down, frozen])
def test_an_outage_gets_true_errors_and_ends_without_a_restart(
    redis_of_its_own, replica, caller, name, trail, background, fault
):
    add = step("add", name)
    (pid,) = run(caller, step("pid"))
    half_done = background(caller.call, "replayable", steps(add, trail.mark, trail.wait, add))
    trail.until_marked()
    with session(replica.url) as client:
        with fault(redis_of_its_own):
            # Once the pipeline has noticed, it sends nothing, and so knows that nothing was applied.
            eventually(lambda: "Redis is unavailable" in get(f"{replica.base}/readyz").text)
            trail.open()
            assert failure(half_done.result()) == UNKNOWN
            never_sent = at_once(
                lambda: caller.call("replayable", steps(add), headers=stamp()[0]),
                lambda: caller.call("read_only", steps(step("count", name))),
                lambda: caller.call("ordinary", steps(trail.mark), headers=stamp()[0]),
                lambda: client.call("ordinary", steps(trail.mark)),
                lambda: caller.call("replayable", steps(add), headers=stamp()[1]),
                lambda: caller.call("ordinary", steps(trail.mark), headers=stamp()[1]),
            )
            assert [failure(response) for response in never_sent] == [NOT_APPLIED] * 4 + [UNKNOWN] * 2
            assert [get(f"{replica.base}/{probe}").status_code for probe in ("healthz", "readyz")] == [200, 503]
            assert run(caller, step("pid")) == [pid]
        eventually(replica.is_ready)
        counted, same_pid = run(client, step("count", name), step("pid"))
    assert (same_pid, trail.marks) == (pid, 1)
    assert counted in (1, 2)  # the second only from the call that was told "unknown"


def test_a_claim_that_a_frozen_redis_makes_on_thawing_does_not_block_the_retry(
    redis_of_its_own, replica, caller, trail
):
    key, work = idempotency_key(), steps(trail.mark)

    with frozen(redis_of_its_own):
        assert failure(caller.call("ordinary", work, headers=key)) == NOT_APPLIED
        # By now, a release that waited only as long as other commands do has been dropped.
        assert failure(caller.call("ordinary", work, headers=idempotency_key())) == NOT_APPLIED
    eventually(replica.is_ready)
    assert run(caller, trail.mark, tool="ordinary", headers=key) == [None]
    assert trail.marks == 1


def test_a_result_is_stored_however_long_redis_was_away(redis_of_its_own, replica, caller, trail, background):
    key, work = idempotency_key(), (trail.mark, trail.wait)
    first = background(run, caller, *work, tool="ordinary", headers=key)
    trail.until_marked()
    with down(redis_of_its_own):
        trail.open()
        assert first.result() == [None, None]
        assert failure(caller.call("ordinary", steps(), headers=idempotency_key())) == NOT_APPLIED
    eventually(replica.is_ready)
    assert run(caller, *work, tool="ordinary", headers=key) == [None, None]
    assert trail.marks == 1


def test_an_error_that_a_tool_passes_on_does_not_deny_its_earlier_writes(
    redis_of_its_own, caller, name, trail, background
):
    add = step("add", name)
    half_done = background(run, caller, add, trail.mark, trail.wait, step("error_of", add))
    trail.until_marked()
    redis_of_its_own.client.config_set("maxmemory", 1)
    try:
        trail.open()
        assert "others may have applied" in half_done.result()[-1]
        assert run(caller, step("error_of", add))[0].startswith("Not applied")
    finally:
        redis_of_its_own.client.config_set("maxmemory", 0)


def test_a_full_redis_refuses_writes_as_not_applied_and_still_reads(redis_of_its_own, replica, caller, name, trail):
    add = step("add", name)
    run(caller, add)
    redis_of_its_own.client.config_set("maxmemory", 1)
    try:
        refused = caller.call("replayable", steps(add))
        assert failure(refused) == NOT_APPLIED
        assert "maxmemory" in refused["error"]["message"]
        assert failure(caller.call("replayable", steps(step("append", name, "k", 1)))) == NOT_APPLIED
        assert failure(caller.call("ordinary", steps(trail.mark), headers=stamp()[0])) == NOT_APPLIED
        assert run(caller, step("count", name), step("get", name, "k")) == [1, None]
    finally:
        redis_of_its_own.client.config_set("maxmemory", 0)
    assert (run(caller, add), trail.marks) == ([2], 0)


def test_a_redis_that_lost_everything_gets_the_scripts_and_the_state_key_back(redis_of_its_own, caller, name):
    second_round, key = begin_confirmation(caller, name), "mcpr1:{default}:state-key"
    before = redis_of_its_own.client.get(key)
    redis_of_its_own.client.script_flush()
    redis_of_its_own.client.flushall()
    assert eventually(lambda: redis_of_its_own.client.get(key)) == before
    assert results(answer(caller.request("tools/call", second_round))) == [1]


def test_a_replica_that_starts_before_redis_waits_for_it(folder, redis_of_its_own, name):
    late = behind_nginx(folder, redis_of_its_own.url, redis_timeout=0.5)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool, Caller(late.url) as caller:
        with down(redis_of_its_own):
            starting = pool.submit(stack.enter_context, late)
            eventually(lambda: late.log.exists() and "Application startup complete" in late.log.read_text(), 60)
            assert failure(caller.call("replayable", steps(step("add", name)))) == NOT_APPLIED
        starting.result()
        assert run(caller, step("add", name)) == [1]
