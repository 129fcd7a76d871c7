-- A session takes one slot of MAX_SESSIONS for each SESSION_BYTES of its handshake and subscriptions.
--
-- Includes: clock, shares, charges
-- Constants: PREFIX, SESSION_BYTES

local function slots_for(bytes) return math.ceil(bytes / SESSION_BYTES) end

local function has_slots(caller, slots, max_sessions)
  local held, total = held_by('sessions', caller)
  -- Sessions that release 0.1 stored have no charge, and take one slot each.
  local uncharged = redis.call('ZCOUNT', PREFIX .. 'sessions', now, '+inf') - redis.call('HLEN', amounts_of('sessions'))
  return has_room(held, total + math.max(uncharged, 0), slots, tonumber(max_sessions))
end
