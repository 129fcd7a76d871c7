-- Adds an event to the log of a session's GET stream, once, and wakes the stream's reader.
--
-- KEYS[1]  the session's hash
-- ARGV     id, command_id, payload
--          request   the payload's id if it is a request to the client, or else ''
-- Replies  nil
--
-- Includes: clock, logs, messages, session, readers, server_requests
-- Constants: LOG_BYTES, ENTRY_OVERHEAD
local command_id, payload, request = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 0 or not is_first_send('streams', command_id) then return end
local offset, caller = redis.call('HINCRBY', session, 'written', #payload + ENTRY_OVERHEAD), session_caller()

-- An open request to the client is also kept outside the log, the first time that it is sent.
local wanted = request ~= '' and redis.call('HGET', session, request_field(request))
if wanted and not string.find(wanted, ' ') then
  redis.call('HSET', session, request_field(request), string.format('%s %d', wanted, offset))
  redis.call('ZADD', unanswered, offset, payload)
  keep_until(unanswered, redis.call('PEXPIRETIME', session))
end

trim('events', log_name, caller, offset - LOG_BYTES)
add_entries('events', log_name, caller, 'unsent', {{'more', offset, payload}})
wake_reader()
