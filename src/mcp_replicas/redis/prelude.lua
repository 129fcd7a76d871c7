-- Put before every script, after the constants that `Link` derives from the settings.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Makes a key live until `deadline` at least.
local function keep(key, deadline)
  if redis.call('PEXPIREAT', key, deadline, 'NX') == 0 then redis.call('PEXPIREAT', key, deadline, 'GT') end
end

-- How callers share a limit: the rule of quota.py.
local function has_room(held, total, amount, limit)
  return total + amount <= limit and held < SHARE * (limit - total)
end

-- A quota limits things that live `lifetime` ms. Its use is counted in a hash for all callers and in one for each,
-- by the period in which a thing was made. A period is forgotten once everything made in it has expired.
local PERIODS = 16

local function quota_keys(quota, caller) return PREFIX .. 'quota:' .. quota, PREFIX .. 'quota:' .. quota .. ':' .. caller end

-- A period is named by the time at which it is forgotten.
local function current_period(lifetime)
  local length = math.ceil(lifetime / PERIODS)
  return string.format('%d', now - now % length + length + lifetime)
end

local function quota_used(key)
  local periods, used = redis.call('HGETALL', key), 0
  for i = 1, #periods, 2 do
    if tonumber(periods[i]) > now then used = used + periods[i + 1] else redis.call('HDEL', key, periods[i]) end
  end
  return used
end

-- A negative amount gives back what was taken in that period.
local function charge_quota(quota, caller, amount, period)
  for _, key in ipairs({quota_keys(quota, caller)}) do
    if redis.call('HINCRBY', key, period, amount) == amount then keep(key, period) end
  end
end

-- Whether `caller` had room for `amount`. It is given back by itself after `lifetime`.
local function take_quota(quota, caller, amount, limit, lifetime)
  local all, own = quota_keys(quota, caller)
  if not has_room(quota_used(own), quota_used(all), amount, limit) then return false end
  charge_quota(quota, caller, amount, current_period(lifetime))
  return true
end

local function is_alive(worker)
  return redis.call('EXISTS', PREFIX .. 'worker:' .. worker) == 1
end
