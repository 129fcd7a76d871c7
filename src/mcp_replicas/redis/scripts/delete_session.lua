-- Ends a session, gives back what it holds, and tells all workers. The logs of its calls are left to expire.
--
-- KEYS[1]  the session's hash
-- ARGV     id
-- Replies  nil
--
-- Includes: charges, messages, session, server_requests
-- Constants: PREFIX
if redis.call('EXISTS', session) == 0 then return end
for _, field in ipairs(redis.call('HKEYS', session)) do
  local request = string.match(field, '^question:(.*)')
  if request then
    forget_request(request)
    refund('questions', request_charge(request))
  end
end
redis.call('DEL', session, PREFIX .. log_name, unanswered)
redis.call('ZREM', PREFIX .. 'sessions', id)
refund('sessions', session_name)
refund('events', log_name)
broadcast(PREFIX .. 'signals', cjson.encode({'end', id, ''}))
