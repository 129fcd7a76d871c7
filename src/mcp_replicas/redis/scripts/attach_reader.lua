-- Makes a reader the only one of its stream. The earlier one is woken, finds that it has been replaced, and ends.
--
-- KEYS[1]  the session's hash
-- ARGV     id, stream, reader (its name)
-- Replies  {offset read so far, saved position} for the standalone stream, either of which may be nil; or else nil
--
-- Includes: session, readers
-- Constants: PREFIX, STANDALONE, RECORD_MS
local stream, reader = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 0 then return end
-- Anyone can make up the name of a call's stream, so nothing is stored for one that has no log.
if stream ~= STANDALONE and redis.call('EXISTS', PREFIX .. log_name(stream)) == 0 then return end
wake(stream)
redis.call('HSET', reader_key(stream), 'reader', reader)
-- The saved position stays until the reader's first read, in case this command has to be resent.
if stream == STANDALONE then return redis.call('HMGET', session, 'read', 'parked') end
redis.call('PEXPIRE', reader_key(stream), RECORD_MS)
