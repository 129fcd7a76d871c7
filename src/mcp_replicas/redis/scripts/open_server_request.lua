-- Notes a request to the client before it is sent, so that any worker will accept the client's replies to it.
-- A replay that asks what an earlier attempt has asked gets that question or its answer, so the client is asked once.
--
-- KEYS[1]  the session's hash
-- ARGV     id, request (its id), size (in bytes), wanted ('progress', or only the 'answer')
--          worker, record, step   for a call that may be replayed: who asks, and the question's name in its record
-- Replies  {'opened'}
--          {'no room'}             in the caller's share of RECORD_BYTES
--          {'asked', request}      an earlier attempt's question is still open; ask again with its id to take it over
--          {'answered', message}   as deliver_reply.lua was given it
--
-- Includes: clock, charges, session, server_requests
-- Constants: RECORD_MS, RECORD_BYTES, LOG_OVERHEAD
local request, size, wanted, worker, record, step = unpack(ARGV, 2)

local function is_open(question) return redis.call('HEXISTS', session, request_field(question)) == 1 end

if redis.call('EXISTS', session) == 0 then return {'opened'} end
local earlier = record and redis.call('HGET', record, step)
if earlier then
  local answer = redis.call('HGET', record, 'answer ' .. earlier)
  if answer and answer ~= '' then return {'answered', answer} end
  if earlier ~= request and is_open(earlier) then return {'asked', earlier} end
end

if not is_open(request) then
  local caller, amount = session_caller(), size + LOG_OVERHEAD
  if not can_charge('questions', caller, amount, RECORD_BYTES) then return {'no room'} end
  redis.call('HSET', session, request_field(request), wanted)
  charge('questions', request_charge(request), caller, amount, RECORD_MS)
end
if record then
  redis.call('HSET', session, asker_field(request), worker .. ' ' .. record)
  redis.call('HSET', record, step, request)
  keep_until(record, now + RECORD_MS)
end
return {'opened'}
