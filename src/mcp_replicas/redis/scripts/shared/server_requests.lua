-- A session's open requests to the client. The stored names call such a request a "question".
--
-- Each has a field in the session's hash. That holds 'progress' if the sender wants the client's progress as well
-- as its answer, and otherwise 'answer'. Once the request is in the GET stream, ' <offset>' follows.
-- A question of a call that may be replayed has a second field, '<worker> <record>': who waits for the answer now, and
-- where the answer is kept for a replay.
--
-- Includes: session
-- Constants: PREFIX, STANDALONE

local function request_field(request) return 'question:' .. request end
local function asker_field(request) return 'asker:' .. request end
local function request_charge(request) return session_name .. ' ' .. request end

-- A sorted set of the GET stream's unanswered requests, by offset. It has them even after the log has dropped them.
local unanswered = PREFIX .. 'questions:' .. id .. ':' .. STANDALONE

-- The worker and the record, or nil.
local function asker_of(request)
  return string.match(redis.call('HGET', session, asker_field(request)) or '', '^(%S+) (.*)$')
end

-- After this, no reply to the request is accepted, and no reader sends it again. Its charge stays.
local function forget_request(request)
  local offset = string.match(redis.call('HGET', session, request_field(request)) or '', ' (%d+)$')
  if offset then redis.call('ZREMRANGEBYSCORE', unanswered, offset, offset) end
  redis.call('HDEL', session, request_field(request), asker_field(request))
end
