-- Begins, changes and ends a session's record. ARGV[2] is the operation, and the rest are its arguments.
local index = PREFIX .. 'sessions'
local run = {}

-- As `weight_of` in session.py.
local function weight_of(bytes) return math.ceil(bytes / SESSION_BYTES) end

local function has_room_for(weight, caller, max_sessions)
  local held, total = held_by('sessions', caller)
  -- Sessions that release 0.1 stored have no charge, and count once each.
  local uncharged = redis.call('ZCOUNT', index, now, '+inf') - redis.call('HLEN', amounts_of('sessions'))
  return has_room(held, total + math.max(uncharged, 0), weight, tonumber(max_sessions))
end

function run.create(owner, caller, handshake, idle_ms, max_sessions)
  if redis.call('EXISTS', session) == 1 then return true end  -- the link has sent this before
  local weight = weight_of(#handshake)
  if not has_room_for(weight, caller, max_sessions) then return false end
  redis.call('HSET', session, 'owner', owner, 'handshake', handshake)
  redis.call('PEXPIREAT', session, now + idle_ms)
  redis.call('ZADD', index, now + idle_ms, id)
  charge('sessions', session_name, caller, weight, tonumber(idle_ms))
  return true
end

function run.delete()
  for _, field in ipairs(redis.call('HKEYS', session)) do
    local question = string.match(field, '^question:(.*)')
    if question then close_question(question) end
  end
  redis.call('DEL', session, PREFIX .. log_name(STANDALONE), PREFIX .. questions_name(STANDALONE))
  redis.call('ZREM', index, id)
  refund('sessions', session_name)
  refund('events', log_name(STANDALONE))
  broadcast('signals', cjson.encode({'end', id, ''}))
end

function run.set_log_level(level) redis.call('HSET', session, 'level', level) end

function run.set_subscribed(uri, subscribed, most, max_sessions)
  local uris, count = cjson.decode(redis.call('HGET', session, 'subscriptions') or '{}'), 0
  local is_new = subscribed == '1' and not uris[uri]
  uris[uri] = subscribed == '1' or nil
  for _ in pairs(uris) do count = count + 1 end
  if count > tonumber(most) then return 'too many' end
  local encoded, caller = cjson.encode(uris), session_caller()
  local growth = weight_of(redis.call('HSTRLEN', session, 'handshake') + #encoded) - charge_of('sessions', session_name)
  if is_new and growth > 0 and not has_room_for(growth, caller, max_sessions) then return 'no room' end
  redis.call('HSET', session, 'subscriptions', encoded)
  charge('sessions', session_name, caller, growth, redis.call('PTTL', session))
  wake(STANDALONE)
end

if ARGV[2] ~= 'create' and redis.call('EXISTS', session) == 0 then return false end
return run[ARGV[2]](unpack(ARGV, 3))
