-- A fleet's keys: reading, writing and expiry. docs/fleet-server.md describes the format.
local HASH, LEASES, SLOT_LINE, TOKEN_LINE, RECLAIMABLE = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local NOTICES = HASH .. ':notices'
local KEEP_CHANGES = 30 * 24 * 3600 * 1000000

local request = cmsgpack.unpack(ARGV[1])
local stored = redis.call('HMGET', HASH, 'format', 'state', 'settings', 'declared')
if stored[1] and not is_readable(stored[1]) then return { 'format', stored[1] } end
local state, settings, declared = stored[2] and cmsgpack.unpack(stored[2]), stored[3], stored[4]

-- Without the leases, as after an eviction, a dead member's slots would never come back.
if state and state.members > 0 and redis.call('EXISTS', LEASES) == 0 then state = nil end

if state then
    -- If the server's clock steps back, the fleet's time goes on from where it was.
    state.skew = max(state.skew, state.time - now)
    now = now + state.skew
    -- Version 0.1 did not write these.
    state.retired, state.lifted = state.retired or {}, state.lifted or 0
    for _, buckets in ipairs({ state.buckets, state.retired }) do
        for _, bucket in ipairs(buckets) do refill(bucket, now - state.time) end
    end
end

local members, written, created = {}, {}, {}

local function member(id)
    if members[id] == nil then
        local packed = redis.call('HGET', HASH, 'member:' .. id)
        members[id] = packed and cmsgpack.unpack(packed)
    end
    return members[id]
end

local function insert(set, score, id)
    if redis.call('ZADD', set, score, id) == 1 then created[set] = true end
end

-- A notice only saves a wait for the next poll, so a user who may not publish still works.
local function notify(id)
    if not request.key then return redis.pcall('SPUBLISH', id and NOTICES .. ':' .. id or NOTICES, '') end
    -- A process hears of all its keys on one channel, which no shard can own. An id begins with its process's.
    local channel = request.key.channel
    redis.pcall('PUBLISH', id and channel .. ':' .. string.match(id, '^[^.]*') or channel, HASH)
end

local function create()
    redis.call('DEL', unpack(KEYS))
    state = {
        epoch = now, time = now, skew = 0, expires = 0, revision = 0, paused_until = 0, lifted = 0,
        members = 0, limit = 0, held = 0, pinned = 0, wanted = 0, wants = {}, tickets = 0,
        missing = 0, missing_until = 0, buckets = {}, retired = {}, virtual_time = 0,
    }
end

local function save()
    -- What `recover` has counted outlasts the members that told of it, since others may yet return.
    local needed, format = max(now, state.paused_until, state.missing_until), FORMAT
    for index = #state.retired, 1, -1 do
        if lifetime(state.retired[index]) == 0 then table.remove(state.retired, index) end
    end
    for _, buckets in ipairs({ state.buckets, state.retired }) do
        for _, bucket in ipairs(buckets) do
            needed = max(needed, now + lifetime(bucket))
            if bucket.window then format = WINDOW_FORMAT end
        end
    end
    if settings ~= declared or state.has_shelved then needed = max(needed, now + KEEP_CHANGES) end
    if state.members == 0 and needed == now then return redis.call('DEL', unpack(KEYS)) end
    for id in pairs(written) do
        if members[id] then
            needed = max(needed, members[id].expires)
            redis.call('HSET', HASH, 'member:' .. id, cmsgpack.pack(members[id]))
        end
    end
    if state.members == 0 or needed > state.expires then
        -- A second to spare, so that most exchanges need not touch every key.
        state.expires = needed + (state.members > 0 and 1000000 or 0)
        for _, key in ipairs(KEYS) do created[key] = true end
    end
    state.time = now
    redis.call('HSET', HASH, 'format', format, 'state', cmsgpack.pack(state))
    for key in pairs(created) do redis.call('PEXPIRE', key, time_to_live(state.expires - now)) end
end
