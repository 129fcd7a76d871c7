-- A session's open requests to the client. The stored names call such a request a "question".
--
-- Each has a field in the session's hash. That holds 'progress' if the sender wants the client's progress as well
-- as its answer, and otherwise 'answer'. Once the request is in a stream, ' <stream> <offset>' follows.
--
-- Includes: session
-- Constants: PREFIX

local function request_field(request) return 'question:' .. request end
local function request_charge(request) return session_name .. ' ' .. request end

-- A sorted set of a stream's unanswered requests, by offset. It has them even after the log has dropped them.
local function unanswered_key(stream) return PREFIX .. 'questions:' .. id .. ':' .. stream end

-- After this, no reply to the request is accepted, and no reader sends it again. Its charge stays.
local function forget_request(request)
  local stream, offset = string.match(redis.call('HGET', session, request_field(request)) or '', ' (%S+) (%d+)$')
  if stream then redis.call('ZREMRANGEBYSCORE', unanswered_key(stream), offset, offset) end
  redis.call('HDEL', session, request_field(request))
end
