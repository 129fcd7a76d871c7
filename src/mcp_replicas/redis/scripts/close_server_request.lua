-- Ends a request to the client, and gives back what it and its answer held, even if the session has ended.
--
-- KEYS[1]  the session's hash
-- ARGV     id, request (its id), worker (that has waited for it)
-- Replies  nil
--
-- Includes: charges, server_requests
local request, worker = unpack(ARGV, 2)

if (asker_of(request) or worker) ~= worker then return end  -- a replay has taken the question over
forget_request(request)
refund('questions', request_charge(request))
refund('answers', 'answer:' .. request)
