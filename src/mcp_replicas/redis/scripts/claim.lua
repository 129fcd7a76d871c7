-- Makes an attempt the owner of a call, unless another attempt owns it or has finished it.
--
-- KEYS[1]  the call's record
-- ARGV     attempt      its name
--          fingerprint  of the request's arguments under an idempotency key, or else ''
--          deadline     of the attempt, in ms
--          lease_ms     how long the claim counts as alive without a renewal
--          dead_owner   an owner that the attempt has found dead and may replace, or ''
--          caller, max_keys   the quota of idempotency keys; given only with such a key
-- Replies  {'claimed'}
--          {'done', result}      the result is '' if it was not kept
--          {'running', owner}    another attempt owns the call, and is alive
--          {'orphaned', owner}   its owner seems dead
--          {'conflict'}          the idempotency key was first used with other arguments
--          {'late'}              the attempt is past its deadline, or has given up
--          {'full'}              the caller has no room for another idempotency key
--
-- Includes: clock, workers, timed_quotas
-- Constants: KEY_MS
local record = KEYS[1]
local attempt, fingerprint, deadline, lease_ms, dead_owner, caller, max_keys = unpack(ARGV)
local owner, first_fingerprint, result, lease, gave_up =
  unpack(redis.call('HMGET', record, 'owner', 'args', 'result', 'lease', 'gave up ' .. attempt))

if owner and first_fingerprint ~= fingerprint then return {'conflict'} end
if result then return {'done', result} end
if owner == attempt then return {'claimed'} end
if gave_up or now >= tonumber(deadline) then return {'late'} end

if owner and owner ~= dead_owner then
  keep_until(record, deadline)
  if now < tonumber(lease) and is_alive(worker_of(owner)) then return {'running', owner} end
  return {'orphaned', owner}
end

-- This comes before the quota's writes, since a full Redis refuses only a script that has not written yet.
redis.call('HSET', record, 'owner', attempt, 'args', fingerprint, 'lease', now + lease_ms)
if max_keys then
  if not owner and not take_quota('keys', caller, 1, tonumber(max_keys), KEY_MS) then
    redis.call('DEL', record)
    return {'full'}
  end
  deadline = math.max(tonumber(deadline), now + KEY_MS)
end
keep_until(record, deadline)
return {'claimed'}
