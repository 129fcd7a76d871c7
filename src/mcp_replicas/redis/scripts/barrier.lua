-- Makes a write for a WAIT to wait for. durability.py sends both at the end of a batch.
--
-- KEYS[1]  a key that nothing reads
-- ARGV     last_write   a stream whose newest id shows how far a node's data goes; given only with Sentinels
-- Replies  OK
local barrier, last_write = KEYS[1], ARGV[1]

-- It is not among KEYS, and its error is ignored: an outside Redis may forbid the key, and has no use for it.
if last_write then redis.pcall('XADD', last_write, 'MAXLEN', 1, '*', '', '') end
return redis.call('SET', barrier, '', 'PX', 60000)
