-- Saves the standalone stream's position among the changes for its next reader, unless that one has come already.
--
-- KEYS[1]  the session's hash
-- ARGV     reader (its name), position
-- Replies  nil
local session, reader, position = KEYS[1], unpack(ARGV)

if redis.call('HGET', session, 'reader') == reader then redis.call('HSET', session, 'parked', position) end
