-- Adds entries to a call's log, once, and wakes its reader. With no entries, it keeps the log alive.
-- The first write also claims the call, if nobody has.
--
-- KEYS[1]  the record that is named by the call's id
-- KEYS[2]  the record that has the call's claim
-- ARGV     call (its id), session (or ''), writer (the attempt's name), deadline (in ms), caller
--          delivery   'followed', 'sent' or 'unsent': see `LogUse` in execution/log.py
--          progress   the highest so far, or ''
--          kind, offset, payload   for each entry
-- Replies  {state, has_left}   the state is 'stored', 'wait' for the reader, or 'taken over' by another attempt
--          For a write without entries these follow: the newest offset, the highest progress, and the open
--          questions as payload, offset, payload, offset...
--
-- Includes: clock, logs, call_log
-- Constants: PREFIX, RECORD_MS, LOG_BYTES, ENTRY_OVERHEAD
local record = KEYS[2]
local session, writer, deadline, caller, delivery, progress = unpack(ARGV, 2, 7)

local owner, replay = unpack(redis.call('HMGET', record, 'owner', 'replay'))
if owner ~= writer then
  if owner or replay or record ~= own_record or now >= tonumber(deadline) then return {'taken over', 0} end
  redis.call('HSET', record, 'owner', writer, 'args', '')
end

local last_writer, written, read, reader, seen, has_left, reader_waits = unpack(redis.call(
  'HMGET', own_record, 'writer', 'written', 'read', 'reader', 'reader seen', 'left', 'reader waits'))
written, read = tonumber(written) or 0, tonumber(read) or 0
local has_news = last_writer ~= writer
if has_news then
  if last_writer then evict('results', result_name) end
  redis.call('HDEL', own_record, 'result from', 'ending')
  redis.call('HSET', own_record, 'writer', writer, 'record', record, 'session', session, 'caller', caller)
  redis.call('HSET', own_record, 'reader seen', now)
  redis.call('HSET', record, 'lease', now + RECORD_MS)
elseif delivery == 'followed' and now > seen + RECORD_MS then  -- the client has left unnoticed
  mark_left(writer, caller, 'seemingly')
  has_left = true
end
if has_left and delivery == 'followed' then delivery = 'unsent' end

local events, pieces, stored_before = {}, {}, written
for i = 8, #ARGV, 3 do
  local kind, offset, payload = ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2]
  -- The log's end is also the end of the claim that it made.
  if kind == 'abandon' or (kind == 'result' and delivery == 'followed') then redis.call('HSET', record, 'lease', 0) end
  if kind == 'answered' then
    redis.call('ZREMRANGEBYSCORE', questions, offset, offset)
  elseif kind == 'abandon' then
    redis.call('HSET', own_record, 'ending', kind)
    has_news = true
  elseif offset > stored_before then  -- or else this command is a resend
    local is_of_result = kind == 'piece' or kind == 'result'
    table.insert(is_of_result and pieces or events, {kind, offset, payload})
    if is_of_result then redis.call('HSETNX', own_record, 'result from', offset - #payload - ENTRY_OVERHEAD) end
    if kind == 'result' then redis.call('HSET', own_record, 'ending', kind) end
    if kind == 'question' then redis.call('ZADD', questions, offset, payload) end
    written, has_news = offset, true
  end
end

-- What has been read stays for a while, since the reader may die before the client has it.
local had_room = true
if #events > 0 then
  trim('events', events_name, caller, (delivery == 'followed' and read or written) - LOG_BYTES)
  had_room = add_entries('events', events_name, caller, delivery, events)
  if not had_room and delivery == 'followed' then trim('events', events_name, caller, read + 1) end
end
if #pieces > 0 and not add_entries('results', result_name, caller, delivery, pieces) then
  had_room = false
  if delivery == 'followed' then trim('results', result_name, caller, read + 1) else evict('results', result_name) end
end

if written > stored_before then redis.call('HSET', own_record, 'written', written, 'progress', progress) end
keep_until(own_record, now + RECORD_MS)
redis.call('PEXPIRE', PREFIX .. events_name, RECORD_MS)
redis.call('PEXPIRE', questions, RECORD_MS)
if has_news and reader_waits then
  redis.call('HDEL', own_record, 'reader waits')
  wake(reader)
end

-- A writer that is too far ahead, or is over its quota, waits until the reader has caught up.
if delivery == 'followed' and (written - read > LOG_BYTES or not had_room) then
  redis.call('HSET', own_record, 'writer waits', 1)
end
local must_wait = delivery == 'followed' and redis.call('HEXISTS', own_record, 'writer waits') == 1
local reply = {must_wait and 'wait' or 'stored', has_left and 1 or 0}
if #ARGV == 7 then
  reply[3], reply[4] = written, redis.call('HGET', own_record, 'progress') or ''
  reply[5] = redis.call('ZRANGE', questions, 0, -1, 'WITHSCORES')
end
return reply
