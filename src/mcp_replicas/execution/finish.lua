-- Ends an attempt's claim. Returns 1 if another attempt has taken the call over, and otherwise 0.
--   'result'    stores the answer, or '' for one that is too large
--   'abandon'   the call has started, and will not finish
--   'release'   the call has not started, so any other attempt may run it
local record = KEYS[1]
local me, ending, deadline, caller, result = unpack(ARGV)
local owner, is_finished = unpack(redis.call('HMGET', record, 'owner', 'result'))

if ending == 'release' and (owner or me) == me and now < tonumber(deadline) then
  -- The claim may yet arrive, from a connection that was given up while Redis was frozen.
  redis.call('HSET', record, 'gave up ' .. me, 1)
  keep(record, deadline)
end
if owner ~= me then return owner and 1 or 0 end
if is_finished then return 0 end

if ending == 'release' then
  redis.call('HDEL', record, 'owner', 'args')
elseif ending == 'abandon' then
  redis.call('HSET', record, 'lease', 0)
else
  keep_value('results', caller, record, 'result', result)
  keep(record, now + lifetime_of(record))
end
return 0
