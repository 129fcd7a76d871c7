-- Keeps a result, or a batch of reads, in a call's record, within the caller's share of RECORD_BYTES.
--
-- A retry comes soon or never. So a caller that has used its share loses its oldest values, not its newest. To find
-- those, each caller has a ledger: a list of its kept values, oldest first, each as [period, size, record, field].
--
-- Includes: clock, shares, timed_quotas
-- Constants: PREFIX, KEY_MS, RECORD_MS, RECORD_BYTES
local ALWAYS_KEPT_BYTES = 512

-- How long a record lives, and the prefix of its quotas. Those of idempotency keys live longer, so they count apart.
local function lifetime_of(record)
  local keyed = PREFIX .. 'call:key:'
  if string.sub(record, 1, #keyed) == keyed then return KEY_MS, 'keyed-' end
  return RECORD_MS, ''
end

local function oldest_in(ledger)
  local entry = redis.call('LINDEX', ledger, 0)
  if entry then return unpack(cjson.decode(entry)) end
end

local function has_expired(period) return period and tonumber(period) <= now end

-- Drops the caller's oldest values until `size` fits, and returns whether the new value may be kept. A caller that
-- is far over its share stops at twice `size`: that bounds the work, and it still gives back more than it takes.
local function drop_oldest_values(quota, caller, ledger, size)
  local all, own = quota_keys(quota, caller)
  local held, total, freed = quota_used(own), quota_used(all), 0
  while not has_room(held - freed, total - freed, size, RECORD_BYTES) do
    local period, old_size, record, field = oldest_in(ledger)
    if not period or freed >= 2 * size then return freed >= size end
    redis.call('LPOP', ledger)
    if not has_expired(period) then
      if redis.call('HEXISTS', record, field) == 1 then redis.call('HSET', record, field, '') end
      add_to_quota(quota, caller, -old_size, period)
      freed = freed + old_size
    end
  end
  return true
end

-- Sets the record's field to `value`, or to '' if there is no room. `kind` is 'results' or 'reads'.
local function keep_value(kind, caller, record, field, value)
  if #value > ALWAYS_KEPT_BYTES then
    local lifetime, keyed = lifetime_of(record)
    local quota, size = keyed .. kind, #value + #field
    local ledger, period = PREFIX .. 'kept:' .. quota .. ':' .. caller, current_period(lifetime)
    for _ = 1, 2 do  -- each call adds one entry and removes up to two, so expired entries cannot pile up
      if has_expired(oldest_in(ledger)) then redis.call('LPOP', ledger) end
    end
    if drop_oldest_values(quota, caller, ledger, size) then
      add_to_quota(quota, caller, size, period)
      redis.call('RPUSH', ledger, cjson.encode({period, size, record, field}))
      keep_until(ledger, period)
    else
      value = ''
    end
  end
  redis.call('HSET', record, field, value)
end
