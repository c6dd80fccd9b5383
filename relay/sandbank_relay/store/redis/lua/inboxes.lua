-- The operations that create inboxes and add messages to them.

function run.Open(name, nonce)
  local inbox = inbox_named(name) or make_inbox(name, '', false, { 0, 0 }, { 0, 0 }, 0, 0, false, NEVER)
  inbox.nonce, loaded_inboxes[name], changed_inboxes[inbox] = nonce, inbox, true
  for _, message in ipairs(hidden_messages(inbox)) do
    if is_leased(message) then end_lease(inbox, message) end
  end
end

function run.Seal(name)
  local inbox = inbox_named(name)
  inbox.sealed, changed_inboxes[inbox] = true, true
end

function run.Budget(name, sends)
  local inbox = inbox_named(name)
  inbox.budget, changed_inboxes[inbox] = sends or false, true
end

function run.Bury(name)
  local inbox = inbox_named(name)
  write_fresh(inbox)
  for _, message in ipairs(oldest_first(messages_at(inbox, places:under(inbox.prefix)))) do
    bury(inbox, message, 'recipient_gone')
  end
end

function run.Close(name)
  run.Bury(name)
  local inbox = inbox_named(name)
  forget_keys(inbox, inbox.keys)
  inboxes:set(name, false)
  timers:set(name, false)
  loaded_inboxes[name], changed_inboxes[inbox] = false, nil
end

function run.Pending()
  local rows = {}
  for index, name in ipairs(inbox_names()) do
    local counts = inbox_named(name).count
    rows[index] = { name, counts[STEER] + counts[NORMAL] }
  end
  return rows
end

-- Messages are sorted by id within each place and priority, so only the first of each is read.
function run.Oldest()
  save_inboxes()
  local member, oldest = places:under('', 1)[1], NEVER
  while member do
    oldest = math.min(oldest, messages_at(inbox_named(member:match('^%Z*')), { member })[1].at)
    member = places:under('', 1, member:sub(1, -DIGITS - 1) .. '\255')[1]
  end
  return oldest < NEVER and oldest
end

function run.Unacked(name, ids)
  local found = inbox_named(name) and messages_by_id(inbox_named(name), ids) or {}
  for index, message in ipairs(found) do found[index] = message.id end
  return found
end

function run.Waiting(name, limit)
  local inbox, ids = inbox_named(name), {}
  if not inbox then return ids end
  write_fresh(inbox)
  for _, place in ipairs({ READY, DELAYED }) do
    for priority = STEER, NORMAL do
      for _, member in ipairs(places:under(place_prefix(inbox, place, priority), limit)) do
        ids[#ids + 1] = tonumber(member:sub(-DIGITS), 16)
      end
    end
  end
  table.sort(ids)
  for index = #ids, limit + 1, -1 do ids[index] = nil end
  return ids
end

function run.Holds(name, ids)
  if #run.Unacked(name, ids) < #ids then return {}, 'stale' end
end

local function has_room(inbox, normal, steer, size)
  return (normal == 0 or inbox.count[NORMAL] + normal <= max_normal)
    and (steer == 0 or inbox.count[STEER] + steer <= max_steer)
    and inbox.size + size <= max_inbox_bytes
end

-- Returns the inbox that will accept these messages, or else the details and name of a refusal.
local function recipient(name, strict, normal, steer, size)
  local inbox = inbox_named(name) or not strict and inbox_named(ORCHESTRATOR)
  if not inbox then return { name, inbox_names() }, 'unknown_recipient' end
  if strict and inbox.sealed then return { name, {} }, 'recipient_gone' end
  if not has_room(inbox, normal, steer, size) then return { inbox.name, {} }, 'inbox_full' end
  return inbox
end

local function send(body, is_free)
  local actor = step.actor
  if actor.budget and not is_free then
    actor.budget, changed_inboxes[actor] = actor.budget - 1, true
  end
  return emit('message.sent', actor.name, body)
end

function run.Fits(name, normal, steer, size)
  local details, refusal = recipient(name, true, normal, steer, size)
  if refusal then return details, refusal end
end

function run.Enqueue(name, body, steer, strict, ttl, is_free)
  if step.actor.budget == 0 and not is_free then return {}, 'budget' end
  local inbox, refusal = recipient(name, strict, steer and 0 or 1, steer and 1 or 0, #body)
  if refusal then return inbox, refusal end
  add_message(inbox, send(body, is_free), body, steer and STEER or NORMAL, ttl)
end

function run.Broadcast(body, steer)
  if step.actor.budget == 0 then return {}, 'budget' end
  local names = inbox_names()
  if #body * (#names - 1) > BROADCAST_BYTES then return {}, 'limit' end
  local id, skipped = send(body), {}
  for _, name in ipairs(names) do
    local inbox = inbox_named(name)
    if inbox ~= step.actor then
      if has_room(inbox, steer and 0 or 1, steer and 1 or 0, #body) then
        add_message(inbox, id, body, steer and STEER or NORMAL)
      else
        skipped[#skipped + 1] = name
      end
    end
  end
  return skipped
end
