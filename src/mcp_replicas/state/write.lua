-- Checks for a repeat, writes, and records the write and the reads that came before it, in one step.
-- Returns the result, or {why not, detail}.
local record = KEYS[2]
local _, write, deadline, replay, operation, value, ttl, expected, caller, reads = unpack(ARGV)

local earlier, allowed_replay = unpack(redis.call('HMGET', record, write, 'replay'))
if earlier then return {'repeat', earlier} end
if now >= tonumber(deadline) then return {'late'} end
if (allowed_replay or '') ~= replay then return {'superseded'} end
if field ~= '' and redis.call('EXISTS', key) == 0 then return {'no session'} end

-- The write comes first: a full Redis judges a script by its first write, so it refuses all but a delete.
local verb, result = string.sub(operation, 1, 3), ''
if verb == 'add' then
  local amount = string.sub(operation, 5)
  result = field == '' and redis.call('INCRBY', key, amount) or redis.call('HINCRBY', key, field, amount)
  result = math.abs(result) < 2 ^ 53 and string.format('%d', result) or read()  -- Lua's numbers are floats
elseif verb == 'set' then
  put(value, ttl)
elseif verb == 'del' then
  result = read() and '1' or ''
  erase()
else
  local current = read()
  if expected ~= (current and redis.sha1hex(current) or '') then return {'changed', read_if_small()} end
  put(value, ttl)
  result = redis.sha1hex(value)
end

redis.call('HSET', record, write, operation .. '=' .. result)
if reads then keep_value('reads', caller, record, 'reads ' .. redis.call('HINCRBY', record, 'reads', 1), reads) end
keep(record, deadline)
return result
