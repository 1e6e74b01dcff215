-- Tokens.
--
-- Members who wait stand in one line, ordered by start-time fair queueing on the time that their
-- tokens take to refill. Nothing is put aside for them. Each is told when to call again, and draws
-- when the buckets cover it and everyone before it. So a debt or a new quota holds for all at once.
--
-- A distant member can draw only once in a round trip, which is its `distance`. So it draws that
-- much at a time, may borrow it, and keeps its place while it is away.
local AHEAD = 25000 -- How far a bucket may be overdrawn. gcra.rs leaves room for it.
local QUANTUM = 10000 -- The worth of one draw while others wait, unless one job costs more.
local LIFE = 60000 -- How long a member keeps a token, as in stock.rs.
local WALK = 8
local MAX_FORMER = request.key and 16 or 1000 -- A key's member leaves whenever it is idle, and keys are many.

local function lower_to(bucket, tokens)
    set_deficit(bucket, max(bucket.deficit, (bucket.burst - tokens) * bucket.per_token))
end

local function drawable_when_full(bucket)
    return capacity(bucket) + (bucket.window and 0 or AHEAD * bucket.per_micro)
end

local function drawable(bucket) return drawable_when_full(bucket) - bucket.deficit end

-- The ticks that flow in within `time`, unless the bucket has a window to keep to.
local function loan(bucket, time)
    if bucket.window or bucket.terms and bucket.terms.is_windowed then return 0 end
    return min(max(time, 0) * bucket.per_micro, MAX_DEFICIT / 4)
end

-- Had the tokens never been drawn, the bucket might have overflowed by all that has flowed in
-- since. Only the rest goes back, so that a late return cannot add to a burst.
local function take_back(bucket, tokens, drawn_at)
    local ticks = tokens * bucket.per_token
    if not bucket.window then
        charge(bucket, -max(ticks - max(now - drawn_at, 0) * bucket.per_micro, 0))
    elseif bucket.opened and drawn_at >= bucket.opened then
        charge(bucket, -max(ticks, 0))
    end
end

-- Applies what the quota's enforcer has said of its window, by the rules of permit-pool's own. Its
-- resets and ours are a little apart, so a reset is that of whichever window ends nearest to it.
local function follow_window(bucket, report, m)
    local shift = report.resets_in and bucket.resets and report.resets_in - resets_in(bucket)
    local began_earlier = bucket.opened and report.opened ~= 0 and report.opened ~= bucket.opened
    if began_earlier and (not shift or shift < -bucket.window / 2) then return end
    -- The enforcer may not yet have counted the jobs that run, here or on other members.
    local in_flight = (report.others + state.held - m.held) * report.estimate
    if report.remaining and shift and shift > bucket.window / 2 then
        bucket.opened = now
        set_deficit(bucket, max(bucket.deficit - capacity(bucket), min(in_flight * bucket.per_token, capacity(bucket))))
    end
    if report.remaining and report.remaining * bucket.per_token < capacity(bucket) - bucket.deficit then
        lower_to(bucket, max(report.remaining - in_flight, min(report.remaining, 0)))
    end
    if report.resets_in then
        -- No reset is brought so near that tokens which have been drawn could outlive their window.
        local earliest = min(bucket.resets or now, now + LIFE + request.patience)
        bucket.opened, bucket.resets = bucket.opened or now, max(now + report.resets_in, now + 1, earliest)
    end
end

local function leave_token_line(id, m)
    if m.claim then redis.call('ZREM', TOKEN_LINE, id) end
    m.claim, m.least, m.tag, m.due, m.overdue = nil, nil, nil, nil, nil
end

-- A member whose last reply was lost cannot know that its costs were booked. So its totals outlast
-- its record, until MAX_FORMER others have gone.
local function remember_totals(id, m)
    local has_costs = false
    for _, totals in pairs(m.totals) do has_costs = has_costs or totals[1] ~= 0 or (totals[4] or 0) ~= 0 end
    if not has_costs then return end
    state.former = (state.former or 0) % MAX_FORMER + 1
    local place = 'former-at:' .. state.former
    local oldest = redis.call('HGET', HASH, place)
    if oldest then redis.call('HDEL', HASH, 'former:' .. oldest) end
    redis.call('HSET', HASH, place, id, 'former:' .. id, cmsgpack.pack({ sequence = m.sequence, totals = m.totals }))
