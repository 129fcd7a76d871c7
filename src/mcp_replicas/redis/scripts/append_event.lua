-- Adds an event to the log of one of a session's streams, once, and wakes the stream's reader.
--
-- A call's result counts against the quota 'results', and every other event against 'events'. A caller that has no
-- room loses its own oldest logs. If that is not enough, the event is dropped. `MemoryLogs` does the same in memory.
--
-- KEYS[1]  the session's hash
-- ARGV     id, command_id, stream
--          offset    of the event's end; '' for the standalone stream, which has many writers, so Redis counts it
--          kind      'last' for a call's result, or else 'more'
--          payload
--          delivery  'delivered' if the client was also sent the event directly, or else 'undelivered'
--          request   the payload's id if it is a request to the client, or else ''
-- Replies  nil
--
-- Includes: clock, shares, charges, messages, session, readers, server_requests
-- Constants: PREFIX, STANDALONE, RECORD_MS, RECORD_BYTES, LOG_BYTES, LOG_OVERHEAD, ENTRY_OVERHEAD
local command_id, stream, offset, kind, payload, delivery, request = unpack(ARGV, 2)

if redis.call('EXISTS', session) == 0 or not is_first_send('streams', command_id) then return end
offset = tonumber(offset) or redis.call('HINCRBY', session, 'written', #payload + ENTRY_OVERHEAD)
local name, caller = log_name(stream), session_caller()
local log, entry_id = PREFIX .. name, string.format('%d-0', offset)
local quota = kind == 'last' and 'results' or 'events'
-- A caller's logs are evicted in the order of their ranks: the delivered ones first, and of those the oldest.
local rank = delivery == 'delivered' and now or now + RECORD_MS

-- Frees what a log holds of this event's quota. A call's log that loses its events keeps its result, if it has one.
local function evict(victim)
  if quota == 'results' or string.match(victim, '[^:]*$') == STANDALONE then
    redis.call('DEL', PREFIX .. victim, PREFIX .. 'reader' .. string.sub(victim, #'log' + 1))
    refund('results', victim)
  else
    redis.call('XTRIM', PREFIX .. victim, 'MAXLEN', charge_of('results', victim) > 0 and 1 or 0)
  end
  refund('events', victim)
end

-- Evicts the caller's own logs, up to this event's rank, until it has room for `amount`. Returns whether it has.
local function make_room(amount)
  while true do
    local held, total = held_by(quota, caller)
    if has_room(held, total, amount, RECORD_BYTES) then return true end
    if not has_room(0, total - held, amount, RECORD_BYTES) then return false end
    local victim = redis.call('ZRANGE', evictions_of(quota, caller), '-inf', rank, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if not victim then return false end
    redis.call('ZREM', evictions_of(quota, caller), victim)
    evict(victim)
  end
end

-- The logs of running calls are few, so a call's log is charged for its overhead only when the call ends.
local function amount_to_charge()
  local has_overhead = kind == 'last' or (stream == STANDALONE and redis.call('EXISTS', log) == 0)
  return #payload + ENTRY_OVERHEAD + (has_overhead and LOG_OVERHEAD or 0)
end

-- An open request to the client is also kept outside the log, the first time that it is sent.
local wanted = request ~= '' and redis.call('HGET', session, request_field(request))
if wanted and not string.find(wanted, ' ') then
  redis.call('HSET', session, request_field(request), string.format('%s %s %d', wanted, stream, offset))
  redis.call('ZADD', unanswered_key(stream), offset, payload)
  keep_until(unanswered_key(stream), redis.call('PEXPIRETIME', session))
end

-- A log keeps the newest LOG_BYTES of its stream.
if offset > LOG_BYTES then
  local oldest, freed = string.format('%d-0', offset - LOG_BYTES), 0
  for _, entry in ipairs(redis.call('XRANGE', log, '-', '(' .. oldest)) do
    freed = freed + #entry[2][2] + ENTRY_OVERHEAD
  end
  redis.call('XTRIM', log, 'MINID', oldest)
  charge('events', name, caller, 0 - freed, RECORD_MS)
end

if make_room(amount_to_charge()) then
  local amount = amount_to_charge()  -- again, since making room may have evicted this log itself
  redis.call('XADD', log, entry_id, kind, payload)
  charge(quota, name, caller, amount, RECORD_MS)
  redis.call('ZADD', evictions_of(quota, caller), 'GT', rank, name)
  redis.call('PEXPIRE', evictions_of(quota, caller), RECORD_MS)
elseif kind == 'last' then  -- the reader will find no log, and so learn that the result is lost
  wake(stream)
  return evict(name)
elseif stream ~= STANDALONE and redis.call('EXISTS', log) == 0 then
  redis.call('XADD', log, 'MAXLEN', 0, entry_id, kind, '')  -- an empty log shows that the call runs
end
redis.call('PEXPIRE', log, RECORD_MS)
redis.call('PEXPIRE', unanswered_key(stream), RECORD_MS, 'GT')
wake(stream)
