-- Writes to the streams that workers follow. mailbox.py reads them, and puts its constants before this file.

-- False if the link has sent this command before. The commands of one `series` must all take the same lane. They
-- then arrive in order, so one number for each worker tells them from repeats, however many there are.
local function is_first_send(series, token)
  local sender, number = string.match(token, '^(.*)%.(%d+)$')
  local key = PREFIX .. 'sent:' .. sender .. ':' .. series
  if tonumber(redis.call('GET', key) or -1) >= tonumber(number) then return false end
  redis.call('SET', key, number, 'PX', RECORD_MS)
  return true
end

local function inbox_of(worker) return PREFIX .. 'inbox:' .. worker end

-- A worker that seems dead may only be reconnecting, so it gets the message too. A message that it leaves unread is
-- gone after twice RECORD_MS at the latest.
local function tell(worker, message)
  local inbox = inbox_of(worker)
  redis.call('XADD', inbox, 'MINID', string.format('%d', now - RECORD_MS), '*', 'm', message)
  redis.call('PEXPIRE', inbox, RECORD_MS)
end

-- A log is trimmed by the number of its entries. A large message is preceded by empty ones, which readers skip, so
-- that this limits its bytes too.
local function broadcast(log, message)
  local function add(text) return redis.call('XADD', PREFIX .. log, 'MAXLEN', '~', LOG_ENTRIES, '*', 'm', text) end
  for _ = 1, math.floor(#message / LOG_ENTRY_BYTES) do add('') end
  return add(message)
end
