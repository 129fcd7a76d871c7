-- Ends a request to the client, and gives back what it and its answer held, even if the session has ended.
--
-- KEYS[1]  the session's hash
-- ARGV     id, request (its id)
-- Replies  nil
--
-- Includes: charges, server_requests
local request = ARGV[2]

forget_request(request)
refund('questions', request_charge(request))
refund('answers', 'answer:' .. request)