end

-- The caller's totals as of a request that was booked and never acknowledged, if there was one.
local function unacknowledged_totals()
    local packed = redis.call('HGET', HASH, 'former:' .. request.id)
    local former = packed and cmsgpack.unpack(packed)
    return former and former.sequence > request.acked and former.totals or {}
end

-- Books what the caller has reported since its last request. Its figures are running totals. Without
-- a record of them, they count from those that are known to be booked, unless it `has_left` before.
local function settle(m, has_left)
    local totals = {}
    for _, report in ipairs(request.buckets) do
        local bucket, known = bucket_named(report.name), m.totals[report.name]
        if bucket and not has_left then
            local booked = known or unacknowledged_totals()[report.name] or { report.booked.corrected, 0, 0, report.booked.alone }
            local before = known
                or { min(booked[1], report.corrected), report.returned, 0, min(booked[4] or 0, report.alone) }
            local corrected = (report.corrected - before[1]) * bucket.per_token
            charge(bucket, corrected)
            m.finish = m.finish + ceil(min(max(corrected, 0), MAX_DEFICIT) / bucket.per_micro)
            take_back(bucket, report.returned - before[2], report.returned_since)
            -- What was spent under a fallback can empty a bucket, but leaves no debt.
            local alone = (report.alone - (before[4] or 0)) * bucket.per_token
            charge(bucket, min(alone, max(capacity(bucket) - bucket.deficit, 0)))
        end
        -- A member never accepts an earlier reply, so what it has not acknowledged is lost.
        if bucket and known and request.acked < m.sequence then take_back(bucket, known[3], m.called) end
        if bucket and bucket.window then
            follow_window(bucket, report, m)
        elseif bucket and report.remaining then
            lower_to(bucket, report.remaining)
        end
        totals[report.name] = { report.corrected, report.returned, 0, report.alone }
    end
    m.totals = totals
end

-- How many more jobs fit in `budget(bucket, index)` ticks of each bucket. Tokens for jobs that have
-- yet to come are lost with their member, so those are only what refills while they last.
local function jobs_within(budget)
    local jobs = request.jobs
    for index, bucket in ipairs(state.buckets) do
        local each = request.buckets[index].each * bucket.per_token
        if each > 0 then
            local spare = floor((LIFE + request.distance) * bucket.per_micro / each)
            jobs = min(jobs, floor(budget(bucket, index) / each), max(request.queued, spare))
        end
    end
    return max(jobs, 0)
end

local function tokens_for(jobs)
    local tokens = {}
    for index, report in ipairs(request.buckets) do tokens[index] = report.first + jobs * report.each end
    return tokens
end

-- The ticks that those before `id` wait for: exact for the first few, and estimated for the rest.
-- And the tag of the first of them.
local function claimed_before(id)
    local rank, sums, counted, first_tag = redis.call('ZRANK', TOKEN_LINE, id), {}, 0, nil
    for index in ipairs(state.buckets) do sums[index] = 0 end
    if rank == 0 then return sums end
    for _, other in ipairs(redis.call('ZRANGE', TOKEN_LINE, 0, min(rank, WALK) - 1)) do
        local m = member(other)
        if m and m.claim and m.overdue > now then
            counted, first_tag = counted + 1, first_tag or m.tag
            for index, ticks in ipairs(m.claim) do sums[index] = sums[index] + ticks end
        else
            -- It has not called when it was told to. If it lives, its tag takes it back to the front.
            redis.call('ZREM', TOKEN_LINE, other)
            rank = rank - 1
        end
    end
    for index, sum in ipairs(sums) do sums[index] = ceil(sum * rank / max(counted, 1)) end
    return sums, first_tag
end

