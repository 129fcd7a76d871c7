"""Single real processes, for tests that need less than a whole stack."""

import contextlib
import time

import redis

from mcp_replicas.deploy.launcher import ChildProcess as Process
from mcp_replicas.deploy.launcher import RedisProcess, variables
from mcp_replicas.deploy.launcher import ReplicaProcess as Replica

__all__ = ["Process", "Redis", "Replica", "eventually", "variables"]


def eventually(condition, seconds=20):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Redis(RedisProcess):
    """Durable, so that `kill` and `start` keep the data."""

    def __init__(self, folder, *options):
        super().__init__(folder, "--appendonly", "yes", "--appendfsync", "always", *options)
        self.client = redis.Redis.from_url(self.url)

    def is_ready(self):
        with contextlib.suppress(redis.ConnectionError):  # also raised while it loads its data
            return self.client.ping()
