-- One key of a keyed pool is a fleet too, but its members may disagree on its settings. Each states its
-- own in every request. Those of the highest rank count, and among equals those that were stated last,
-- for as long as their member uses the key.
local function follow_statement()
    local id, key, stated = request.id, request.key, ARGV[3]
    -- A member takes no settings that are older than those it has, even after a loss of data.
    state.revision = max(state.revision, request.revision)
    if request.kind == 'leave' then return end
    if state.stated_by and state.stated_by ~= id and member(state.stated_by) then
        local is_repeat = member(id) and member(id).statement == key.statement
        if key.rank < state.rank or key.rank == state.rank and is_repeat then return end
    end
    state.stated_by, state.rank = id, key.rank
    if settings ~= stated then
        adopt(stated, next_revision(), true)
        declare(stated)
    end
    for index, bucket in ipairs(state.buckets) do bucket.terms = key.terms[index] end
end
