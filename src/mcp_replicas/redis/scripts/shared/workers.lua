-- Which worker has a thing, and whether that worker is alive.
--
-- Constants: PREFIX

-- Attempts, readers, call streams and requests to the client are all named `<worker>.<more>`.
local function worker_of(name) return string.match(name, '^[^.]+') end

-- A live worker renews this key every second, with announce.lua.
local function is_alive(worker) return redis.call('EXISTS', PREFIX .. 'worker:' .. worker) == 1 end
