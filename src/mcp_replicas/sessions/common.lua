-- What the scripts about one session share. KEYS[1] is the session's hash, and ARGV[1] is its id.
local session, id = KEYS[1], ARGV[1]
local session_name = 'session:' .. id

local function log_name(stream) return 'log:' .. id .. ':' .. stream end

-- The requests to the client that are in a stream and have no answer yet, by offset. The log may lose them.
local function questions_name(stream) return 'questions:' .. id .. ':' .. stream end

-- The hash that names a stream's reader.
local function reader_key(stream) return stream == STANDALONE and session or PREFIX .. 'reader:' .. id .. ':' .. stream end

local function worker_of(name) return string.match(name, '^[^.]+') end

-- Whose quotas the session uses: those of the caller that began it. One that release 0.1 stored has only its owner.
local function session_caller()
  local _, caller = charge_of('sessions', session_name)
  return caller or redis.call('HGET', session, 'owner')
end

-- A worker that has left very many messages unread gets one more at most, on which it wakes all its readers.
local function wake(stream)
  local reader = redis.call('HGET', reader_key(stream), 'reader')
  if not reader then return end
  local worker = worker_of(reader)
  local inbox = inbox_of(worker)
  if redis.call('XLEN', inbox) < LOG_ENTRIES then return tell(worker, cjson.encode({'wake', id, reader})) end
  local newest = redis.call('XREVRANGE', inbox, '+', '-', 'COUNT', 1)[1]
  if newest[2][2] == WAKE_ALL then redis.call('XDEL', inbox, newest[1]) end
  tell(worker, WAKE_ALL)
end

-- The session has a field for each open question. It holds 'progress' or 'answer', by what the asker wants to hear of,
-- and once the question is in a stream, also that stream and its offset.
local function forget_question(question)
  local stream, offset = string.match(redis.call('HGET', session, 'question:' .. question) or '', ' (%S+) (%d+)$')
  if stream then redis.call('ZREMRANGEBYSCORE', PREFIX .. questions_name(stream), offset, offset) end
  redis.call('HDEL', session, 'question:' .. question)
end

local function question_charge(question) return session_name .. ' ' .. question end

local function close_question(question)
  forget_question(question)
  refund('questions', question_charge(question))
end
