-- Slots. A member has a `grant`, which it may fill, and `held`, which is what it might be using:
-- its grant, or more until it confirms a smaller one. `held` only ever rises into free slots, or to
-- what the member says that it has already.
--
-- Each member is due its max-min fair share. What cannot be shared evenly (the remainder, and the
-- slots for a job heavier than a share) goes in turns, through one line. No step visits every member.
local TURN = 100000
local TURN_NOT_BEGUN = -1
local CLASS_SPAN = 2 ^ 50
local BATCH = 32

local function set_held(m, held)
    state.held = state.held + held - m.held
    m.held = held
end

local function set_want(m, want)
    if m.want == want then return end
    local wants = state.wants
    if m.want > 0 then wants[m.want] = wants[m.want] > 1 and wants[m.want] - 1 or nil end
    if want > 0 then wants[want] = (wants[want] or 0) + 1 end
    state.wanted = state.wanted + want - m.want
    m.want = want
    state.level = nil
end

local function set_pinned(m, slots)
    if m.pinned == slots then return end
    state.pinned = state.pinned + slots - m.pinned
    m.pinned = slots
    state.level = nil
end

local function shareable() return max(state.limit - state.pinned, 0) end

local function is_contended() return state.wanted > shareable() end

-- What the member could hold beside the others.
local function room(m) return max(state.limit - (state.held - m.held) - state.missing, 0) end

-- Water filling: the `level` at which the wants, cut off there, leave only `remainder` of the slots.
local function find_level()
    if state.level then return end
    local wants, active = {}, 0
    for want, count in pairs(state.wants) do
        wants[#wants + 1] = want
        active = active + count
    end
    state.active, state.level, state.remainder = active, state.limit, 0
    if not is_contended() then return end
    table.sort(wants)
    local left = shareable()
    for _, want in ipairs(wants) do
        if want * active > left then break end
        left, active = left - want * state.wants[want], active - state.wants[want]
    end
    state.level = floor(left / active)
    state.remainder = left - state.level * active
end

-- Long jobs can keep a member above its share. Its slots are then *pinned*: it is left out, and the
-- others share the rest. Otherwise some would have their full shares for as long, and others none.
local function review_pin(m)
    find_level()
    m.over_since = request.running > max(m.grant, state.level) and (m.over_since or now) or nil
    set_pinned(m, m.over_since and now - m.over_since >= 2 * TURN and request.running or 0)
end

-- What the member needs first: its share, or room for its next job.
local function due(m) return min(m.want, max(state.level, m.weight)) end

-- The most that it gets in a turn.
local function claim(m) return max(due(m), min(m.want, state.level + min(state.remainder, 1))) end

-- The most that others keep while `waiter` is first in line.
local function ceiling(waiter)
    if waiter.weight <= state.level + min(state.remainder, 1) then return state.level end
    return min(state.level, floor((state.limit - waiter.weight) / max(state.active - 1, 1)))
end

-- The line holds all who want more than they have, in three classes. The last class waits for
-- nothing but a larger share.
local LACKS_DUE, LACKS_CLAIM, HAS_CLAIM = 0, 1, 2

local function class_of(m)
    if m.grant >= m.want or m.weight > state.limit then return nil end
    return m.grant < due(m) and LACKS_DUE or m.grant < claim(m) and LACKS_CLAIM or HAS_CLAIM
end

local function is_waiting(m) return (class_of(m) or HAS_CLAIM) ~= HAS_CLAIM end

-- A member goes to the back of its new class, unless it was waiting and has only grown needier.
local function place_in_slot_line(id, m)
    local class = class_of(m)
    if class then
        if class ~= m.class and not (m.class == LACKS_CLAIM and class == LACKS_DUE) then
            state.tickets = state.tickets + 1
            m.ticket = state.tickets
        end
        insert(SLOT_LINE, class * CLASS_SPAN + m.ticket, id)
    elseif m.class then
        redis.call('ZREM', SLOT_LINE, id)
    end
    m.class = class
    written[id] = true
end

local function first_in_slot_line(other_than)
    for _, id in ipairs(redis.call('ZRANGE', SLOT_LINE, 0, other_than and 1 or 0)) do
        if id ~= other_than and member(id) then return id, member(id) end
    end
end

-- Lowers the caller's grant to what it wants and, unless it has a turn, to what waiters leave it.
local function trim_grant(id, m)
    local spare = (m.want == 0 or is_contended()) and 0 or floor(m.want / 2) + 1
    m.grant = min(m.grant, m.want + spare, room(m))
    if m.turn_ends ~= TURN_NOT_BEGUN and m.turn_ends <= now then m.turn_ends = 0 end
    local _, waiter = first_in_slot_line(id)
    if waiter and is_waiting(waiter) then
        m.grant = min(m.grant, m.turn_ends ~= 0 and claim(m) or min(m.want, ceiling(waiter)))
    end
    if m.grant < m.weight then m.grant, m.turn_ends = 0, 0 end
end

-- Hands free slots to the line in order, and returns whoever is left at its front. Slots are put
-- aside at once, so that a slow or dead member holds up nobody behind it.
local function serve_slot_line(caller)
    for _ = 1, BATCH do
        local id, m = first_in_slot_line()
        if not id then return end
        if class_of(m) == m.class then
            if m.class == HAS_CLAIM then return end
            local goal = m.class == LACKS_DUE and due(m) or claim(m)
            local grant = min(goal, room(m))
            if grant > m.grant and grant >= m.weight then
                m.grant = grant
                set_held(m, max(m.held, grant))
                if is_contended() then m.turn_ends = TURN_NOT_BEGUN end
                written[id] = true
                if id ~= caller then notify(id) end
            end
            if m.grant < goal then return m end
        end
        place_in_slot_line(id, m)
    end
    local _, m = first_in_slot_line()
    return m and is_waiting(m) and m
end

-- Headroom, so that a member whose load varies seldom has to ask. It never takes the last free slot.
local function grant_spare(m)
    if m.want == 0 or is_contended() then return end
    m.grant = max(m.grant, min(m.want + floor(m.want / 2) + 1, m.grant + floor((room(m) - m.grant) / 2)))
    set_held(m, max(m.held, m.grant))
end

-- A member in its turn is left out, since it calls again when the turn ends.
local function list_as_reclaimable(id, m)
    if m.grant > 0 and m.turn_ends == 0 then
        insert(RECLAIMABLE, m.grant > m.want and '+inf' or m.grant, id)
    else
        redis.call('ZREM', RECLAIMABLE, id)
    end
end

-- Calls in those who have more than `waiter` leaves them, once each.
local function reclaim_for(waiter)
    local above = string.format('(%.0f', ceiling(waiter))
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', RECLAIMABLE, above, '+inf', 'LIMIT', 0, BATCH)) do
        redis.call('ZREM', RECLAIMABLE, id)
        notify(id)
    end
end
