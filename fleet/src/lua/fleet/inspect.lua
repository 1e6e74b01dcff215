-- What the script tells of the fleet and its server. Nothing here writes.
local MAX_LISTED = 10000

local function levels()
    local all = {}
    for index, bucket in ipairs(state.buckets) do
        all[index] = { deficit = bucket.deficit, resets_in = resets_in(bucket), opened = bucket.opened or 0 }
    end
    return all
end

local function describe()
    local listed, after_now = {}, string.format('(%.0f', now)
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', LEASES, after_now, '+inf', 'LIMIT', 0, MAX_LISTED)) do
        local m = member(id)
        listed[#listed + 1] = m and {
            id = id, label = m.label or '', held = m.held, wanted = m.want + m.pinned,
            waits_for_tokens = m.claim ~= nil, last_call = now - m.called, lease_left = m.expires - now,
        } or nil
    end
    return {
        revision = state.revision, terms = all_terms(), levels = levels(), members = listed,
        pause = max(state.paused_until - now, 0), is_changed = settings ~= declared,
    }
end

-- Every key of ours has an expiry, so any policy but `noeviction` can drop it. A user may be denied INFO.
local function eviction_policy()
    local info = redis.pcall('INFO', 'memory')
    if type(info) ~= 'string' or string.find(info, '\nmaxmemory:0\r', 1, true) then return end
    local policy = string.match(info, 'maxmemory_policy:([%w-]+)')
    return policy ~= 'noeviction' and policy or nil
end
