"""Replicas of the gated server without nginx, around a Redis of their own that a test may inspect and disturb."""

import contextlib

from tests.support.field_helpers import APP
from tests.support.lossy_proxy import LossyProxy
from tests.support.processes import Redis, Replica
from tests.support.rig import together

PREFIX = "mcpr1:{default}:"
CALLERS = ("ada", "bob", "cy", "di")


class Replicas:
    """Two that share their sessions, A and B, and a sticky one. B reaches Redis through `proxy`."""

    def __init__(self, redis, proxy, shared, sticky):
        self.redis, self.proxy, self.shared, self.sticky = redis.client, proxy, shared, sticky

    def urls(self, profile):
        """Those of A and B, which for `sticky` are the same."""
        return [replica.url for replica in (self.shared if profile == "shared" else [self.sticky] * 2)]

    def keys(self, pattern):
        return self.redis.keys(PREFIX + pattern)

    def bytes_in(self, pattern):
        return sum(self.redis.memory_usage(key, samples=0) or 0 for key in self.keys(pattern))


@contextlib.contextmanager
def running_replicas(folder, **settings):
    settings["tokens"] = ",".join(CALLERS)
    with Redis(folder, "--appendonly", "no") as redis, LossyProxy(redis.port) as proxy:
        shared = [Replica(folder, APP, profile="shared", redis_url=to.url, **settings) for to in (redis, proxy)]
        sticky = Replica(folder, APP, profile="sticky", redis_url=redis.url, name="sticky", **settings)
        with together(*shared, sticky):
            yield Replicas(redis, proxy, shared, sticky)
