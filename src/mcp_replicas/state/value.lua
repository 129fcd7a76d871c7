-- A value is a key of its own, or a field of its session's hash, so that it dies with the session.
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

-- The value, or only its size if it is large.
local function read_if_small()
  local size = field == '' and redis.call('STRLEN', key) or redis.call('HSTRLEN', key, field)
  return size > BULK_BYTES and size or read()
end

-- Frees some of a session's expired values, which nobody may ever read again.
local function sweep()
  local sample = redis.call('HRANDFIELD', key, 8)
  for _, name in ipairs(sample) do
    local other = string.match(name, '^expiry:(.*)')
    if other and other ~= field and tonumber(redis.call('HGET', key, name)) <= now then
      redis.call('HDEL', key, name, other)
    end
  end
end

-- `ttl` is milliseconds, 'keep' or 'none'.
local function put(value, ttl)
  if field ~= '' then
    redis.call('HSET', key, field, value)
    if ttl == 'none' then redis.call('HDEL', key, 'expiry:' .. field) end
    if tonumber(ttl) then
      sweep()
      redis.call('HSET', key, 'expiry:' .. field, now + ttl)
    end
  elseif ttl == 'keep' then redis.call('SET', key, value, 'KEEPTTL')
  elseif ttl == 'none' then redis.call('SET', key, value)
  else redis.call('SET', key, value, 'PX', ttl) end
end
