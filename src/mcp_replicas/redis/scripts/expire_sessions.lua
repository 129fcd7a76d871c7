-- Redis itself removes an idle session's hash. This gives back the quotas that it held.
--
-- KEYS[1]  the index of sessions by expiry
-- Replies  the number of live sessions, or 'unfinished' if it must be run again first
--
-- Includes: clock, charges
local index = KEYS[1]

local has_more = false
for _, quota in ipairs({'sessions', 'questions', 'answers'}) do
  has_more = review_charges(quota) or has_more
end
if has_more then return 'unfinished' end
redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
return redis.call('ZCARD', index)
