-- The readers of a session's streams. A reader is an open GET response on some worker, and a stream has one at most.
--
-- Includes: workers, messages, session
-- Constants: PREFIX, STANDALONE, BROADCAST_ENTRIES, WAKE_ALL

-- The hash whose field 'reader' names the stream's reader.
local function reader_key(stream) return stream == STANDALONE and session or PREFIX .. 'reader:' .. id .. ':' .. stream end

-- Tells the stream's reader to read again. A full inbox gets one message more at most, which wakes all its readers.
local function wake(stream)
  local reader = redis.call('HGET', reader_key(stream), 'reader')
  if not reader then return end
  local worker = worker_of(reader)
  local inbox = inbox_of(worker)
  if redis.call('XLEN', inbox) < BROADCAST_ENTRIES then return send_to(worker, cjson.encode({'wake', id, reader})) end
  local newest_id, fields = unpack(redis.call('XREVRANGE', inbox, '+', '-', 'COUNT', 1)[1])
  if fields[2] == WAKE_ALL then redis.call('XDEL', inbox, newest_id) end
  send_to(worker, WAKE_ALL)
end
