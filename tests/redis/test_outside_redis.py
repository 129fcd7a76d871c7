"""A Redis that the user brings: with replicas of its own, full, or hiding its settings."""

import contextlib
import signal

import pytest

from tests.support.caller import Caller
from tests.support.processes import Redis, eventually
from tests.support.rig import (
    NOT_APPLIED,
    UNKNOWN,
    WORKSHOP,
    at_once,
    behind_nginx,
    count,
    failure,
    python,
    run,
    stamp,
    step,
    steps,
    together,
)


@pytest.fixture(scope="module")
def nodes(folder):
    with together(Redis(folder, "--repl-diskless-sync-delay", "0"), Redis(folder, "--appendonly", "no")) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def replica(folder, nodes):
    """It is there before Redis's replica, and has no setting that speaks of one."""
    primary, follower = nodes
    with behind_nginx(folder, primary.url, redis_timeout=1) as replica:
        follower.client.replicaof("127.0.0.1", primary.port)
        eventually(lambda: "cmdstat_wait" in primary.client.info("commandstats"))
        yield replica


@pytest.fixture
def caller(replica):
    eventually(replica.is_ready)
    with Caller(replica.url) as caller:
        yield caller


def test_a_write_is_acknowledged_only_once_a_replica_of_redis_has_it(nodes, caller, name):
    _, follower = nodes
    assert run(caller, step("add", name)) == [1]
    assert follower.client.get(f"mcpr1:{{default}}:counter:{name}") == b"1"
    follower.signal_all(signal.SIGSTOP)
    try:
        assert failure(caller.call("replayable", steps(step("add", name)))) in (UNKNOWN, NOT_APPLIED)
    finally:
        follower.signal_all(signal.SIGCONT)


def test_a_full_redis_with_replicas_still_reads_and_refuses_writes_as_not_applied(nodes, replica, caller, name):
    primary, _ = nodes
    add, read = step("add", name), step("count", name)
    run(caller, add, step("set", name, "old", 1))
    primary.client.config_set("maxmemory", 1)
    try:
        for work in ([add], [read, add], [step("append", name, "k", 1)]):
            refused = caller.call("replayable", steps(*work), headers=stamp()[0])
            assert failure(refused) == NOT_APPLIED
            assert "maxmemory" in refused["error"]["message"]
        assert count(caller, name, headers=stamp()[1]) == 1
        assert replica.is_ready()
        assert run(caller, read, step("delete", name, "old"), headers=stamp()[0]) == [1, True]
    finally:
        primary.client.config_set("maxmemory", 0)


@pytest.mark.slow
def test_a_frozen_replica_of_redis_is_given_up_before_redis_itself_drops_it(nodes, caller, name):
    primary, follower = nodes
    follower.signal_all(signal.SIGSTOP)
    try:
        eventually(lambda: "result" in caller.call("read_only", steps(step("count", name))), seconds=120)
        assert primary.client.info("replication")["slave0"]["state"] == "online"
    finally:
        follower.signal_all(signal.SIGCONT)


def test_a_redis_that_hides_its_eviction_policy_is_refused_until_the_operator_vouches_for_it(redis, name):
    redis.client.execute_command("ACL", "SETUSER", name, "on", ">secret", "~*", "+@all", "-info")
    url = redis.url.replace("//", f"//{name}:secret@")

    def check(**settings):
        return lambda: python("-m", "mcp_replicas", "serve", WORKSHOP, "--check", "--ping-redis", **settings)

    refused, vouched = at_once(check(redis_url=url), check(redis_url=url, redis_never_evicts=1, redis_acks=0))
    assert (refused.returncode, vouched.returncode) == (1, 0)
    assert all(f"MCP_REPLICAS_REDIS_{setting}" in refused.stderr for setting in ("NEVER_EVICTS", "ACKS"))


def test_a_redis_that_begins_to_evict_is_no_longer_used(nodes, replica):
    with contextlib.ExitStack() as undo:
        undo.callback(nodes[0].client.config_set, "maxmemory", 0, "maxmemory-policy", "noeviction")
        nodes[0].client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        eventually(lambda: "it may evict counts" in replica.log.read_text())
        assert not replica.is_ready()
