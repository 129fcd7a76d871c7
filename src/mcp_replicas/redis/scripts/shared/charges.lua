-- Quotas for things that grow, shrink and end at no fixed time, such as sessions and logs. Each thing has a charge:
-- an amount that counts against one caller. `Shares` in quota.py does the same in memory.
--
-- A charge's name starts with the key of the thing, without PREFIX. Redis expires that key without telling anyone, so
-- each charge has a time at which `review_charges` looks whether the key is still there.
--
-- Includes: clock, shares
-- Constants: PREFIX, RECORD_MS
local ALL = '*'

local function amounts_of(quota) return PREFIX .. 'charges:' .. quota end  -- a hash: name -> '<amount> <caller>'
local function sums_of(quota) return PREFIX .. 'held:' .. quota end  -- a hash: caller, or ALL -> sum of amounts
local function reviews_of(quota) return PREFIX .. 'reviews:' .. quota end  -- names, sorted by the time of their review
-- The names of a caller's logs, sorted by the rank that logs.lua gives them.
local function evictions_of(quota, caller) return PREFIX .. 'evictions:' .. quota .. ':' .. caller end

-- The amount and the caller, or 0 and nil.
local function charge_of(quota, name)
  local amount, caller = string.match(redis.call('HGET', amounts_of(quota), name) or '', '^(%d+) (.*)$')
  return tonumber(amount) or 0, caller
end

-- What `caller` holds, and what all hold.
local function held_by(quota, caller)
  local sums = redis.call('HMGET', sums_of(quota), caller, ALL)
  return tonumber(sums[1]) or 0, tonumber(sums[2]) or 0
end

local function add_to_sums(quota, caller, amount)
  for _, field in ipairs({caller, ALL}) do
    if redis.call('HINCRBY', sums_of(quota), field, amount) <= 0 then redis.call('HDEL', sums_of(quota), field) end
  end
end

-- The three keys of a quota expire together, after its last review.
local function review_at(quota, name, time)
  redis.call('ZADD', reviews_of(quota), time, name)
  local expiry = math.max(time + RECORD_MS, redis.call('PEXPIRETIME', reviews_of(quota)))
  for _, key in ipairs({amounts_of(quota), sums_of(quota), reviews_of(quota)}) do redis.call('PEXPIREAT', key, expiry) end
end

-- Adds `amount`, which may be negative, to a charge. A new one is first reviewed after `lifetime` ms.
local function charge(quota, name, caller, amount, lifetime)
  local before, first_caller = charge_of(quota, name)
  caller = first_caller or caller
  amount = math.max(amount, -before)
  if amount == 0 then return end
  redis.call('HSET', amounts_of(quota), name, string.format('%d ', before + amount) .. caller)
  add_to_sums(quota, caller, amount)
  if not first_caller or redis.call('PTTL', sums_of(quota)) == -1 then review_at(quota, name, now + lifetime) end
end

local function refund(quota, name)
  local amount, caller = charge_of(quota, name)
  redis.call('ZREM', reviews_of(quota), name)
  if not caller then return end
  redis.call('HDEL', amounts_of(quota), name)
  redis.call('ZREM', evictions_of(quota, caller), name)
  add_to_sums(quota, caller, 0 - amount)  -- `-amount` could be '-0', which Redis refuses
end

local function can_charge(quota, caller, amount, limit)
  local held, total = held_by(quota, caller)
  return has_room(held, total, amount, limit)
end

-- Refunds the charges of things that have expired. Returns whether more are due.
local function review_charges(quota)
  local most = 500  -- Redis serves nobody else meanwhile
  local due = redis.call('ZRANGE', reviews_of(quota), '-inf', now, 'BYSCORE', 'LIMIT', 0, most)
  for _, name in ipairs(due) do
    local expiry = redis.call('PEXPIRETIME', PREFIX .. string.match(name, '^%S+'))
    if expiry > 0 then review_at(quota, name, math.max(expiry, now) + 1) else refund(quota, name) end
  end
  return #due == most
end
