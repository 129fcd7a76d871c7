from ..redis.client import Link

# A token bucket, kept as the time at which it is full again.
_TAKE = """
local full_at = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), now) + 60000 / ARGV[1]
if full_at - now > 60000.5 then return math.ceil((full_at - now - 60000) / 1000) end
redis.call('SET', KEYS[1], full_at, 'PX', math.ceil(full_at - now))
return 0
"""


class RateLimit:
    """So many requests a minute for each caller, over all replicas."""

    def __init__(self, link: Link, per_minute: int) -> None:
        self.per_minute = per_minute
        self._buckets = f"{link.prefix}rate:"
        self._take = link.script(_TAKE, keys=1)

    async def seconds_to_wait(self, caller: str) -> int:
        seconds: int = await self._take(self._buckets + caller, self.per_minute)
        return seconds