local function draw(id, m, jobs)
    local tokens, worth = tokens_for(jobs), 0
    for index, bucket in ipairs(state.buckets) do
        charge(bucket, tokens[index] * bucket.per_token)
        worth = max(worth, ceil(tokens[index] * bucket.per_token / bucket.per_micro))
        m.totals[bucket.name][3] = tokens[index]
    end
    state.virtual_time = max(state.virtual_time, m.tag or m.finish)
    m.finish = (m.tag or state.virtual_time) + worth
    leave_token_line(id, m)
    return tokens
end

-- With nobody else waiting, a member may draw half of what is left after its first job.
local function plenty()
    return jobs_within(function(bucket, index)
        return floor((drawable(bucket) - request.buckets[index].first * bucket.per_token) / 2)
    end)
end

-- How long until the buckets cover `needs(bucket, index)` ticks, or are full, if nobody draws.
local function time_to_cover(needs)
    local wait = 0
    for index, bucket in ipairs(state.buckets) do
        local ticks = min(needs(bucket, index), drawable_when_full(bucket))
        if ticks > 0 then wait = max(wait, time_for(bucket, ticks - drawable(bucket))) end
    end
    return wait
end

-- Returns the tokens and the number of further jobs that they cover, or else how long to wait.
local function serve_tokens(id, m)
    if not request.blocked then
        leave_token_line(id, m)
        local jobs = request.jobs > 0 and redis.call('EXISTS', TOKEN_LINE) == 0 and plenty() or 0
        if jobs > 0 then return draw(id, m, jobs), jobs end
        return
    end

    m.tag = m.tag or max(state.virtual_time - 4 * request.distance, m.finish)
    insert(TOKEN_LINE, m.tag, id)
    local before, first_tag = claimed_before(id)
    -- It borrows less by as much as it is ahead of the first in line, or it could take everything.
    local lent_for = request.distance - (m.tag - (first_tag or m.tag))
    local jobs = jobs_within(function(bucket, index)
        local first = request.buckets[index].first * bucket.per_token
        if bucket.window then
            -- A window's tokens come all at once, so whoever called fastest would get them all.
            local left, share = drawable(bucket) - before[index], capacity(bucket) / redis.call('ZCARD', TOKEN_LINE)
            return floor(left >= first and min(left, share) or share) - first
        end
        -- With no loan it takes two calls to draw. And others must be able to draw beside its claim.
        local trips = loan(bucket, request.distance) > 0 and 1 or 2
        local most = drawable_when_full(bucket) + loan(bucket, lent_for) - QUANTUM * bucket.per_micro
        return min(max(QUANTUM, trips * request.distance) * bucket.per_micro, most) - first
    end)

    local wait = 0
    m.claim, m.least = tokens_for(jobs), {}
    for index, bucket in ipairs(state.buckets) do
        local ticks = m.claim[index] * bucket.per_token
        m.claim[index] = max(ticks - loan(bucket, request.distance), 0)
        -- It claims its share of the next window, but would take one job's worth of this one.
        m.least[index] = bucket.window and request.buckets[index].first * bucket.per_token or m.claim[index]
        if ticks > 0 then
            -- A job that costs more than the burst needs only a full bucket, and leaves a debt.
            local credit = max(request.buckets[index].first - bucket.burst, 0) * bucket.per_token
            local lacks = before[index] + ticks - credit - loan(bucket, lent_for) - drawable(bucket)
            wait = max(wait, time_for(bucket, lacks))
        end
    end
    if wait > 0 then
        m.due, m.overdue = now + wait, now + min(wait, ceil(request.lease / 3)) + request.patience
        return nil, nil, max(wait - request.distance, 1)
    end
    if redis.call('ZCARD', TOKEN_LINE) == 1 then jobs = max(jobs, plenty()) end
    return draw(id, m, jobs), jobs
end

-- Those in line do not poll. After a refund, or when one before it has gone, the first is called in,
-- and its call does the same for the next.
local function call_in_first_for_tokens(caller)
    local id = #state.buckets > 0 and redis.call('ZRANGE', TOKEN_LINE, 0, 0)[1]
    local m = id and id ~= caller and member(id)
    if not (m and m.due) then return end
    if m.due > now + time_to_cover(function(_, index) return (m.least or m.claim)[index] end) + 2 * AHEAD then
        m.due, written[id] = nil, true
        notify(id)
    end
end
