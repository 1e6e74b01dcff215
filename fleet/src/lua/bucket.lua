-- A bucket is its `deficit`: the ticks that it lacks of being full. It gains `per_micro` of them each
-- microsecond. With a `window` it instead gains its capacity at `resets`, which is nil while no
-- window is open. gcra.rs does the same sums.
local function capacity(bucket) return bucket.burst * bucket.per_token end

local function set_deficit(bucket, deficit)
    bucket.deficit = min(max(deficit, 0), MAX_DEFICIT)
    if bucket.window and bucket.deficit > 0 and not bucket.resets then
        bucket.opened, bucket.resets = now, now + bucket.window
    end
end

local function charge(bucket, ticks) set_deficit(bucket, bucket.deficit + ticks) end

local function refill(bucket, elapsed)
    if not bucket.window then return charge(bucket, -elapsed * bucket.per_micro) end
    if not bucket.resets or bucket.resets > now then return end
    local passed = floor((now - bucket.resets) / bucket.window) + 1
    if passed > ceil(bucket.deficit / capacity(bucket)) then
        -- A whole window went unused, so the next one opens at its first use.
        bucket.deficit, bucket.opened, bucket.resets = 0, nil, nil
    else
        bucket.resets = bucket.resets + passed * bucket.window
        bucket.opened = bucket.resets - bucket.window
        charge(bucket, -passed * capacity(bucket))
    end
end

local function resets_in(bucket) return bucket.resets and bucket.resets - now or 0 end

-- How long `ticks` take to come in.
local function time_for(bucket, ticks)
    if ticks <= 0 then return 0 end
    if not bucket.window then return ceil(ticks / bucket.per_micro) end
    return resets_in(bucket) + (ceil(ticks / capacity(bucket)) - (bucket.resets and 1 or 0)) * bucket.window
end

-- How long the bucket, if left alone, differs from a new one.
local function lifetime(bucket)
    return time_for(bucket, bucket.deficit + (bucket.resets and capacity(bucket) or 0))
end
