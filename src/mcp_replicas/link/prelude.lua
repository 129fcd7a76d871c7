-- Put before every script, after the constants that `Link` derives from the settings.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Makes a key live until `deadline` at least.
local function keep(key, deadline)
  if redis.call('PEXPIREAT', key, deadline, 'NX') == 0 then redis.call('PEXPIREAT', key, deadline, 'GT') end
end

-- Takes `amount` from a budget for things that live `lifetime` ms. The budget is renewed each
-- lifetime, so the things of two periods can be alive together, and each period gets half.
local function afford(budget, amount, limit, lifetime)
  local key = PREFIX .. 'budget:' .. budget
  if tonumber(redis.call('GET', key) or 0) + amount > limit / 2 then return false end
  redis.call('INCRBY', key, amount)
  redis.call('PEXPIRE', key, lifetime, 'NX')
  return true
end

-- False if the link has sent this command before.
local function first_time(token)
  return redis.call('SET', PREFIX .. 'sent:' .. token, '', 'NX', 'PX', RECORD_MS)
end

local function is_alive(worker)
  return redis.call('EXISTS', PREFIX .. 'worker:' .. worker) == 1
end

-- A worker that seems dead may only be reconnecting, but a caller can also make one up.
local function tell(worker, message)
  if not is_alive(worker) and not afford('strays', #message + 4096, RECORD_BYTES / 8, RECORD_MS) then return end
  local inbox = PREFIX .. 'inbox:' .. worker
  redis.call('XADD', inbox, '*', 'm', message)
  redis.call('PEXPIRE', inbox, RECORD_MS)
end

local function broadcast(log, message)
  return redis.call('XADD', PREFIX .. log, 'MAXLEN', '~', 10000, '*', 'm', message)
end
