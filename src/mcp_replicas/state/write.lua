-- Checks for a repeat and writes, in one step. Returns the result, or {why not, detail}.
local record = KEYS[2]
local _, write, deadline, operation, value, ttl, expected = unpack(ARGV)

local earlier = redis.call('HGET', record, write)
if earlier then return {'repeat', earlier} end
if now >= tonumber(deadline) then return {'late'} end
if field ~= '' and redis.call('EXISTS', key) == 0 then return {'no session'} end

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
  if expected ~= (current and redis.sha1hex(current) or '') then return {'changed', current} end
  put(value, ttl)
  local kept = #value <= 40 or #value <= RESULT_BYTES and afford('values', #value, RECORD_BYTES, RECORD_MS)
  result = redis.sha1hex(value) .. (kept and value or '')
end

redis.call('HSET', record, write, operation .. '=' .. result)
keep(record, deadline)
return verb == 'upd' and string.sub(result, 1, 40) or result
