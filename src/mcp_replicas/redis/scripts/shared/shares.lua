-- How callers share a limit. This is the rule that quota.py explains and applies in memory.
--
-- Constants: SHARE

-- Whether a caller that holds `held` may take `amount` more, when all callers together hold `total`.
local function has_room(held, total, amount, limit)
  return total + amount <= limit and held < SHARE * (limit - total)
end
