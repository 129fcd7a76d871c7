-- Sends a message to all workers, once.
--
-- KEYS[1]  a stream that all workers follow
-- ARGV     series, command_id   by which `is_first_send` knows a resend
--          message
-- Replies  nil
--
-- Includes: messages
local series, command_id, message = unpack(ARGV)

if is_first_send(series, command_id) then broadcast(KEYS[1], message) end
