-- How leases end: in an acknowledgement, another attempt or a dead letter.

local TIMERS_AT_ONCE = 5000 -- Redis serves nobody else while a script runs

local function bury(m, reason)
  local body = messages:get(m.field .. 'b')
  remove_message(m)
  local seq = emit('message.dead', m.inbox.name, '{"reason":"' .. reason .. '",' .. id_list({ m }))
  local letter = string.format(
    '{"inbox":%s,"reason":"%s","id":%d,"at":%d,"steer":%s,"attempt":%d,"body":',
    cjson.encode(m.inbox.name), reason, m.id, m.at, tostring(m.priority == 's'), m.attempt
  )
  put(LETTER, string.format('%d', seq), letter .. body .. '}', false, seq)
  make_due(QUESTION, numbered('', m.id))
end

local function has_expired(message)
  return message.expires and message.expires <= now
end

-- Makes a message ready again, unless its attempts or its time are used up.
local function end_lease(message)
  if message.attempt >= DELIVERY_ATTEMPTS then
    bury(message, 'attempts')
  elseif has_expired(message) then
    bury(message, 'expired')
  else
    move(message, READY, message.expires)
    stirred[message.inbox] = true
  end
end

local function expire_messages()
  if session.timer > now then return end
  for _, field in ipairs(timers:up_to(now, TIMERS_AT_ONCE)) do
    end_lease(load_messages(inbox_named(field:sub(1, -DIGITS - 2)), { field })[1])
  end
  session.timer = timers:lowest_score() or NEVER
end

function run.Ack(ids)
  local found = messages_by_id(step.actor, ids)
  for _, message in ipairs(found) do remove_message(message) end
  if found[1] then emit('message.acked', step.actor.name, '{' .. id_list(found)) end
end

function run.Nack(ids, delay)
  for _, message in ipairs(messages_by_id(step.actor, ids)) do
    if is_leased(message) and delay > 0 then
      move(message, DELAYED, now + delay)
      stirred[step.actor] = true
    elseif is_leased(message) then
      end_lease(message)
    end
  end
end

function run.Extend(ids, lease)
  for _, message in ipairs(messages_by_id(step.actor, ids)) do
    if is_leased(message) then move(message, message.place, now + lease) end
  end
end

function run.Release(owner)
  for _, message in ipairs(messages_under(step.actor, place_prefix(step.actor, owner))) do
    end_lease(message)
  end
end

function run.Expire(limit)
  expire_messages()
  session.due = dues:lowest_score() or NEVER
  return page(dues:up_to(now, limit))
end
