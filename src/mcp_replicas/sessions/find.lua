-- On the path of every call in a session, so it writes only when the expiry has moved noticeably.
local id, owner, idle_ms = unpack(ARGV)
local record = redis.call('HMGET', KEYS[1], 'owner', 'handshake', 'level')
if record[1] ~= owner then return false end
if idle_ms and redis.call('PTTL', KEYS[1]) < tonumber(idle_ms) then
  local expiry = now + math.ceil(idle_ms * 1.1)
  redis.call('PEXPIREAT', KEYS[1], expiry)
  redis.call('ZADD', PREFIX .. 'sessions', expiry, id)
end
return (record[3] or '') .. ' ' .. record[2]
