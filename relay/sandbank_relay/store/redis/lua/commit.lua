-- Runs the steps in ARGV[3] on the session named in ARGV[2]. codec.py reads the reply.

local MOST_FIELDS = 9 -- the name and arguments of the longest operation
local NONE = {}

-- An outcome is {stamp, refusal, results}, or the stamp alone if there is nothing else to say.
local function run_step(ops, guards, actor, nonce, key, wakes, create)
  if create and not exists then
    exists = true
    start_numbering()
  end
  step.stamp, step.actor, step.stamp_is_used = session.clock + 1, actor and inbox_named(actor), false
  if not exists or actor and not (step.actor and step.actor.nonce == nonce) then
    return { step.stamp, 'revoked', NONE }
  end
  if key then
    local stamp, result = recall(key)
    if stamp then return { stamp, false, { result } } end
  end
  for _, guard in ipairs(guards or NONE) do
    local details, refusal = run[guard[1]](unpack(guard, 2, MOST_FIELDS))
    if refusal then return { step.stamp, refusal, details } end
  end
  local results
  for index, op in ipairs(ops) do
    local result, refusal = run[op[1]](unpack(op, 2, MOST_FIELDS))
    if refusal then return { step.stamp, refusal, result } end
    if result or results then
      results = results or {}
      for skipped = #results + 1, index - 1 do results[skipped] = false end
      results[index] = result or false
    end
  end
  if step.stamp_is_used then session.clock = math.max(session.clock, step.stamp) end
  if key then remember(key, results and results[1] or false) end
  for _, topic in ipairs(wakes or NONE) do topics[topic] = true end
  return results and { step.stamp, false, results } or step.stamp
end

function run.EnqueueEach(messages, keys)
  local actor, stamp, fields, results = step.actor, step.stamp, {}, {}
  for index = 1, #messages do fields[index] = keys[index] and actor.name .. '\0' .. keys[index] end
  local known = {}
  for _, field in pairs(fields) do known[#known + 1] = field end
  once:prefetch(known)
  for index, message in ipairs(messages) do
    local outcome = run_step({ message }, nil, actor.name, actor.nonce, fields[index])
    local is_repeat = type(outcome) == 'table' and not outcome[2]
    results[index] = is_repeat and outcome[1] or outcome
  end
  step.stamp, step.stamp_is_used = stamp, false
  return results
end

local function save_tallies()
  for kind, tally in pairs(changed_tallies) do
    local is_history = kind == EVENTS or HISTORY[kind] or kind == LETTER and trims_letters
    if is_history and not is_within_history(tally, 0.01) then
      if kind == EVENTS then trim_events(tally) else trim_records(kind, tally) end
    end
    head:set(kind, cmsgpack.pack(unpack(tally)))
    session.used = now
  end
end

-- Publishes the topics to wake. That is allowed to fail, because nodes also poll the revision.
local function announce()
  for name, inbox in pairs(loaded_inboxes) do
    local has_news = inbox and inbox.needs_wakeup and inbox.ready[STEER] + inbox.ready[NORMAL] > 0
    if has_news then topics[INBOX_TOPIC .. name] = true end
  end
  local woken = {}
  for topic in pairs(topics) do woken[#woken + 1] = topic end
  if woken[1] then
    local previous = session.revision
    raise_revision()
    redis.pcall('PUBLISH', channel, cmsgpack.pack({ node_id, ARGV[2], previous, session.revision, woken }))
  end
  return woken
end

local steps, outcomes, keys = cmsgpack.unpack(ARGV[3]), {}, {}
for _, fields in ipairs(steps) do keys[#keys + 1] = fields[5] end
once:prefetch(keys)
for index, fields in ipairs(steps) do outcomes[index] = run_step(unpack(fields, 1, 7)) end
if not exists then return { now, outcomes, {}, false, 0 } end

save_events()
save_tallies()
save_inboxes()
for _, inbox in pairs(loaded_inboxes) do
  if inbox then save_keys(inbox) end
end
for _, buffer in ipairs({ messages, places, timers, once, once_order, records, by_key, by_version, dues }) do
  buffer:flush()
end
local woken = announce()
local counters = pack_counters()
if counters ~= stored_counters then head:set('', counters) end
head:flush()
if counters == stored_counters and steps[1] then write_for_replicas() end

local due = math.min(session.timer, session.due)
return { now, outcomes, woken, { session.revision, session.used, due < NEVER and due }, buried }
