-- A replay is about to answer. Unless another has taken over, no later attempt may add a write. Returns whether so.
local record, replay = KEYS[1], ARGV[1]

if redis.call('HGET', record, 'replay') ~= replay then return false end
redis.call('HSET', record, 'closed', 1)
return true
