-- Reads one value of a Counter or a Store. The script's first key and first argument say which.
--
-- A value is a key of its own, and `field` is then ''. Or it is a field of its session's hash, so that it ends with
-- the session. Such a field has its expiry, if any, in a second field, `expiry:<field>`.
--
-- Includes: clock
-- Constants: BULK_BYTES
local key, field = KEYS[1], ARGV[1]

local function erase()
  if field == '' then redis.call('DEL', key) else redis.call('HDEL', key, field, 'expiry:' .. field) end
end

local function read()
  if field == '' then return redis.call('GET', key) end
  local value, expiry = unpack(redis.call('HMGET', key, field, 'expiry:' .. field))
  if not expiry or now < tonumber(expiry) then return value end
  erase()
  return false
end

-- The value, or only its size if it is large. The worker then asks for it again, on the pipeline for large replies.
local function read_if_small()
  local size = field == '' and redis.call('STRLEN', key) or redis.call('HSTRLEN', key, field)
  return size > BULK_BYTES and size or read()
end
