-- Adds to a log within its caller's share of RECORD_BYTES. `MemoryLogs` does the same in memory.
--
-- A log is a Redis stream. Its name is its key without PREFIX. An entry's id is `<offset>-0`, and its one field is
-- named by the entry's kind. A caller that has no room loses its own logs, those of the lowest rank first.
--
-- Includes: clock, shares, charges
-- Constants: PREFIX, RECORD_MS, RECORD_BYTES, LOG_OVERHEAD, ENTRY_OVERHEAD
local RANK = {
  sent = now,  -- the client has been sent all of it
  unsent = now + RECORD_MS,  -- the client may come back for it
  followed = now + 3 * RECORD_MS,  -- the client is waiting for it, so it is not evicted until it has been read
}

local function id_at(offset) return string.format('%d-0', offset) end

local function evict(quota, name)
  redis.call('DEL', PREFIX .. name)
  refund(quota, name)
end

-- Evicts the caller's logs, up to `rank`, until it has room for `amount`. Returns whether it has.
-- It evicts nothing in vain, unless the amount `is_needed` and so goes in anyway.
local function make_room(quota, caller, amount, rank, is_needed)
  while true do
    local held, total = held_by(quota, caller)
    if has_room(held, total, amount, RECORD_BYTES) then return true end
    if not is_needed and not has_room(0, total - held, amount, RECORD_BYTES) then return false end
    local victim = redis.call('ZRANGE', evictions_of(quota, caller), '-inf', rank, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if not victim then return false end
    redis.call('ZREM', evictions_of(quota, caller), victim)
    evict(quota, victim)
  end
end

-- Drops the entries that end before `offset`.
local function trim(quota, name, caller, offset)
  if offset <= 0 then return end
  local freed = 0
  for _, entry in ipairs(redis.call('XRANGE', PREFIX .. name, '-', '(' .. id_at(offset))) do
    freed = freed + #entry[2][2] + ENTRY_OVERHEAD
  end
  if freed == 0 then return end
  redis.call('XTRIM', PREFIX .. name, 'MINID', id_at(offset))
  charge(quota, name, caller, 0 - freed, RECORD_MS)
end

-- Each entry is {kind, offset, payload}, and `delivery` is a key of RANK. Returns whether the caller had room.
-- If it had none, the entries are dropped, unless they are followed.
local function add_entries(quota, name, caller, delivery, entries)
  local log, amount = PREFIX .. name, 0
  for _, entry in ipairs(entries) do amount = amount + #entry[3] + ENTRY_OVERHEAD end
  local highest_rank = delivery == 'unsent' and RANK.unsent or RANK.sent
  local had_room = make_room(quota, caller, amount + LOG_OVERHEAD, highest_rank, delivery == 'followed')
  if not had_room and delivery ~= 'followed' then return false end
  if redis.call('EXISTS', log) == 0 then amount = amount + LOG_OVERHEAD end
  for _, entry in ipairs(entries) do redis.call('XADD', log, id_at(entry[2]), entry[1], entry[3]) end
  redis.call('PEXPIRE', log, RECORD_MS)
  charge(quota, name, caller, amount, RECORD_MS)
  redis.call('ZADD', evictions_of(quota, caller), RANK[delivery], name)
  redis.call('PEXPIRE', evictions_of(quota, caller), RECORD_MS)
  return had_room
end
