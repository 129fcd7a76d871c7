-- Checks for a repeat, records the reads that came before, and writes, in one step.
-- Returns the result, or {why not, detail}. After `caller` come the reads, as names and entries in turn.
local record = KEYS[2]
local _, write, deadline, replay, operation, value, ttl, expected, caller = unpack(ARGV, 1, 9)

local earlier, allowed_replay = unpack(redis.call('HMGET', record, write, 'replay'))
if earlier then return {'repeat', earlier} end
if now >= tonumber(deadline) then return {'late'} end
if (allowed_replay or '') ~= replay then return {'superseded'} end
if field ~= '' and redis.call('EXISTS', key) == 0 then return {'no session'} end

for i = 10, #ARGV, 2 do
  -- A full Redis refuses only a script that has not written yet, and would not refuse a quota's clean-up.
  redis.call('HSET', record, ARGV[i], '')
  keep_value('reads', caller, record, ARGV[i], ARGV[i + 1])
end
if caller then keep(record, deadline) end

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
keep(record, deadline)
return result
