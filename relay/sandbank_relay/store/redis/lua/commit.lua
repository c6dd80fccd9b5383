-- Runs the steps in ARGV[3] on the session named in ARGV[2]. codec.py reads the reply.

local MOST_FIELDS = 9

-- An outcome is {stamp, refusal, results}, or the stamp alone if there is nothing else to say.
local function run_step(_, ops, guards, actor, nonce, key, wakes, create)
  exists = exists or create
  step = { stamp = session.clock + 1, actor = actor and inbox_named(actor) }
  if not exists or actor and not (step.actor and step.actor.nonce == nonce) then
    return { step.stamp, 'revoked', {} }
  end
  if key then
    local stamp, result = recall(key)
    if stamp then return { stamp, false, { result } } end
  end
  for _, guard in ipairs(guards) do
    local details, refusal = run[guard[1]](unpack(guard, 2, MOST_FIELDS))
    if refusal then return { step.stamp, refusal, details } end
  end
  local results, is_plain = {}, true
  for index, op in ipairs(ops) do
    local result, refusal = run[op[1]](unpack(op, 2, MOST_FIELDS))
    if refusal then return { step.stamp, refusal, result } end
    results[index], is_plain = result or false, is_plain and not result
  end
  if step.stamp_is_used then session.clock = math.max(session.clock, step.stamp) end
  if key then remember(key, results[1]) end
  for _, topic in ipairs(wakes) do topics[topic] = true end
  return is_plain and step.stamp or { step.stamp, false, results }
end

local function save_tallies()
  for kind, tally in pairs(changed_tallies) do
    if (kind == EVENTS or HISTORY[kind]) and not is_within_history(tally, 0.01) then
      if kind == EVENTS then trim_events(tally) else trim_records(kind, tally) end
    end
    head:set(kind, cmsgpack.pack(unpack(tally)))
    session.used = now
  end
end

-- Tells the other nodes what was woken. It may fail: they also watch the pulse.
local function announce()
  for inbox in pairs(stirred) do
    if places:under(place_prefix(inbox, READY), '1')[1] then topics[INBOX_TOPIC .. inbox.name] = true end
  end
  local woken = {}
  for topic in pairs(topics) do woken[#woken + 1] = topic end
  if woken[1] then
    local previous = session.pulse
    session.pulse = math.max(previous + 1, microseconds)
    redis.pcall('PUBLISH', channel, cmsgpack.pack({ origin, ARGV[2], previous, session.pulse, woken }))
  end
  return woken
end

local steps, outcomes, keys = cmsgpack.unpack(ARGV[3]), {}, {}
for _, fields in ipairs(steps) do
  if fields[6] then keys[#keys + 1] = fields[4] .. '\0' .. fields[6] end
end
once:prefetch(keys)
for index, fields in ipairs(steps) do outcomes[index] = run_step(unpack(fields, 1, MOST_FIELDS)) end
if not exists then return { now, outcomes, {}, false } end

save_tallies()
save_inboxes()
for _, buffer in ipairs({ messages, places, timers, once, once_order, records, by_key, by_version, dues }) do
  buffer:flush()
end
local woken = announce()
local counters = cmsgpack.pack(session.clock, session.used, session.timer, session.due, session.pulse)
if counters ~= head:get('') then head:set('', counters) end
head:flush()

local due = math.min(session.timer, session.due)
local agents = redis.call('HLEN', inboxes.key) - (inbox_named(ORCHESTRATOR) and 1 or 0)
return { now, outcomes, woken, { session.pulse, session.used, due < NEVER and due, agents } }
