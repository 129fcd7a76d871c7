-- Makes a replay the only attempt that may add writes to a call's record.
--
-- KEYS[1]  the call's record
-- ARGV     replay (its name), deadline (in ms)
-- Replies  {'open', fields, batches}     the names of the record's fields, and its number of batches of reads
--          {'closed', fields, batches}   the same, but an answer has been given, so the replay may only repeat
--          {'untracked'}                 the call may have a write that its record lacks
--          {'late'}                      the replay is past its deadline
--
-- Includes: clock
local record = KEYS[1]
local replay, deadline = unpack(ARGV)

if now >= tonumber(deadline) then return {'late'} end
local is_closed, is_untracked, batches = unpack(redis.call('HMGET', record, 'closed', 'untracked', 'reads'))
if is_untracked then return {'untracked'} end
if not is_closed then
  redis.call('HSET', record, 'replay', replay)
  keep_until(record, deadline)
end
return {is_closed and 'closed' or 'open', redis.call('HKEYS', record), tonumber(batches or 0)}
