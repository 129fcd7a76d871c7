"""How a Redis node gets its role: whatever restarts, the node that leads has every acknowledged write."""

import os
import shutil
import subprocess

import pytest
import redis

from mcp_replicas.deploy.runtime import REDIS_NODES, SENTINELS
from tests.support.redis_nodes import EVERYTHING, SCRIPT, RedisNodes, empty, halve_aof, remove_aof

slow = pytest.mark.slow


@pytest.fixture
def nodes(tmp_path):
    nodes = RedisNodes(tmp_path)
    yield nodes
    nodes.kill(*nodes.running)


@pytest.fixture
def primary(nodes):
    """The primary's name, once all is up and the count is 100."""
    nodes.start(*EVERYTHING)
    primary = nodes.primary()
    assert nodes.count(primary, 100) == 100
    return primary


def replicas_of(primary):
    return [name for name in REDIS_NODES if name != primary]


def leave_behind(nodes, replica, primary):
    """The replica goes on running, but gets no more writes."""
    nodes.client(replica).config_set("masterauth", "wrong")
    nodes.client(replica).client_kill_filter(_type="master")
    nodes.until(lambda: nodes.client(primary).info("replication")["connected_slaves"] == 1)


def use_programs_of_macos(nodes):
    """Which has neither flock nor timeout."""
    (folder := nodes.folder / "bin").mkdir()
    for name in "sh perl awk cat cut date grep mv rm sleep sort tr redis-server redis-cli".split():  # noqa: SIM905
        (folder / name).symlink_to(shutil.which(name, path=nodes.path))
    nodes.path = str(folder)


@slow
def test_a_primary_that_restarts_with_less_data_is_failed_over(nodes, primary):
    for damage in (empty, halve_aof, remove_aof):
        count = nodes.count(primary, 100)
        nodes.kill(primary)
        damage(nodes.folder / primary)
        nodes.start(primary)
        nodes.until(lambda old=primary: nodes.client(old).info("replication")["role"] == "slave")
        primary = nodes.primary()
        assert nodes.count(primary) == count + 1


@slow
@pytest.mark.parametrize("killed", [REDIS_NODES, EVERYTHING], ids=["nodes", "with-sentinels"])
def test_after_all_restart_the_node_with_the_newest_data_leads(nodes, primary, killed):
    for damage in (lambda folder: None, halve_aof, empty):
        behind, _ = replicas_of(primary)
        nodes.kill(behind)
        count = nodes.count(primary, 100)
        nodes.kill(*(name for name in killed if name != behind))
        damage(nodes.folder / primary)
        nodes.start(*killed)
        primary = nodes.primary()
        assert nodes.count(primary) == count + 1


@slow
def test_a_replica_that_lost_its_disk_is_not_promoted_and_waits_for_the_data(nodes, primary):
    emptied, other = replicas_of(primary)
    nodes.kill(*REDIS_NODES)
    empty(nodes.folder / emptied)
    nodes.start(emptied)
    nodes.until(lambda: "no-good-slave" in "".join(map(nodes.log, SENTINELS)))
    with pytest.raises(redis.ConnectionError):
        nodes.client(emptied).ping()
    nodes.start(primary, other)
    assert nodes.count(nodes.primary()) == 101


@slow
def test_two_nodes_with_data_recover_without_the_third(nodes, primary):
    nodes.kill(*EVERYTHING)
    nodes.start(*replicas_of(primary), *SENTINELS)
    assert nodes.count(nodes.primary(replicas=1)) == 101


@slow
def test_a_replica_that_lacks_writes_is_not_copied_when_the_two_that_have_them_restart(nodes, primary):
    behind, other = replicas_of(primary)
    leave_behind(nodes, behind, primary)
    assert nodes.count(primary, 100) == 200
    nodes.kill(primary, other)
    nodes.until(lambda: nodes.client(behind).info("replication")["role"] == "master")
    nodes.start(primary, other)
    assert nodes.count(nodes.primary()) == 201


@slow
def test_sentinels_that_lost_their_folders_find_the_primary(nodes, primary):
    nodes.kill(primary)
    primary = nodes.primary(replicas=1)
    assert nodes.count(primary) == 101
    for lost in (SENTINELS[:1], SENTINELS):
        nodes.kill(*lost)
        for name in lost:
            empty(nodes.folder / name)
        nodes.start(*lost)
        assert nodes.until(lambda: nodes.named_by(SENTINELS[0])) == primary

    # With no node open they can only guess the first, which lacks the last write.
    nodes.kill(*nodes.running)
    for name in SENTINELS:
        empty(nodes.folder / name)
    nodes.start(*EVERYTHING)
    assert nodes.count(nodes.primary()) == 102


@slow
def test_a_primary_that_crashes_at_each_write_for_lack_of_disk_is_failed_over(nodes):
    nodes.file_size_limits["redis"] = 2**20
    nodes.start(*EVERYTHING)
    assert nodes.count(nodes.primary(), 100) == 100
    nodes.until(lambda: nodes.client(nodes.named_by(SENTINELS[0])).set("large", os.urandom(2**21)), seconds=40)
    assert nodes.count(nodes.primary(replicas=1)) == 101


@slow
def test_data_without_a_record_of_its_last_write_opens_whole(nodes):
    """As from a single Redis, or from release 0.1.0, whose nodes kept their role in ha.conf."""
    use_programs_of_macos(nodes)
    nodes.start("redis", ha=False)
    nodes.until(lambda: nodes.client("redis").set("count", 7))
    nodes.kill("redis")
    nodes.start(*EVERYTHING)
    assert nodes.primary() == "redis"

    nodes.kill("redis")
    primary = nodes.primary(replicas=1)
    assert nodes.client(primary).incr("count") == 8
    nodes.kill(*nodes.running)
    (nodes.folder / "redis/ha.conf").write_text(f"port {nodes.ports['redis']}\nappendonly yes\n")  # says that it leads
    nodes.start(*EVERYTHING)
    assert nodes.primary() == primary
    assert nodes.count(primary) == 9


@pytest.mark.parametrize("ha", [False, True], ids=["single", "ha"])
@pytest.mark.parametrize("system", ["linux", "macos"])
def test_a_data_folder_has_one_redis(nodes, system, ha):
    if system == "macos":
        use_programs_of_macos(nodes)
    nodes.start("redis", ha=ha)
    nodes.until(lambda: "Ready to accept" in nodes.log("redis"))
    folder = nodes.folder / "redis"
    configs = {file: file.read_text() for file in folder.glob("*.conf")}

    on_another_port = nodes.environment("redis-2", ha=False)
    second = subprocess.run(["sh", SCRIPT, "server"], cwd=folder, env=on_another_port, capture_output=True, timeout=20)
    assert second.returncode == 1
    assert f"Another Redis is running on the data folder {folder}" in second.stderr.decode()
    assert {file: file.read_text() for file in folder.glob("*.conf")} == configs

    nodes.running["redis"].popen.kill()
    nodes.running["redis"].popen.wait()
    nodes.start("redis", ha=ha)
    nodes.until(lambda: nodes.log("redis").count("Ready to accept") == 2)
