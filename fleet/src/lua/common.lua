-- Lua has only doubles, which hold whole numbers exactly up to 2^53. Times are below 2^52 and a
-- bucket's deficit is at most 2^52 (see gcra.rs), so their sums are exact. So is the floor or the
-- ceiling of a quotient of such numbers.
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
-- A key has the second format only if it holds a fixed window, so that version 0.1 can share the rest.
local FORMAT, WINDOW_FORMAT = 1, 2
local MAX_DEFICIT = 2 ^ 52

-- Redis 7.0 brought this constant, and sharded channels.
if not redis.REDIS_VERSION_NUM then return { 'too old' } end

local function is_readable(format) return tonumber(format) == FORMAT or tonumber(format) == WINDOW_FORMAT end

-- A key's time to live in milliseconds. The server may count it from before this script read the
-- clock, hence the margin.
local function time_to_live(micros)
    return string.format('%.0f', ceil(micros / 1000) + 100)
end

-- The same missing tokens in ticks of another size, rounded against the caller.
local function convert(deficit, old_per_token, per_token)
    if old_per_token == per_token then return deficit end
    local whole = floor(deficit / old_per_token)
    local part = deficit - whole * old_per_token
    if part > 0 then part = min(floor(part / old_per_token * per_token) + 2, per_token) end
    return min(whole * per_token + part, MAX_DEFICIT)
end
