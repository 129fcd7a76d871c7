-- Gives a stream's reader all that the stream has after an offset.
--
-- KEYS[1]  the session's hash
-- ARGV     id, stream, reader (its name), after (the offset)
-- Replies  nil if the session has ended or the stream has another reader, or else a list of
--            state          'open', 'finished' (the result is in the log) or 'orphaned' (no log, or a dead worker)
--            events         as XRANGE gives them
--            requests       the unanswered requests to the client: payload, offset, payload, offset...
--            subscriptions  as a JSON object, and only for the standalone stream
--            written        its newest offset, likewise
--
-- Includes: clock, workers, charges, session, readers, server_requests
-- Constants: PREFIX, STANDALONE, RECORD_MS
local stream, reader, after = unpack(ARGV, 2)
local key, name = reader_key(stream), log_name(stream)
local log = PREFIX .. name

if redis.call('EXISTS', session) == 0 or (redis.call('HGET', key, 'reader') or reader) ~= reader then return end
local events = redis.call('XRANGE', log, '(' .. after .. '-0', '+')
local requests = redis.call('ZRANGE', unanswered_key(stream), '(' .. after, '+inf', 'BYSCORE', 'WITHSCORES')
if stream == STANDALONE then
  local written, read, uris = unpack(redis.call('HMGET', session, 'written', 'read', 'subscriptions'))
  if written ~= read then redis.call('HSET', session, 'read', written) end
  redis.call('HDEL', session, 'parked')
  return {'open', events, requests, uris or '{}', written or 0}
end

if redis.call('EXISTS', log) == 0 then return {'orphaned', events, {}} end
redis.call('HSETNX', key, 'reader', reader)  -- the client may have come back before the log was begun
redis.call('PEXPIRE', key, RECORD_MS)
local newest = events[#events] or redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
if newest and newest[2][1] == 'last' then
  for _, quota in ipairs({'events', 'results'}) do  -- the client now has it all, so the log ranks as delivered
    redis.call('ZADD', evictions_of(quota, session_caller()), 'XX', now, name)
  end
  return {'finished', events, requests}
end
return {is_alive(worker_of(stream)) and 'open' or 'orphaned', events, requests}
