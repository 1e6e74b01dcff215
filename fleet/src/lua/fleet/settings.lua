-- Settings. `settings` are those in force, and `declared` those that the fleet was started with, both
-- as packed by a member. A revision is the time of a deliberate change, and the latest one wins.
local MAX_RETIRED = 20

local function bucket_named(name, among)
    for _, bucket in ipairs(among or state.buckets) do
        if bucket.name == name then return bucket end
    end
end

local function is_same_quota(one, other)
    return one.name == other.name and one.per_micro == other.per_micro and one.per_token == other.per_token
        and one.burst == other.burst and one.window == other.window
end

local function recall(bucket)
    for index, retired in ipairs(state.retired) do
        if is_same_quota(retired, bucket) then return table.remove(state.retired, index) end
    end
end

-- From one fixed window to another, what was `spent` carries over, though a lower limit makes no new
-- debt. What is then left out is the `excess`, which counts again if the limit is raised in that window.
local function carry_spent(old, bucket, spent, debt)
    if old.excess and old.excess_in == old.opened then spent = spent + old.excess * bucket.per_token end
    local deficit = min(spent, capacity(bucket) + debt)
    if spent > deficit then
        bucket.excess, bucket.excess_in = ceil((spent - deficit) / bucket.per_token), old.opened
    end
    return deficit
end

-- A new bucket goes on from the one that had its name, and from what was spent under its very quota.
local function inherit(bucket)
    local own = recall(bucket)
    local old = bucket_named(bucket.name) or own or bucket_named(bucket.name, state.retired)
    if not old then return set_deficit(bucket, bucket.starts_empty and capacity(bucket) or 0) end
    local phase = own or old
    if bucket.window and phase.resets then
        bucket.opened, bucket.resets = phase.opened, min(phase.resets, now + bucket.window)
    end
    -- It keeps the old one's tokens, or its debt, as far as they fit.
    local spent = convert(old.deficit, old.per_token, bucket.per_token)
    local deficit = spent + (bucket.burst - old.burst) * bucket.per_token
    if bucket.window and old.window then
        deficit = carry_spent(old, bucket, spent, max(deficit - capacity(bucket), 0))
    elseif request.key then
        -- As in a lone pool, what a key has spent carries over, so that an upgrade takes effect at once.
        deficit = min(spent, max(deficit, capacity(bucket)))
    end
    set_deficit(bucket, own and max(own.deficit, min(spent, deficit)) or deficit)
end

-- A bucket that goes is retired: it refills out of sight, in case its quota comes back. So is one
-- that is replaced by a `visitor`, who did not ask to change anything.
local function adopt(packed, revision, visitor)
    local new = cmsgpack.unpack(packed)
    for _, bucket in ipairs(new.buckets) do inherit(bucket) end
    for _, old in ipairs(state.buckets) do
        local heir = bucket_named(old.name, new.buckets)
        if lifetime(old) > 0 and (not heir or visitor and not is_same_quota(old, heir)) then
            table.insert(state.retired, 1, old)
            state.retired[MAX_RETIRED + 1] = nil
        end
    end
    state.limit, state.buckets, state.revision, state.level = new.limit, new.buckets, revision, nil
    settings = packed
    redis.call('HSET', HASH, 'settings', settings)
    redis.call('DEL', TOKEN_LINE)
    if state.members > 0 then notify() end
end

local function next_revision() return max(now, state.revision + 1, request.revision + 1) end

local function all_terms()
    local terms = {}
    for index, bucket in ipairs(state.buckets) do terms[index] = bucket.terms end
    return terms
end

local function declare(packed)
    declared = packed
    redis.call('HSET', HASH, 'declared', declared)
end

-- Starts the fleet afresh on a newcomer's settings. Their terms are for the newcomer to state.
local function restart(packed, visitor)
    if settings ~= packed then adopt(packed, next_revision(), visitor) end
    for _, bucket in ipairs(state.buckets) do bucket.terms = nil end
    declare(packed)
end

local function clear_shelf()
    state.has_shelved = nil
    redis.call('HDEL', HASH, 'shelved')
end

-- A live change outlasts an empty fleet, for whoever joins with the settings that it was made to.
-- While a visitor with others runs the fleet, the change waits on a shelf.
local function join_empty_fleet(packed)
    local is_changed = settings ~= declared
    if is_changed and packed == declared then return end
    local shelved = state.has_shelved and cmsgpack.unpack(redis.call('HGET', HASH, 'shelved'))
    if shelved and packed == shelved.declared then
        clear_shelf()
        adopt(shelved.settings, next_revision(), true)
        for index, bucket in ipairs(state.buckets) do bucket.terms = shelved.terms[index] end
        return declare(packed)
    end
    if is_changed and packed ~= settings then
        state.has_shelved = true
        local change = { declared = declared, settings = settings, terms = all_terms() }
        redis.call('HSET', HASH, 'shelved', cmsgpack.pack(change))
    end
    restart(packed, true)
end
