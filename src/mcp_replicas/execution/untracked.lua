-- Notes that a call may have a write that its record lacks, so that it is never replayed.
-- Returns false if another attempt has taken over already.
local record = KEYS[1]
local replay, deadline = unpack(ARGV)

if (redis.call('HGET', record, 'replay') or '') ~= replay then return false end
redis.call('HSET', record, 'untracked', 1)
keep(record, deadline)
return true
