-- Where inboxes and messages are kept.

local loaded_inboxes, changed_inboxes = {}, {}
local stirred = {} -- the inboxes in which there may be something new to take

local function inbox_named(name)
  if loaded_inboxes[name] == nil then
    local packed = inboxes:get(name)
    local inbox = packed and { name = name }
    if packed then
      inbox.nonce, inbox.sealed, inbox.n, inbox.s, inbox.size, inbox.keys, inbox.budget =
        cmsgpack.unpack(packed)
    end
    loaded_inboxes[name] = inbox
  end
  return loaded_inboxes[name]
end

local function save_inboxes()
  for i in pairs(changed_inboxes) do
    inboxes:set(i.name, cmsgpack.pack(i.nonce, i.sealed, i.n, i.s, i.size, i.keys, i.budget))
    session.used = now
  end
  changed_inboxes = {}
  inboxes:flush()
end

local function inbox_names()
  save_inboxes()
  local names = redis.call('HKEYS', inboxes.key)
  inboxes:prefetch(names)
  return names
end

-- A message's priority is 's' or 'n'. Its place is the owner of its lease, or one of these.
local DELAYED, READY = '\1', '\2'

local function is_leased(message)
  return message.place ~= DELAYED and message.place ~= READY
end

local function place_prefix(inbox, place, priority)
  return inbox.name .. '\0' .. place .. '\0' .. (priority or '')
end

local function unlist(m)
  places:set(place_prefix(m.inbox, m.place, m.priority) .. m.digits, false)
  if m.place ~= READY or m.expires then timers:set(m.field, false) end
end

local function list(m, place, timer)
  m.place = place
  messages:set(m.field, cmsgpack.pack(m.at, m.priority, m.attempt, place, m.expires, m.size))
  places:set(place_prefix(m.inbox, place, m.priority) .. m.digits, '0')
  if timer then
    timers:set(m.field, timer)
    session.timer = math.min(session.timer, timer)
  end
end

local function move(message, place, timer)
  unlist(message)
  list(message, place, timer)
end

local function count_message(message, sign)
  local inbox = message.inbox
  inbox[message.priority] = inbox[message.priority] + sign
  inbox.size = inbox.size + sign * message.size
  changed_inboxes[inbox], stirred[inbox] = true, true
end

local function add_message(inbox, id, body, priority, ttl)
  local digits = hex(id)
  local message = {
    inbox = inbox, digits = digits, field = inbox.name .. '\0' .. digits, at = now,
    priority = priority, attempt = 0, expires = ttl and now + ttl or false, size = #body,
  }
  messages:set(message.field .. 'b', body)
  list(message, READY, message.expires)
  count_message(message, 1)
end

local function remove_message(message)
  unlist(message)
  messages:set(message.field, false)
  messages:set(message.field .. 'b', false)
  count_message(message, -1)
end

-- The messages, once each, whose ids these strings end with.
local function load_messages(inbox, members)
  local fields, seen, found = {}, {}, {}
  for index, member in ipairs(members) do
    fields[index] = inbox.name .. '\0' .. member:sub(-DIGITS)
  end
  messages:prefetch(fields)
  for _, field in ipairs(fields) do
    local packed = not seen[field] and messages:get(field)
    if packed then
      local at, priority, attempt, place, expires, size = cmsgpack.unpack(packed)
      local digits = field:sub(-DIGITS)
      seen[field], found[#found + 1] = true, {
        inbox = inbox, id = tonumber(digits, 16), digits = digits, field = field, at = at,
        priority = priority, attempt = attempt, place = place, expires = expires, size = size,
      }
    end
  end
  return found
end

local function oldest_first(found)
  table.sort(found, function(a, b) return a.id < b.id end)
  return found
end

local function messages_under(inbox, prefix)
  return oldest_first(load_messages(inbox, places:under(prefix)))
end

local function messages_by_id(inbox, ids)
  local members = {}
  for index, id in ipairs(ids) do members[index] = hex(id) end
  return oldest_first(load_messages(inbox, members))
end

local function id_list(found)
  local ids = {}
  for index, message in ipairs(found) do ids[index] = string.format('"%d"', message.id) end
  return '"ids":[' .. table.concat(ids, ',') .. ']}'
end
