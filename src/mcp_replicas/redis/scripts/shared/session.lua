-- The names of what belongs to one session. The script's first key is the session's hash, and its first argument
-- is the session's id. A name is a key without PREFIX, and also names that key's charge.
--
-- The hash has these fields, beside the values of the session's Counters and Stores:
--   owner, handshake, level    who may use the session, its `initialize` request, and its log level
--   subscriptions              the URIs, as the keys of a JSON object
--   reader, written, read      the standalone stream's reader, its newest offset, and the offset read so far
--   parked                     the position among the changes that the last reader saved for the next
--   question:<id>, asker:<id>  an open request to the client: see server_requests.lua
--
-- Includes: charges
-- Constants: STANDALONE
local session, id = KEYS[1], ARGV[1]
local session_name = 'session:' .. id
local log_name = 'log:' .. id .. ':' .. STANDALONE  -- of its GET stream: see logs.lua

-- The caller that began the session, whose quotas it uses. A session that release 0.1 stored has only its owner.
local function session_caller()
  local _, caller = charge_of('sessions', session_name)
  return caller or redis.call('HGET', session, 'owner')
end
