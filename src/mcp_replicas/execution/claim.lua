-- Returns {'claimed'} if this attempt now owns the call, or else {why not, detail}.
-- Only a call with an Idempotency-Key has a fingerprint, a caller and `max_keys`.
local record = KEYS[1]
local me, fingerprint, deadline, lease_ms, dead_owner, caller, max_keys = unpack(ARGV)
local owner, first_fingerprint, result, lease, gave_up =
  unpack(redis.call('HMGET', record, 'owner', 'args', 'result', 'lease', 'gave up ' .. me))

if owner and first_fingerprint ~= fingerprint then return {'conflict'} end
if result then return {'done', result} end
if owner == me then return {'claimed'} end
if gave_up or now >= tonumber(deadline) then return {'late'} end

if owner and owner ~= dead_owner then
  keep(record, deadline)
  return {now < tonumber(lease) and is_alive(string.match(owner, '^[^.]+')) and 'running' or 'orphaned', owner}
end

-- First, since a full Redis refuses only a script that has not written yet.
redis.call('HSET', record, 'owner', me, 'args', fingerprint, 'lease', now + lease_ms)
if max_keys then
  if not owner and not take_quota('keys', caller, 1, tonumber(max_keys), KEY_MS) then
    redis.call('DEL', record)
    return {'full'}
  end
  deadline = math.max(tonumber(deadline), now + KEY_MS)
end
keep(record, deadline)
return {'claimed'}
