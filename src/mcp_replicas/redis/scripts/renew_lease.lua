-- Moves a running attempt's deadline on, and if it owns the call's claim, the claim's lease.
--
-- KEYS[1]  the call's record
-- ARGV     attempt (its name), deadline (its present one, in ms)
-- Replies  the new deadline, or nil if the present one has passed
--
-- Includes: clock
-- Constants: RECORD_MS
local record = KEYS[1]
local attempt, deadline = unpack(ARGV)

if now >= tonumber(deadline) then return false end
if redis.call('HGET', record, 'owner') == attempt then
  redis.call('HSET', record, 'lease', now + RECORD_MS)
else
  redis.call('HSETNX', record, 'lease', 0)  -- a record must exist to be given an expiry
end
keep_until(record, now + RECORD_MS)
return now + RECORD_MS
