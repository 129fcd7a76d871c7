-- Redis itself removes an old log. This gives back the quota that it held.
--
-- KEYS[1]  the reviews of the events' charges
-- Replies  1 if it must be run again, or else nil
--
-- Includes: charges
local has_more = redis.call('EXISTS', KEYS[1]) == 1 and review_charges('events')
return review_charges('results') or has_more
