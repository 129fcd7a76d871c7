-- Notes a request to the client before it is sent, so that any worker will accept the client's replies to it.
--
-- KEYS[1]  the session's hash
-- ARGV     id, request (its id), size (in bytes), wanted ('progress', or only the 'answer')
-- Replies  nil, or 'no room' in the caller's share of RECORD_BYTES
--
-- Includes: charges, session, server_requests
-- Constants: RECORD_MS, RECORD_BYTES, LOG_OVERHEAD
local request, size, wanted = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 0 or redis.call('HEXISTS', session, request_field(request)) == 1 then return end
local caller, amount = session_caller(), size + LOG_OVERHEAD
if not can_charge('questions', caller, amount, RECORD_BYTES) then return 'no room' end
redis.call('HSET', session, request_field(request), wanted)
charge('questions', request_charge(request), caller, amount, RECORD_MS)
