-- The reader of a session's GET stream, which is an open response on some worker. A session has one at most.
--
-- Includes: workers, messages, session
-- Constants: BROADCAST_ENTRIES, WAKE_ALL

-- Tells the reader to read again. A full inbox gets one message more at most, which wakes all its readers.
local function wake_reader()
  local reader = redis.call('HGET', session, 'reader')
  if not reader then return end
  local worker = worker_of(reader)
  local inbox = inbox_of(worker)
  if redis.call('XLEN', inbox) < BROADCAST_ENTRIES then return send_to(worker, cjson.encode({'wake', id, reader})) end
  local newest_id, fields = unpack(redis.call('XREVRANGE', inbox, '+', '-', 'COUNT', 1)[1])
  if fields[2] == WAKE_ALL then redis.call('XDEL', inbox, newest_id) end
  send_to(worker, WAKE_ALL)
end
