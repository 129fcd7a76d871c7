-- Passes a client's answer, or its progress, to the worker that asked. Without a message, only says whether it would.
local kind, question, message, token = unpack(ARGV, 2)
local worker = worker_of(question)
local wanted = redis.call('HGET', session, 'question:' .. question)
-- A worker of release 0.1 keeps no record of its questions.
local is_unrecorded = redis.call('GET', PREFIX .. 'worker:' .. worker) == '' and redis.call('EXISTS', session) == 1
local is_awaited = wanted and (kind == 'answer' or string.match(wanted, '^%S+') == 'progress')
if not (is_awaited or is_unrecorded) then return 'unasked' end
if not message then return 'awaited' end

local caller, size = session_caller(), #message + ENTRY_OVERHEAD
if kind == 'answer' and is_awaited then
  -- Each question takes one answer, so small ones need no limit. The asker gives the charge back on reading it.
  if size > SMALL_ANSWER_BYTES and not can_charge('answers', caller, size, RECORD_BYTES) then return 'no room' end
  tell(worker, message)
  forget_question(question)
  charge('answers', 'answer:' .. question, caller, size, 2 * RECORD_MS)
elseif is_first_send('streams', token) then
  if not take_quota('replies', caller, size, RECORD_BYTES / 8, RECORD_MS) then return 'no room' end
  tell(worker, message)
end
return 'awaited'
