-- Reads a value of a Counter or a Store.
--
-- KEYS[1]  the value's key, or its session's hash
-- ARGV     field   in that hash, or ''
--          size    'any', or 'small' to get only the size of a large value
-- Replies  the value, its size as an integer, or nil if there is none
--
-- Includes: value
local size = ARGV[2]

if size == 'any' then return read() end
return read_if_small()
