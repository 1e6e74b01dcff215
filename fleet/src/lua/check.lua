-- One check of a FleetRateLimiter. It replies with its decision and the bucket's level.
local key, receipt = KEYS[1], KEYS[2]
local bucket = {
    per_micro = tonumber(ARGV[1]), per_token = tonumber(ARGV[2]), burst = tonumber(ARGV[3]),
    window = ARGV[4] ~= '0' and tonumber(ARGV[4]) or nil, deficit = 0,
}
local cost, receipt_millis = tonumber(ARGV[5]), ARGV[6]

local stored = redis.call('MGET', key, receipt)
local stepped_back = false
if stored[1] then
    local format, was, at, old_per_token, left = string.match(stored[1], '^(%d+) (%d+) (%d+) (%d+) ?(%d*)$')
    if not is_readable(format) then return { 'format', string.match(stored[1], '^%d+') or '' } end
    local elapsed = max(now - at, 0)
    stepped_back = now < tonumber(at)
    if bucket.window then bucket.resets = now - elapsed + min(tonumber(left) or bucket.window, bucket.window) end
    bucket.deficit = convert(tonumber(was), tonumber(old_per_token), bucket.per_token)
    refill(bucket, elapsed)
end

local function store()
    local value = string.format('%.0f %.0f %s', bucket.deficit, now, ARGV[2])
    value = bucket.window and string.format('%d %s %.0f', WINDOW_FORMAT, value, resets_in(bucket))
        or string.format('%d %s', FORMAT, value)
    local millis = time_to_live(lifetime(bucket))
    -- A full server refuses only a script's first write, and never this one. So a flood of new keys
    -- does not stop those that are stored from being charged.
    if stored[1] then redis.call('PEXPIRE', key, millis) end
    redis.call('SET', key, value, 'PX', millis)
end

local function reply(decision) return { decision, bucket.deficit, resets_in(bucket) } end

-- With a receipt, this very request has passed before and its reply was lost.
if stored[2] or cost == 0 then return reply('passed') end

-- A cost above the burst needs only a full bucket, and leaves a debt.
if bucket.deficit + min(cost, bucket.burst) * bucket.per_token > capacity(bucket) then
    -- Or the bucket would not fill until the clock had caught up.
    if stepped_back then store() end
    return reply('refused')
end

charge(bucket, cost * bucket.per_token)
store()
redis.call('SET', receipt, FORMAT, 'PX', receipt_millis)
return reply('passed')
