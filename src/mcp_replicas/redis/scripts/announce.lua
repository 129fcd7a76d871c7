-- Shows that a worker is alive. This is a script only so that a full Redis accepts it.
--
-- KEYS[1]  the worker's presence key
-- ARGV     the key's lifetime, in ms
-- Replies  OK

-- Workers of release 0.1 leave the value empty. deliver_reply.lua tells them from newer ones by that.
return redis.call('SET', KEYS[1], '2', 'PX', ARGV[1])
