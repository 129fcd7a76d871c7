local record = KEYS[1]
local me, fingerprint, deadline, lease_ms, dead_owner, key_ms, max_keys = unpack(ARGV)
local owner, first_fingerprint, result, lease = unpack(redis.call('HMGET', record, 'owner', 'args', 'result', 'lease'))

if owner and first_fingerprint ~= fingerprint then return {'conflict'} end
if result then return {'done', result} end
if owner == me then return 1 end
if now >= tonumber(deadline) then return {'late'} end

if owner and owner ~= dead_owner then
  keep(record, deadline)
  return {now < tonumber(lease) and is_alive(string.match(owner, '^[^.]+')) and 'running' or 'orphaned', owner}
end

if key_ms then
  if not owner and not afford('keys', 1, tonumber(max_keys), key_ms) then return {'full'} end
  deadline = math.max(tonumber(deadline), now + key_ms)
end
redis.call('HSET', record, 'owner', me, 'args', fingerprint, 'lease', now + lease_ms)
keep(record, deadline)
return 1
