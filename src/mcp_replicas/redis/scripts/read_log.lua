-- Gives the reader of a session's GET stream all that the stream has after an offset.
--
-- KEYS[1]  the session's hash
-- ARGV     id, reader (its name), after (the offset)
-- Replies  nil if the session has ended or the stream has another reader, or else a list of
--            events         as XRANGE gives them
--            requests       the unanswered requests to the client: payload, offset, payload, offset...
--            subscriptions  as a JSON object
--            written        the newest offset
--
-- Includes: session, server_requests
-- Constants: PREFIX
local reader, after = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 0 or (redis.call('HGET', session, 'reader') or reader) ~= reader then return end
local events = redis.call('XRANGE', PREFIX .. log_name, '(' .. after .. '-0', '+')
local requests = redis.call('ZRANGE', unanswered, '(' .. after, '+inf', 'BYSCORE', 'WITHSCORES')
local written, read, uris = unpack(redis.call('HMGET', session, 'written', 'read', 'subscriptions'))
if written ~= read then redis.call('HSET', session, 'read', written) end
redis.call('HDEL', session, 'parked')
return {events, requests, uris or '{}', written or 0}
