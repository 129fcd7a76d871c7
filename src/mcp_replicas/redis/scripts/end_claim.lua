-- Ends an attempt's claim on a call.
--
-- KEYS[1]  the call's record
-- ARGV     attempt   its name
--          ending    'result' if the call has finished
--                    'abandon' if it has started, and will not finish
--                    'release' if it has not started, so that any other attempt may run it
--          deadline  of the attempt, in ms
--          caller, result   given only with 'result'; the result is '' if it is too large
-- Replies  'ended'
--          'taken over'   another attempt owns the call, and its record is left as it is
--
-- Includes: clock, kept_values
local record = KEYS[1]
local attempt, ending, deadline, caller, result = unpack(ARGV)
local owner, is_finished = unpack(redis.call('HMGET', record, 'owner', 'result'))
if owner and owner ~= attempt then return 'taken over' end

if ending == 'release' and now < tonumber(deadline) then
  -- The claim may yet arrive, from a connection that was given up while Redis was frozen.
  redis.call('HSET', record, 'gave up ' .. attempt, 1)
  keep_until(record, deadline)
end
if is_finished or not owner then return 'ended' end

if ending == 'release' then
  redis.call('HDEL', record, 'owner', 'args')
  redis.call('HSET', record, 'released', 1)
elseif ending == 'abandon' then
  redis.call('HSET', record, 'lease', 0)
else
  keep_value('results', caller, record, 'result', result)
  keep_until(record, now + lifetime_of(record))
end
return 'ended'
