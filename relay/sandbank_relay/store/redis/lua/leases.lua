-- How leases end: in an acknowledgement, another attempt or a dead letter.

local EXPIRED_AT_ONCE = 5000 -- Redis serves nobody else while a script runs

local buried = 0

local function bury(inbox, m, reason)
  buried = buried + 1
  local body = messages:get(inbox.prefix .. m.digits .. 'b')
  remove_message(inbox, m)
  local seq = emit('message.dead', inbox.name, '{"reason":"' .. reason .. '",' .. id_list({ m }))
  local letter = string.format(
    '{"inbox":%s,"reason":"%s","id":%d,"at":%d,"steer":%s,"attempt":%d,"body":',
    cjson.encode(inbox.name), reason, m.id, m.at, tostring(m.priority == STEER), m.attempt
  )
  put(LETTER, string.format('%d', seq), letter .. body .. '}', false, seq)
  make_due(QUESTION, numbered('', m.id))
end

local function has_expired(message)
  return message.expires and message.expires <= now
end

-- Makes a message ready again, unless its attempts or its time are used up.
local function end_lease(inbox, message)
  if message.attempt >= DELIVERY_ATTEMPTS then
    bury(inbox, message, 'attempts')
  elseif has_expired(message) then
    bury(inbox, message, 'expired')
  else
    move(inbox, message, READY, message.expires)
    inbox.needs_wakeup = true
  end
end

-- Ends the inbox's leases that have run out. Returns how many messages it had to read.
local function expire_leases(inbox)
  local hidden = hidden_messages(inbox)
  inbox.timer, changed_inboxes[inbox] = NEVER, true
  for _, message in ipairs(hidden) do
    if message.deadline <= now then
      end_lease(inbox, message)
    else
      inbox.timer = math.min(inbox.timer, message.deadline)
    end
  end
  timers:set(inbox.name, inbox.timer < NEVER and inbox.timer)
  return #hidden
end

local function expire_messages()
  if session.timer > now then return end
  local work = 0
  for _, member in ipairs(timers:up_to(now, EXPIRED_AT_ONCE)) do
    local name, digits = member:match('^(%Z*)%z?(.*)$')
    local inbox = inbox_named(name)
    if digits == '' then
      work = work + expire_leases(inbox)
    else
      end_lease(inbox, load_messages(inbox, { digits })[1])
    end
    if work > EXPIRED_AT_ONCE then break end
  end
  session.timer = timers:lowest_score() or NEVER
end

function run.Ack(ids)
  local inbox = step.actor
  local found = messages_by_id(inbox, ids)
  for _, message in ipairs(found) do remove_message(inbox, message) end
  if found[1] then emit('message.acked', inbox.name, '{' .. id_list(found)) end
end

function run.Nack(ids, delay)
  local inbox = step.actor
  for _, message in ipairs(messages_by_id(inbox, ids)) do
    if is_leased(message) and delay > 0 then
      move(inbox, message, DELAYED, now + delay)
      inbox.needs_wakeup = true
    elseif is_leased(message) then
      end_lease(inbox, message)
    end
  end
end

function run.Extend(ids, lease)
  for _, message in ipairs(messages_by_id(step.actor, ids)) do
    if is_leased(message) then move(step.actor, message, message.place, now + lease) end
  end
end

function run.Release(owner)
  local inbox = step.actor
  local owned = messages_at(inbox, places:under(place_prefix(inbox, owner)))
  for _, message in ipairs(oldest_first(owned)) do end_lease(inbox, message) end
end

function run.Expire(limit)
  expire_messages()
  session.due = dues:lowest_score() or NEVER
  return page(dues:up_to(now, limit))
end
