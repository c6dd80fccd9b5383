-- Handing out messages.

-- Moves candidates to `taken` until it has `limit` or passes its room. Gives the room left.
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
  local members = places:under(prefix, limit, prefix .. hex(after), upto and hex(upto))
  return load_messages(step.actor, members)
end

local function with_bodies(taken)
  local fields, rows = {}, {}
  for index, message in ipairs(taken) do fields[index] = message.field .. 'b' end
  messages:prefetch(fields)
  for index, m in ipairs(taken) do
    rows[index] = { m.id, m.at, m.priority == 's' and 1 or 0, m.attempt, messages:get(fields[index]) }
  end
  return rows
end

local function take_again(limit, size, lease, owner, after)
  local owned, held = candidates(owner, 's', limit, after), {}
  for _, message in ipairs(candidates(owner, 'n', limit, after)) do owned[#owned + 1] = message end
  pick(held, oldest_first(owned), limit, size)
  for _, message in ipairs(held) do move(message, owner, now + lease) end
  table.sort(held, function(a, b)
    if a.priority == b.priority then return a.id < b.id end
    return a.priority == 's'
  end)
  return held
end

function run.Take(limit, size, lease, owner, window, resume, after, upto)
  local inbox = step.actor
  expire_messages()
  local taken = resume and lease and take_again(limit, size, lease, owner, resume) or {}
  if taken[1] then return { with_bodies(taken), 1 } end
  for _, priority in ipairs({ 's', 'n' }) do
    local most = inbox[priority] > 0 and limit - #taken or 0
    if window and most > 0 then
      most = math.min(most, window - places:count_under(place_prefix(inbox, owner, priority)))
    end
    if most > 0 then size = pick(taken, candidates(READY, priority, most, after, upto), limit, size) end
  end
  for _, message in ipairs(taken) do message.attempt = message.attempt + 1 end
  local rows = with_bodies(taken)
  for _, message in ipairs(taken) do
    if lease then move(message, owner, now + lease) else remove_message(message) end
  end
  if taken[1] then emit('message.delivered', inbox.name, '{' .. id_list(taken)) end
  return { rows, 0 }
end
