-- Makes a reader the only one of a session's GET stream. The earlier one is woken, finds that it has been replaced,
-- and ends.
--
-- KEYS[1]  the session's hash
-- ARGV     id, reader (its name)
-- Replies  {offset read so far, saved position}, either of which may be nil; or nil if the session has ended
--
-- Includes: session, readers
local reader = ARGV[2]

if redis.call('EXISTS', session) == 0 then return end
wake_reader()
redis.call('HSET', session, 'reader', reader)
-- The saved position stays until the reader's first read, in case this command has to be resent.
return redis.call('HMGET', session, 'read', 'parked')
