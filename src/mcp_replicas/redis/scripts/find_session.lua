-- Finds a session, and puts off its expiry. Every call in a session runs this, so it sets the expiry a tenth later
-- than it must, and writes again only when that tenth has passed.
--
-- KEYS[1]  the session's hash
-- ARGV     id, owner (the principal that asks), idle_ms ('' if this is no activity of the client's)
-- Replies  '<log level> <handshake>', or nil if this owner has no such session
--
-- Includes: clock
-- Constants: PREFIX
local session = KEYS[1]
local id, owner, idle_ms = unpack(ARGV)

local true_owner, handshake, level = unpack(redis.call('HMGET', session, 'owner', 'handshake', 'level'))
if true_owner ~= owner then return false end
if idle_ms ~= '' and redis.call('PTTL', session) < tonumber(idle_ms) then
  local expiry = now + math.ceil(idle_ms * 1.1)
  redis.call('PEXPIREAT', session, expiry)
  redis.call('ZADD', PREFIX .. 'sessions', expiry, id)
end
return (level or '') .. ' ' .. handshake
