-- The logs of a session's streams, their readers, and the questions in them. ARGV[2] is the operation, and the rest
-- are its arguments. `Sessions` in session.py says what each one does.
local run = {}

local function entry_id(offset) return string.format('%d-0', offset) end
local function size_of(payload) return #payload + ENTRY_OVERHEAD end

-- Only a call's log has a last event, and that is charged to 'results'. So evicting events leaves it.
local function evict(quota, name)
  local log = PREFIX .. name
  if quota == 'results' or string.match(name, '[^:]*$') == STANDALONE then
    redis.call('DEL', log, PREFIX .. 'reader' .. string.sub(name, #'log' + 1))
    refund('results', name)
  else
    redis.call('XTRIM', log, 'MAXLEN', charge_of('results', name) > 0 and 1 or 0)
  end
  refund('events', name)
end

-- A caller's logs are evicted in the order of this rank: first those that it was also sent directly, oldest first.
local function rank_of(is_spare) return is_spare and now or now + RECORD_MS end

-- Evicts the caller's own logs, up to `rank`, until it has room for `amount`. Returns whether it has.
local function make_room(quota, caller, amount, rank)
  while true do
    local held, total = held_by(quota, caller)
    if has_room(held, total, amount, RECORD_BYTES) then return true end
    if not has_room(0, total - held, amount, RECORD_BYTES) then return false end
    local evictions = evictions_of(quota, caller)
    local name = redis.call('ZRANGE', evictions, '-inf', rank, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if not name then return false end
    redis.call('ZREM', evictions, name)
    evict(quota, name)
  end
end

local function charge_log(quota, name, caller, amount, rank)
  charge(quota, name, caller, amount, RECORD_MS)
  redis.call('ZADD', evictions_of(quota, caller), 'GT', rank, name)
  redis.call('PEXPIRE', evictions_of(quota, caller), RECORD_MS)
end

-- Keeps the newest LOG_BYTES of a stream that has reached `offset`.
local function trim(name, offset)
  if offset <= LOG_BYTES then return end
  local oldest, freed = entry_id(offset - LOG_BYTES), 0
  for _, entry in ipairs(redis.call('XRANGE', PREFIX .. name, '-', '(' .. oldest)) do
    freed = freed + size_of(entry[2][2])
  end
  redis.call('XTRIM', PREFIX .. name, 'MINID', oldest)
  charge('events', name, session_caller(), 0 - freed, RECORD_MS)
end

local function keep_question(question, stream, offset, payload)
  local wanted = redis.call('HGET', session, 'question:' .. question)
  if not wanted or string.find(wanted, ' ') then return end
  redis.call('HSET', session, 'question:' .. question, string.format('%s %s %d', wanted, stream, offset))
  redis.call('ZADD', PREFIX .. questions_name(stream), offset, payload)
  keep(PREFIX .. questions_name(stream), redis.call('PEXPIRETIME', session))
end

local function append(stream, offset, kind, payload, is_spare, question)
  local name, caller, rank = log_name(stream), session_caller(), rank_of(is_spare)
  local log = PREFIX .. name
  if question ~= '' then keep_question(question, stream, offset, payload) end
  trim(name, offset)
  -- The logs of running calls are few, so a call's log is charged for its key only when the call ends.
  local function amount()
    local is_new = stream == STANDALONE and redis.call('EXISTS', log) == 0
    return size_of(payload) + ((kind == 'last' or is_new) and LOG_OVERHEAD or 0)
  end
  local quota = kind == 'last' and 'results' or 'events'
  if make_room(quota, caller, amount(), rank) then
    local taken = amount()  -- making room may have evicted this log itself
    redis.call('XADD', log, entry_id(offset), kind, payload)
    charge_log(quota, name, caller, taken, rank)
  elseif kind == 'last' then
    wake(stream)
    return evict('results', name)
  elseif stream ~= STANDALONE and redis.call('EXISTS', log) == 0 then
    redis.call('XADD', log, 'MAXLEN', 0, entry_id(offset), kind, '')  -- an empty log shows that the call runs
  end
  redis.call('PEXPIRE', log, RECORD_MS)
  redis.call('PEXPIRE', PREFIX .. questions_name(stream), RECORD_MS, 'GT')
  wake(stream)
end

function run.post(token, payload, question)
  if not is_first_send('streams', token) then return end
  append(STANDALONE, redis.call('HINCRBY', session, 'written', size_of(payload)), 'more', payload, false, question)
end

function run.log(token, stream, offset, kind, payload, is_spare, question)
  if is_first_send('streams', token) then append(stream, tonumber(offset), kind, payload, is_spare == '1', question) end
end

function run.open_question(question, size, wanted)
  if redis.call('HEXISTS', session, 'question:' .. question) == 1 then return end
  local caller, amount = session_caller(), size + LOG_OVERHEAD
  if not can_charge('questions', caller, amount, RECORD_BYTES) then return 'no room' end
  redis.call('HSET', session, 'question:' .. question, wanted)
  charge('questions', question_charge(question), caller, amount, RECORD_MS)
end

function run.close_question(question)
  close_question(question)
  refund('answers', 'answer:' .. question)
end

-- A call's stream that has no log gets no record of its reader, since anyone can make up the name of a stream.
-- `parked` stays until the reader's first `read`, in case the link has to send this again.
function run.attach(stream, reader)
  local key = reader_key(stream)
  if key ~= session and redis.call('EXISTS', PREFIX .. log_name(stream)) == 0 then return {} end
  wake(stream)
  redis.call('HSET', key, 'reader', reader)
  if key == session then return redis.call('HMGET', session, 'read', 'parked') end
  redis.call('PEXPIRE', key, RECORD_MS)
  return {}
end

function run.read(stream, reader, after)
  local key, name = reader_key(stream), log_name(stream)
  local log = PREFIX .. name
  if (redis.call('HGET', key, 'reader') or reader) ~= reader then return false end
  local events = redis.call('XRANGE', log, '(' .. after .. '-0', '+')
  local questions = redis.call('ZRANGE', PREFIX .. questions_name(stream), '(' .. after, '+inf', 'BYSCORE', 'WITHSCORES')
  if key == session then
    local written, read, uris = unpack(redis.call('HMGET', session, 'written', 'read', 'subscriptions'))
    if written ~= read then redis.call('HSET', session, 'read', written) end
    redis.call('HDEL', session, 'parked')
    return {events, questions, 0, 0, uris or '{}', written or 0}
  end
  if redis.call('EXISTS', log) == 0 then return {events, {}, 0, 1, '{}', 0} end
  redis.call('HSETNX', key, 'reader', reader)  -- the client may have come back before the log was begun
  redis.call('PEXPIRE', key, RECORD_MS)
  local newest = events[#events] or redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  local is_finished = newest and newest[2][1] == 'last'
  if is_finished then  -- the client now has all of it
    for _, quota in ipairs({'events', 'results'}) do
      redis.call('ZADD', evictions_of(quota, session_caller()), 'XX', rank_of(true), name)
    end
  end
  return {events, questions, is_finished and 1 or 0, is_alive(worker_of(stream)) and 0 or 1, '{}', 0}
end

function run.park(reader, position)
  if redis.call('HGET', session, 'reader') == reader then redis.call('HSET', session, 'parked', position) end
end

if ARGV[2] ~= 'close_question' and redis.call('EXISTS', session) == 0 then return false end
return run[ARGV[2]](unpack(ARGV, 3))
