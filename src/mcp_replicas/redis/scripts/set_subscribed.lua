-- Subscribes a session to a resource, or unsubscribes it, and wakes its standalone stream's reader to see that.
--
-- KEYS[1]  the session's hash
-- ARGV     id, uri, action ('subscribe' or 'unsubscribe'), max_subscriptions (of one session), max_sessions
-- Replies  nil          it is done, or the session has ended
--          'too many'   for one session
--          'no room'    in the caller's share of max_sessions
--
-- Includes: charges, session, slots, readers
local uri, action, max_subscriptions, max_sessions = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 0 then return end
local uris, count = cjson.decode(redis.call('HGET', session, 'subscriptions') or '{}'), 0
local is_new = action == 'subscribe' and not uris[uri]
if action == 'subscribe' then uris[uri] = true else uris[uri] = nil end
for _ in pairs(uris) do count = count + 1 end
if count > tonumber(max_subscriptions) then return 'too many' end

local encoded, caller = cjson.encode(uris), session_caller()
local growth = slots_for(redis.call('HSTRLEN', session, 'handshake') + #encoded) - charge_of('sessions', session_name)
if is_new and growth > 0 and not has_slots(caller, growth, max_sessions) then return 'no room' end
redis.call('HSET', session, 'subscriptions', encoded)
charge('sessions', session_name, caller, growth, redis.call('PTTL', session))
wake_reader()
