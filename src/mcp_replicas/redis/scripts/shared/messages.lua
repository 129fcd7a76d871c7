-- Sends messages between workers, through the Redis streams that subscriber.py follows.
--
-- Includes: clock
-- Constants: PREFIX, RECORD_MS, BROADCAST_ENTRIES
local BROADCAST_ENTRY_BYTES = 2304  -- room for a notification about the longest URI that a session may subscribe to

-- False if this command is a resend of one that has run. `command_id` is `<sender>.<rising number>`. The commands of
-- one `series` must all take the same pipeline. They then arrive in order, so the highest number so far is enough.
local function is_first_send(series, command_id)
  local sender, number = string.match(command_id, '^(.*)%.(%d+)$')
  local key = PREFIX .. 'sent:' .. sender .. ':' .. series
  if tonumber(redis.call('GET', key) or -1) >= tonumber(number) then return false end
  redis.call('SET', key, number, 'PX', RECORD_MS)
  return true
end

local function inbox_of(worker) return PREFIX .. 'inbox:' .. worker end

-- A worker that seems dead may only be reconnecting, so it gets the message too. A message that it leaves unread is
-- gone after twice RECORD_MS at the latest.
local function send_to(worker, message)
  local inbox = inbox_of(worker)
  redis.call('XADD', inbox, 'MINID', string.format('%d', now - RECORD_MS), '*', 'm', message)
  redis.call('PEXPIRE', inbox, RECORD_MS)
end

-- Adds to a stream that all workers follow, and returns the entry's id. Redis trims it by the number of entries.
-- So that this limits its bytes too, a large message is preceded by empty ones, which readers skip.
local function broadcast(key, message)
  local function add(text) return redis.call('XADD', key, 'MAXLEN', '~', BROADCAST_ENTRIES, '*', 'm', text) end
  for _ = 1, math.floor(#message / BROADCAST_ENTRY_BYTES) do add('') end
  return add(message)
end
