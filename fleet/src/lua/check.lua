-- One check of a FleetRateLimiter. It replies with its decision and the bucket's deficit.
local bucket, receipt = KEYS[1], KEYS[2]
local per_micro, per_token = tonumber(ARGV[1]), tonumber(ARGV[2])
local burst, cost, receipt_millis = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]

local stored = redis.call('MGET', bucket, receipt)
local deficit, stepped_back = 0, false
if stored[1] then
    local format, was, at, old_per_token = string.match(stored[1], '^(%d+) (%d+) (%d+) (%d+)$')
    if tonumber(format) ~= FORMAT then return { 'format', string.match(stored[1], '^%d+') or '' } end
    local elapsed = now - at
    stepped_back = elapsed < 0
    deficit = convert(tonumber(was), tonumber(old_per_token), per_token)
    deficit = max(deficit - max(elapsed, 0) * per_micro, 0)
end

local function store()
    local value = string.format('%d %.0f %.0f %s', FORMAT, deficit, now, ARGV[2])
    redis.call('SET', bucket, value, 'PX', time_to_live(deficit / per_micro))
end

-- With a receipt, this very request has passed before and its reply was lost.
if stored[2] or cost == 0 then return { 'passed', deficit } end

-- A cost above the burst needs only a full bucket, and leaves a debt.
if deficit + min(cost, burst) * per_token > burst * per_token then
    -- Or the bucket would not fill until the clock had caught up.
    if stepped_back then store() end
    return { 'refused', deficit }
end

deficit = deficit + cost * per_token
store()
redis.call('SET', receipt, FORMAT, 'PX', receipt_millis)
return { 'passed', deficit }
