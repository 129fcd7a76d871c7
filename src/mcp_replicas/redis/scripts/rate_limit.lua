-- Takes one request from a caller's token bucket. The bucket is kept as the time at which it is full again.
--
-- KEYS[1]  the bucket
-- ARGV     per_minute   the limit, which is also the bucket's size
-- Replies  the seconds until the request would be allowed, which is 0 if it is allowed now
--
-- Includes: clock
local bucket, per_minute = KEYS[1], ARGV[1]

local full_at = math.max(tonumber(redis.call('GET', bucket) or 0), now) + 60000 / per_minute
if full_at - now > 60000.5 then return math.ceil((full_at - now - 60000) / 1000) end  -- the half allows for rounding
redis.call('SET', bucket, full_at, 'PX', math.ceil(full_at - now))
return 0
