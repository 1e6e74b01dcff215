-- A member's whole exchange. ARGV holds its request, the settings that it goes by, and those that
-- it joined with. wire.rs describes the request and the reply.
local id, proposed, declared = request.id, ARGV[2], ARGV[3]

local function adopt(revision)
    local new = cmsgpack.unpack(proposed)
    for _, bucket in ipairs(new.buckets) do
        local old = bucket_named(bucket.name)
        if old then
            -- The bucket keeps its tokens, or its debt, as far as they fit.
            bucket.deficit = convert(old.deficit, old.per_token, bucket.per_token)
            charge(bucket, (bucket.burst - old.burst) * bucket.per_token)
        else
            bucket.deficit = bucket.starts_empty and bucket.burst * bucket.per_token or 0
        end
    end
    state.limit, state.buckets, state.revision, state.level = new.limit, new.buckets, revision, nil
    settings = proposed
    redis.call('HSET', HASH, 'settings', settings)
    redis.call('DEL', TOKEN_LINE)
    if state.members > 0 then notify() end
end

local function remove(gone)
    local m = member(gone)
    for _, set in ipairs({ LEASES, SLOT_LINE, TOKEN_LINE, RECLAIMABLE }) do redis.call('ZREM', set, gone) end
    if not m then return end
    set_held(m, 0)
    set_want(m, 0)
    set_pinned(m, 0)
    state.members = state.members - 1
    members[gone] = false
    redis.call('HDEL', HASH, 'member:' .. gone)
end

-- A member that knew another epoch shows that the server has lost its data. Until the others have
-- had time to call, what this member last saw them hold is kept for them.
local function recover()
    if request.epoch == 0 or request.epoch == state.epoch or not request.leased then return end
    if state.missing_until == 0 then
        state.missing, state.missing_until = request.fleet_held, now + request.lease
        for _, report in ipairs(request.buckets) do
            local bucket = bucket_named(report.name)
            if bucket then lower_to(bucket, report.available) end
        end
    end
    state.missing = max(state.missing - request.held, 0)
end

local function admit()
    recover()
    state.members = state.members + 1
    members[id] = {
        since = now, sequence = 0, called = now, expires = 0,
        grant = 0, held = 0, pinned = 0, want = 0, weight = 1, turn_ends = 0, totals = {}, finish = 0,
    }
    return members[id]
end

local function finish(kind, reply)
    -- The first member to go by the settings states their terms.
    reply.revision, reply.terms = state.revision, {}
    for index, bucket in ipairs(state.buckets) do
        if settings == proposed then bucket.terms = bucket.terms or request.terms[index] end
        reply.terms[index] = bucket.terms
    end
    save()
    return { kind, cmsgpack.pack(reply), settings ~= proposed and settings or '' }
end

if state then
    -- A repeat or a late request must change nothing: its sender may have acted on a reply since.
    local m = request.kind ~= 'change' and member(id)
    if m and request.sequence <= m.sequence then return { 'stale' } end
    refill()
    local expired = redis.call('ZRANGEBYSCORE', LEASES, '-inf', now, 'LIMIT', 0, 100)
    for _, gone in ipairs(expired) do remove(gone) end
    if state.missing_until <= now then state.missing = 0 end
else
    create()
    adopt(request.revision)
    redis.call('HSET', HASH, 'declared', declared)
end

-- Settings. A revision is the time of a deliberate change, and the latest one wins.
local next_revision = max(now, state.revision + 1, request.revision + 1)
if request.kind == 'change' then
    if request.revision >= state.revision then adopt(next_revision) end
    return finish('settings', {})
elseif request.kind == 'join' or request.kind == 'overwrite' then
    if request.kind == 'overwrite' or state.members == 0 then
        if settings ~= proposed then adopt(next_revision) end
        for _, bucket in ipairs(state.buckets) do bucket.terms = nil end
        redis.call('HSET', HASH, 'declared', declared)
    elseif proposed ~= settings and proposed ~= redis.call('HGET', HASH, 'declared') then
        return finish('mismatch', {})
    end
elseif request.revision > state.revision then
    adopt(request.revision)
end

local me = member(id) or admit()
written[id] = true
settle(id, me, request.since == me.since)
me.sequence, me.called, me.expires = request.sequence, now, now + request.lease
insert(LEASES, me.expires, id)

if request.pause > 0 then
    -- While a pause lasts nobody has an allowance, so all learn of a longer one before they start.
    if state.paused_until <= now then notify() end
    state.paused_until = max(state.paused_until, now + request.pause)
end
local pause = max(state.paused_until - now, 0)

me.weight = request.weight
me.grant = pause > 0 and 0 or max(me.grant, request.allowance)
review_pin(me)
set_want(me, (pause > 0 or me.pinned > 0) and 0 or min(request.want, state.limit))
if request.kind == 'leave' then remove(id) end
find_level()
if member(id) then
    trim_grant(id, me)
    set_held(me, max(me.grant, request.allowance, request.running))
    place_in_slot_line(id, me)
end
local waiter = pause == 0 and serve_slot_line(id)
if not member(id) then return finish('left', {}) end
if not waiter then grant_spare(me) end

-- Tokens lapse, so they go only to a member that has a slot to use them in. They are listed in the
-- order of its settings, which must therefore be ours.
local tokens, jobs, wait
if settings == proposed and me.grant >= (request.blocked and request.running + me.weight or 1) then
    tokens, jobs, wait = serve_tokens(id, me)
else
    leave_token_line(id, me)
end

-- A turn that began before its tokens came could end unused, time after time.
if me.turn_ends == TURN_NOT_BEGUN and not wait then me.turn_ends = now + TURN end
list_as_reclaimable(id, me)
if waiter then reclaim_for(waiter) end

local available = {}
for index, bucket in ipairs(state.buckets) do
    available[index] = bucket.burst - ceil(bucket.deficit / bucket.per_token)
end
return finish('lease', {
    time = now, epoch = state.epoch, since = me.since, grant = me.grant, held = me.held,
    contended = is_contended() or not not waiter, pause = pause,
    tokens = tokens, jobs = jobs or 0, token_wait = wait, turn = me.turn_ends > 0 and me.turn_ends - now or nil,
    members = state.members, fleet_held = state.held + state.missing, fleet_wanted = state.wanted + state.pinned,
    available = available,
})
