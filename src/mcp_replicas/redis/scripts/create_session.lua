-- Begins a session, and adds it to the index of sessions by expiry.
--
-- KEYS[1]  the session's hash
-- ARGV     id, owner (the principal), caller (whose quotas it uses), handshake, idle_ms, max_sessions
-- Replies  'created', or 'no room' in the caller's share of max_sessions
--
-- Includes: clock, charges, session, slots
-- Constants: PREFIX
local owner, caller, handshake, idle_ms, max_sessions = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 1 then return 'created' end  -- this command is a resend
local slots = slots_for(#handshake)
if not has_slots(caller, slots, max_sessions) then return 'no room' end
redis.call('HSET', session, 'owner', owner, 'handshake', handshake)
redis.call('PEXPIREAT', session, now + idle_ms)
redis.call('ZADD', PREFIX .. 'sessions', now + idle_ms, id)
charge('sessions', session_name, caller, slots, tonumber(idle_ms))
return 'created'
