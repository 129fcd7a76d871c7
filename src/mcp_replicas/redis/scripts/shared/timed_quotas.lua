-- Quotas for things that live a fixed time, such as idempotency keys. charges.lua is for things that do not.
--
-- A quota's use is counted in one hash for all callers and in one for each caller. Each field counts what was made
-- in one period. A period is forgotten once everything made in it has expired, so nothing needs to be given back.
--
-- Includes: clock, shares
-- Constants: PREFIX
local PERIODS = 16  -- in one lifetime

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
local function add_to_quota(quota, caller, amount, period)
  for _, key in ipairs({quota_keys(quota, caller)}) do
    if redis.call('HINCRBY', key, period, amount) == amount then keep_until(key, period) end
  end
end

-- Takes `amount` for `lifetime` ms if the caller has room, and returns whether it had.
local function take_quota(quota, caller, amount, limit, lifetime)
  local all, own = quota_keys(quota, caller)
  if not has_room(quota_used(own), quota_used(all), amount, limit) then return false end
  add_to_quota(quota, caller, amount, current_period(lifetime))
  return true
end
