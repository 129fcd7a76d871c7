-- Closes a call's record for a replay that is about to answer, so that no later attempt can add a write.
--
-- KEYS[1]  the call's record
-- ARGV     replay (its name)
-- Replies  'closed', or 'superseded' if another attempt has taken over
local record, replay = KEYS[1], ARGV[1]

if redis.call('HGET', record, 'replay') ~= replay then return 'superseded' end
redis.call('HSET', record, 'closed', 1)
return 'closed'
