-- Notes that the client has left a call's response, and tells the call's writer.
--
-- KEYS[1]  the record that is named by the call's id
-- ARGV     call (its id), since (when the leg that saw this was sent, in ms)
--          certainty   'surely', or 'seemingly' if only the leg's connection has closed; a later leg then undoes it
-- Replies  nil
--
-- Includes: clock, call_log
-- Constants: RECORD_MS
local since, certainty = unpack(ARGV, 2)
local writer, caller, last_since = unpack(redis.call('HMGET', own_record, 'writer', 'caller', 'reader since'))

if last_since and tonumber(last_since) > tonumber(since) then return end  -- nginx has gone on to another leg
mark_left(writer, caller, certainty)
keep_until(own_record, now + RECORD_MS)
