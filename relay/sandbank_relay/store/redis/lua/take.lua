-- Handing out messages. Within each priority, stored messages go before those added by this call.

-- Adds candidates to `taken` until it has `limit` messages or exceeds `room` bytes. Returns the
-- room that is left.
local function pick(taken, candidates, limit, room)
  for _, message in ipairs(candidates) do
    if room < 0 or #taken >= limit then break end
    if message.place ~= READY or not has_expired(message) then
      taken[#taken + 1], room = message, room - message.size
    end
  end
  return room
end

local function candidates(place, priority, limit, after, upto)
  local prefix = place_prefix(step.actor, place, priority)
  return messages_at(step.actor, places:under(prefix, limit, prefix .. hex(after), upto and hex(upto)))
end

local function pick_ready(taken, priority, limit, room, after, upto)
  local inbox, most = step.actor, limit - #taken
  if inbox.ready[priority] > 0 then
    room = pick(taken, candidates(READY, priority, most, after, upto), limit, room)
  end
  if inbox.fresh and inbox.ready[priority] < most then
    local fresh, before, left = inbox.fresh[priority], #taken, {}
    room = pick(taken, fresh, limit, room)
    for index = #taken - before + 1, #fresh do left[#left + 1] = fresh[index] end
    inbox.fresh[priority] = left
  end
  return room
end

-- The reply is one flat list, which Redis sends much faster than a list of lists.
local function reply_with(taken, again)
  local prefix, fields, reply = step.actor.prefix, {}, { again }
  for _, message in ipairs(taken) do
    if not message.body then fields[#fields + 1] = prefix .. message.digits .. 'b' end
  end
  messages:prefetch(fields)
  for index, m in ipairs(taken) do
    local last = index * 5 + 1
    reply[last - 4], reply[last - 3], reply[last - 2] = m.id, m.at, m.priority == STEER and 1 or 0
    reply[last - 1], reply[last] = m.attempt, m.body or messages:get(prefix .. m.digits .. 'b')
  end
  return reply
end

local function take_again(limit, size, lease, owner, after)
  local owned, held = candidates(owner, STEER, limit, after), {}
  for _, message in ipairs(candidates(owner, NORMAL, limit, after)) do owned[#owned + 1] = message end
  pick(held, oldest_first(owned), limit, size)
  for _, message in ipairs(held) do move(step.actor, message, owner, now + lease) end
  table.sort(held, function(a, b)
    if a.priority == b.priority then return a.id < b.id end
    return a.priority == STEER
  end)
  return held
end

function run.Take(limit, size, lease, owner, window, resume, after, upto)
  local inbox = step.actor
  expire_messages()
  local taken = resume and lease and take_again(limit, size, lease, owner, resume) or {}
  if taken[1] then return reply_with(taken, 1) end
  if after > 0 or upto then write_fresh(inbox) end
  for priority = STEER, NORMAL do
    local most = inbox.count[priority] > 0 and limit - #taken or 0
    if window and most > 0 and inbox.count[priority] > window then
      most = math.min(most, window - places:count_under(place_prefix(inbox, owner, priority)))
    end
    if most > 0 then size = pick_ready(taken, priority, #taken + most, size, after, upto) end
  end
  for _, message in ipairs(taken) do message.attempt = message.attempt + 1 end
  local reply = reply_with(taken, 0)
  for _, message in ipairs(taken) do
    if lease then move(inbox, message, owner, now + lease) else remove_message(inbox, message) end
  end
  if taken[1] then emit('message.delivered', inbox.name, '{' .. id_list(taken)) end
  return reply
end
