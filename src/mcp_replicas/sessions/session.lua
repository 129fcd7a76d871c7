-- Everything else about one session: ARGV is the operation, the session's id, and the operation's arguments.
local session, operation, id = KEYS[1], ARGV[1], ARGV[2]
local index = PREFIX .. 'sessions'
local run = {}

local function log_of(stream) return PREFIX .. 'log:' .. id .. ':' .. stream end

-- The hash that names a stream's reader.
local function desk_of(stream) return stream == STANDALONE and session or PREFIX .. 'reader:' .. id .. ':' .. stream end

local function wake(stream)
  local reader = redis.call('HGET', desk_of(stream), 'reader')
  if reader then tell(string.match(reader, '^[^.]+'), cjson.encode({'wake', id, reader})) end
end

local function append(stream, offset, kind, payload)
  local log, oldest = log_of(stream), string.format('%d', math.max(offset - LOG_BYTES, 0))
  -- An event that the link sent twice is refused here, since its id is not the newest.
  redis.pcall('XADD', log, 'MINID', oldest, string.format('%d-0', offset), kind, payload)
  redis.call('PEXPIRE', log, RECORD_MS)
  wake(stream)
end

local function fits(budget, payload) return afford(budget, #payload + ENTRY_OVERHEAD, RECORD_BYTES, RECORD_MS) end

local function subscriptions() return cjson.decode(redis.call('HGET', session, 'subscriptions') or '{}') end

function run.create(owner, handshake, idle_ms, max_sessions)
  if redis.call('ZCOUNT', index, now, '+inf') >= tonumber(max_sessions) and not redis.call('ZSCORE', index, id) then
    return false
  end
  redis.call('HSET', session, 'owner', owner, 'handshake', handshake)
  redis.call('PEXPIREAT', session, now + idle_ms)
  redis.call('ZADD', index, now + idle_ms, id)
  return true
end

function run.delete()
  redis.call('DEL', session, log_of(STANDALONE))
  redis.call('ZREM', index, id)
  broadcast('signals', cjson.encode({'end', id, ''}))
end

function run.set_log_level(level) redis.call('HSET', session, 'level', level) end

function run.set_subscribed(uri, subscribed, most)
  local uris, count = subscriptions(), 0
  uris[uri] = subscribed == '1' or nil
  for _ in pairs(uris) do count = count + 1 end
  if count > tonumber(most) then return 'full' end
  redis.call('HSET', session, 'subscriptions', cjson.encode(uris))
  wake(STANDALONE)
end

function run.post(token, payload)
  if not first_time(token) then return end
  local offset = redis.call('HINCRBY', session, 'written', #payload + ENTRY_OVERHEAD)
  if fits('needed-events', payload) then append(STANDALONE, offset, 'more', payload) else wake(STANDALONE) end
end

function run.log(stream, offset, kind, payload, is_spare)
  if not fits(is_spare == '1' and 'events' or 'needed-events', payload) then
    kind, payload = is_spare == '1' and kind or 'last', ''
  end
  append(stream, offset, kind, payload)
end

function run.attach(stream, reader)
  wake(stream)
  local desk = desk_of(stream)
  local place = redis.call('HMGET', desk, 'read', 'parked')
  redis.call('HSET', desk, 'reader', reader)
  redis.call('HDEL', desk, 'parked')
  if desk ~= session then redis.call('PEXPIRE', desk, RECORD_MS) end
  return place
end

function run.read(stream, reader, after)
  local desk, log = desk_of(stream), log_of(stream)
  if redis.call('HGET', desk, 'reader') ~= reader then return false end
  local events = redis.call('XRANGE', log, '(' .. after .. '-0', '+')
  if desk == session then
    local written, read, uris = unpack(redis.call('HMGET', session, 'written', 'read', 'subscriptions'))
    if written ~= read then redis.call('HSET', session, 'read', written) end
    return {events, 0, 0, uris or '{}', written or 0}
  end
  redis.call('PEXPIRE', desk, RECORD_MS)
  local newest = events[#events] or redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  local finished = newest and newest[2][1] == 'last'
  local tended = newest and is_alive(string.match(stream, '^[^.]+'))
  return {events, finished and 1 or 0, tended and 0 or 1, '{}', 0}
end

function run.park(reader, position)
  if redis.call('HGET', session, 'reader') == reader then redis.call('HSET', session, 'parked', position) end
end

if operation ~= 'create' and redis.call('EXISTS', session) == 0 then return false end
return run[operation](unpack(ARGV, 3))
