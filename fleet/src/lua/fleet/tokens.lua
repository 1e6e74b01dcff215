-- Tokens. A bucket is its `deficit`: the ticks that it lacks of being full.
--
-- Members who wait stand in one line, ordered by start-time fair queueing on the time that their
-- tokens take to refill. Nothing is put aside for them. Each is told when to call again, and draws
-- when the buckets cover it and everyone before it. So a debt or a new quota holds for all at once.
local AHEAD = 25000 -- How far a bucket may be overdrawn. gcra.rs leaves room for it.
local QUANTUM = 10000 -- The worth of one draw while others wait, unless one job costs more.
local WALK = 8

local function refill()
    for _, bucket in ipairs(state.buckets) do
        bucket.deficit = max(bucket.deficit - (now - state.time) * bucket.per_micro, 0)
    end
end

local function bucket_named(name)
    for _, bucket in ipairs(state.buckets) do
        if bucket.name == name then return bucket end
    end
end

local function charge(bucket, ticks) bucket.deficit = min(max(bucket.deficit + ticks, 0), MAX_DEFICIT) end

local function lower_to(bucket, tokens)
    bucket.deficit = min(max(bucket.deficit, (bucket.burst - tokens) * bucket.per_token), MAX_DEFICIT)
end

local function drawable(bucket) return bucket.burst * bucket.per_token + AHEAD * bucket.per_micro - bucket.deficit end

-- Had the tokens never been drawn, the bucket might have overflowed by all that has flowed in
-- since. Only the rest goes back, so that a late return cannot add to a burst.
local function take_back(bucket, tokens, drawn_at)
    local ticks = max(tokens * bucket.per_token - max(now - drawn_at, 0) * bucket.per_micro, 0)
    charge(bucket, -ticks)
    return ticks > 0
end

local function leave_token_line(id, m)
    if m.claim then redis.call('ZREM', TOKEN_LINE, id) end
    m.claim, m.tag, m.overdue = nil, nil, nil
end

-- Books what the caller has reported since its last request. Its figures are running totals.
local function settle(id, m, is_known)
    local totals, refunded = {}, false
    for _, report in ipairs(request.buckets) do
        local bucket, before = bucket_named(report.name), is_known and (m.totals[report.name] or { 0, 0, 0 })
        if bucket and before then
            local corrected = (report.corrected - before[1]) * bucket.per_token
            charge(bucket, corrected)
            m.finish = m.finish + ceil(min(max(corrected, 0), MAX_DEFICIT) / bucket.per_micro)
            local returned = take_back(bucket, report.returned - before[2], report.returned_since)
            refunded = refunded or returned or corrected < 0
        end
        -- A member never accepts an earlier reply, so what it has not acknowledged is lost.
        if bucket and m.totals[report.name] and request.acked < m.sequence then
            take_back(bucket, m.totals[report.name][3], m.called)
        end
        if bucket and report.remaining then lower_to(bucket, report.remaining) end
        totals[report.name] = { report.corrected, report.returned, 0 }
    end
    m.totals = totals
    if refunded then
        local first = redis.call('ZRANGE', TOKEN_LINE, 0, 0)[1]
        if first and first ~= id then notify(first) end
    end
end

-- How many more jobs fit in `budget(bucket, index)` ticks of each bucket.
local function jobs_within(budget)
    local jobs = request.jobs
    for index, bucket in ipairs(state.buckets) do
        local each = request.buckets[index].each * bucket.per_token
        if each > 0 then jobs = min(jobs, floor(budget(bucket, index) / each)) end
    end
    return max(jobs, 0)
end

local function tokens_for(jobs)
    local tokens = {}
    for index, report in ipairs(request.buckets) do tokens[index] = report.first + jobs * report.each end
    return tokens
end

-- The ticks that those before `id` wait for: exact for the first few, and estimated for the rest.
local function claimed_before(id)
    local rank, sums, counted = redis.call('ZRANK', TOKEN_LINE, id), {}, 0
    for index in ipairs(state.buckets) do sums[index] = 0 end
    if rank == 0 then return sums end
    for _, other in ipairs(redis.call('ZRANGE', TOKEN_LINE, 0, min(rank, WALK) - 1)) do
        local m = member(other)
        if m and m.claim and m.overdue > now then
            counted = counted + 1
            for index, ticks in ipairs(m.claim) do sums[index] = sums[index] + ticks end
        else
            -- It has not called when it was told to. If it lives, its tag takes it back to the front.
            redis.call('ZREM', TOKEN_LINE, other)
            rank = rank - 1
        end
    end
    for index, sum in ipairs(sums) do sums[index] = ceil(sum * rank / max(counted, 1)) end
    return sums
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

-- Returns the tokens and the number of further jobs that they cover, or else how long to wait.
local function serve_tokens(id, m)
    if not request.blocked then
        leave_token_line(id, m)
        local jobs = request.jobs > 0 and redis.call('EXISTS', TOKEN_LINE) == 0 and plenty() or 0
        if jobs > 0 then return draw(id, m, jobs), jobs end
        return
    end

    local jobs = jobs_within(function(bucket, index)
        return QUANTUM * bucket.per_micro - request.buckets[index].first * bucket.per_token
    end)
    m.claim = tokens_for(jobs)
    for index, bucket in ipairs(state.buckets) do m.claim[index] = m.claim[index] * bucket.per_token end
    m.tag = m.tag or max(state.virtual_time, m.finish)
    insert(TOKEN_LINE, m.tag, id)

    local before, wait = claimed_before(id), 0
    for index, bucket in ipairs(state.buckets) do
        if m.claim[index] > 0 then
            -- A job that costs more than the burst needs only a full bucket, and leaves a debt.
            local credit = max(request.buckets[index].first - bucket.burst, 0) * bucket.per_token
            wait = max(wait, ceil((before[index] + m.claim[index] - credit - drawable(bucket)) / bucket.per_micro))
        end
    end
    if wait > 0 then
        wait = min(wait, request.poll)
        m.overdue = now + wait + request.patience
        return nil, nil, wait
    end
    if redis.call('ZCARD', TOKEN_LINE) == 1 then jobs = max(jobs, plenty()) end
    return draw(id, m, jobs), jobs
end
