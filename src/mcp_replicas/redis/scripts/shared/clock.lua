-- `now` is Redis's time in ms. Scripts judge every deadline by it, since the replicas' clocks may disagree.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Makes a key live until `deadline` at least.
local function keep_until(key, deadline)
  if redis.call('PEXPIREAT', key, deadline, 'NX') == 0 then redis.call('PEXPIREAT', key, deadline, 'GT') end
end
