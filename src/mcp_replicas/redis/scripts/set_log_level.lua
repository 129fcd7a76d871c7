-- Sets a session's log level, unless the session has ended.
--
-- KEYS[1]  the session's hash
-- ARGV     level
-- Replies  nil
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'level', ARGV[1]) end
