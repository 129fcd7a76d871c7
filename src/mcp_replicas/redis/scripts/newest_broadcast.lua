-- Finds the position from which a worker starts to follow a stream. An empty stream is given an empty message.
--
-- KEYS[1]  a stream that all workers follow
-- Replies  the id of its newest entry
--
-- Includes: messages
local newest = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
return newest and newest[1] or broadcast(KEYS[1], '')
