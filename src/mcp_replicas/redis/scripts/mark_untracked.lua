-- Notes that a call may have a write that its record lacks, so that it is never replayed.
--
-- KEYS[1]  the call's record
-- ARGV     replay (its name, or '' for a first attempt), deadline (in ms)
-- Replies  'marked', or 'superseded' if another attempt has taken over
--
-- Includes: clock
local record = KEYS[1]
local replay, deadline = unpack(ARGV)

if (redis.call('HGET', record, 'replay') or '') ~= replay then return 'superseded' end
redis.call('HSET', record, 'untracked', 1)
keep_until(record, deadline)
return 'marked'
