-- Makes a replay the only attempt that may add writes to a call's record.
-- Returns {'open' or 'closed', the record's fields, its number of batches of reads}, or {why the call may not run again}.
local record = KEYS[1]
local replay, deadline = unpack(ARGV)

if now >= tonumber(deadline) then return {'late'} end
local is_closed, is_untracked, batches = unpack(redis.call('HMGET', record, 'closed', 'untracked', 'reads'))
if is_untracked then return {'untracked'} end
-- An answer has been given for a closed record, so a later attempt may only repeat what is there.
if not is_closed then
  redis.call('HSET', record, 'replay', replay)
  keep(record, deadline)
end
return {is_closed and 'closed' or 'open', redis.call('HKEYS', record), tonumber(batches or 0)}
