-- A member's whole exchange. ARGV holds its request, the settings that it goes by, and those that
-- it joined with. wire.rs describes the request and the reply.
local id, kind, proposed = request.id, request.kind, ARGV[2]

local function remove(gone)
    local m = member(gone)
    for _, set in ipairs({ LEASES, SLOT_LINE, TOKEN_LINE, RECLAIMABLE }) do redis.call('ZREM', set, gone) end
    if not m then return end
    set_held(m, 0)
    set_want(m, 0)
    set_pinned(m, 0)
    state.members = state.members - 1
    remember_totals(gone, m)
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

local function lift_pause()
    state.paused_until, state.lifted = 0, max(now, state.lifted + 1)
    notify()
end

local function finish(word, reply)
    -- The first member to go by the settings states their terms.
    for index, bucket in ipairs(settings == proposed and state.buckets or {}) do
        bucket.terms = bucket.terms or request.terms[index]
    end
    reply.revision, reply.terms = state.revision, all_terms()
    save()
    return { word, cmsgpack.pack(reply), settings ~= proposed and settings or '' }
end

if not state and (kind == 'read' or kind == 'steer' or kind == 'lift') then return { 'absent' } end
if kind == 'read' then return { 'snapshot', cmsgpack.pack(describe()), settings } end

if state then
    -- A repeat or a late request must change nothing: its sender may have acted on a reply since.
    local m = id ~= '' and member(id)
    if m and request.sequence <= m.sequence then return { 'stale' } end
    -- A full server refuses only a script's first write, and never this one, which changes nothing.
    redis.call('HDEL', HASH, '')
    local expired = redis.call('ZRANGEBYSCORE', LEASES, '-inf', now, 'LIMIT', 0, 100)
    for _, gone in ipairs(expired) do remove(gone) end
    if state.missing_until <= now then state.missing = 0 end
else
    create()
    adopt(proposed, request.revision)
    declare(request.key and proposed or ARGV[3])
end

local is_joining = not request.key and (kind == 'join' or kind == 'overwrite')
if request.key then
    follow_statement()
elseif kind == 'lift' then
    lift_pause()
    return finish('settings', {})
elseif kind == 'change' or kind == 'steer' then
    if request.revision >= state.revision then adopt(proposed, next_revision()) end
    return finish('settings', {})
elseif kind == 'overwrite' then
    clear_shelf()
    restart(proposed)
elseif kind == 'join' then
    if state.members == 0 then
        join_empty_fleet(proposed)
    elseif proposed ~= settings and proposed ~= declared then
        return finish('mismatch', {})
    end
elseif request.revision > state.revision then
    adopt(proposed, request.revision)
end

-- A record that has gone while its lease holds was removed by an earlier copy of a `leave`.
local has_left = not member(id) and request.leased and request.epoch == state.epoch
local me = member(id) or admit()
written[id] = true
settle(me, has_left)
me.sequence, me.called, me.expires, me.label = request.sequence, now, now + request.lease, request.label
me.statement = request.key and request.key.statement
insert(LEASES, me.expires, id)

if request.lift > (me.lift or 0) then
    me.lift = request.lift
    lift_pause()
end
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
if kind == 'leave' then remove(id) end
find_level()
if member(id) then
    trim_grant(id, me)
    set_held(me, max(me.grant, request.allowance, request.running))
    place_in_slot_line(id, me)
end
local waiter = pause == 0 and serve_slot_line(id)
if not member(id) then
    call_in_first_for_tokens(id)
    return finish('left', {})
end
if not waiter then grant_spare(me) end

-- Tokens lapse, so they go only to a member that has a slot to use them in. They are listed in the
-- order of its settings, which must therefore be ours.
local tokens, jobs, wait, spent_for
if settings == proposed and me.grant >= (request.blocked and request.running + me.weight or 1) then
    tokens, jobs, wait = serve_tokens(id, me)
else
    leave_token_line(id, me)
    -- It need not poll for a slot while it could get no tokens to use it with.
    spent_for = settings == proposed and time_to_cover(function(bucket, index)
        return request.buckets[index].first * bucket.per_token
    end) or 0
end
call_in_first_for_tokens(id)

-- A turn that began before its tokens came could end unused, time after time.
if me.turn_ends == TURN_NOT_BEGUN and not wait then me.turn_ends = now + TURN end
list_as_reclaimable(id, me)
if waiter then reclaim_for(waiter) end

return finish('lease', {
    time = now, epoch = state.epoch, grant = me.grant, held = me.held,
    contended = is_contended() or not not waiter, pause = pause, lifted = state.lifted,
    tokens = tokens, jobs = jobs or 0, token_wait = wait, turn = me.turn_ends > 0 and me.turn_ends - now or nil,
    members = state.members, fleet_held = state.held + state.missing, fleet_wanted = state.wanted + state.pinned,
    spent_for = spent_for or 0, levels = levels(), eviction_policy = is_joining and eviction_policy() or nil,
})
