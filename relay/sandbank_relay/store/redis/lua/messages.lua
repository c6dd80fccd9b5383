-- How inboxes and messages are stored.
--
-- Every message has a *place*: it is ready, delayed, or leased to an owner. The sorted set `places`
-- lists an inbox's messages by place, then priority, then id.
--
-- An inbox has these fields, of which the first three are lists indexed by priority:
--   count   how many messages it holds
--   ready   how many of those are listed as ready in `places`
--   fresh   the messages added by this script call. They are written at its end, because most
--           are taken in the same call.
--   timer   a time no later than the end of its first lease

local STEER, NORMAL = 1, 2
local DELAYED, READY = '\1', '\2' -- any other place is the owner of a lease
local PRIORITY_MARKS = { '\0s', '\0n' }

local loaded_inboxes, changed_inboxes = {}, {}

local function make_inbox(name, nonce, sealed, counts, ready, size, keys, budget, timer)
  return {
    name = name, prefix = name .. '\0', nonce = nonce, sealed = sealed, count = counts,
    ready = ready, size = size, keys = keys, budget = budget, timer = timer,
    fresh = false, needs_wakeup = false, new_keys = false,
  }
end

local function inbox_named(name)
  if loaded_inboxes[name] == nil then
    local packed = inboxes:get(name)
    loaded_inboxes[name] = packed and make_inbox(name, cmsgpack.unpack(packed))
  end
  return loaded_inboxes[name]
end

local function is_leased(message)
  return message.place ~= DELAYED and message.place ~= READY
end

local function place_prefix(inbox, place, priority)
  return inbox.prefix .. place .. (priority and PRIORITY_MARKS[priority] or '\0')
end

local function set_timer(member, at)
  timers:set(member, at)
  session.timer = math.min(session.timer, at)
end

local function unlist(inbox, m)
  places:set(inbox.prefix .. m.place .. PRIORITY_MARKS[m.priority] .. m.digits, false)
  if m.place == READY then
    inbox.ready[m.priority], changed_inboxes[inbox] = inbox.ready[m.priority] - 1, true
    if m.deadline then timers:set(inbox.prefix .. m.digits, false) end
  end
end

-- The `deadline` of a ready message is when it expires. Otherwise it is when its lease or delay ends.
local function list(inbox, m, place, deadline)
  local field = inbox.prefix .. m.digits
  messages:set(field, cmsgpack.pack(m.at, m.priority, m.attempt, place, deadline, m.expires, m.size))
  places:set(inbox.prefix .. place .. PRIORITY_MARKS[m.priority] .. m.digits, '0')
  if m.body then messages:set(field .. 'b', m.body) end
  if place == READY then
    inbox.ready[m.priority], changed_inboxes[inbox] = inbox.ready[m.priority] + 1, true
    if deadline then set_timer(field, deadline) end
  elseif deadline < inbox.timer then
    inbox.timer, changed_inboxes[inbox] = deadline, true
    set_timer(inbox.name, deadline)
  end
end

local function move(inbox, message, place, deadline)
  if message.place then unlist(inbox, message) end
  list(inbox, message, place, deadline)
end

local function count_message(inbox, message, sign)
  inbox.count[message.priority] = inbox.count[message.priority] + sign
  inbox.size, inbox.needs_wakeup, changed_inboxes[inbox] = inbox.size + sign * message.size, true, true
end

local function add_message(inbox, id, body, priority, ttl)
  local message = {
    id = id, digits = hex(id), at = now, priority = priority, attempt = 0,
    expires = ttl and now + ttl or false, size = #body, body = body,
  }
  inbox.fresh = inbox.fresh or { {}, {}, first = id }
  table.insert(inbox.fresh[priority], message)
  count_message(inbox, message, 1)
end

local function remove_message(inbox, message)
  if message.place then
    local field = inbox.prefix .. message.digits
    unlist(inbox, message)
    messages:set(field, false)
    messages:set(field .. 'b', false)
  end
  count_message(inbox, message, -1)
end

local function write_fresh(inbox)
  for _, fresh in ipairs(inbox.fresh or {}) do
    for _, message in ipairs(fresh) do list(inbox, message, READY, message.expires) end
  end
  inbox.fresh = false
end

local function save_inboxes()
  for i in pairs(changed_inboxes) do
    write_fresh(i)
    local packed = cmsgpack.pack(i.nonce, i.sealed, i.count, i.ready, i.size, i.keys, i.budget, i.timer)
    inboxes:set(i.name, packed)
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

-- Loads the messages with these sorted ids, skipping repeated ids and messages that are gone.
local function load_messages(inbox, all_digits)
  local fields, found = {}, {}
  for index, digits in ipairs(all_digits) do fields[index] = inbox.prefix .. digits end
  messages:prefetch(fields)
  for index, digits in ipairs(all_digits) do
    local packed = digits ~= all_digits[index - 1] and messages:get(fields[index])
    if packed then
      local at, priority, attempt, place, deadline, expires, size = cmsgpack.unpack(packed)
      found[#found + 1] = {
        id = tonumber(digits, 16), digits = digits, at = at, priority = priority,
        attempt = attempt, place = place, deadline = deadline, expires = expires, size = size,
      }
    end
  end
  return found
end

-- Loads the messages that these members of `places` refer to.
local function messages_at(inbox, members)
  for index, member in ipairs(members) do members[index] = member:sub(-DIGITS) end
  return load_messages(inbox, members)
end

local function oldest_first(found)
  table.sort(found, function(a, b) return a.id < b.id end)
  return found
end

-- Loads the inbox's leased and delayed messages.
local function hidden_messages(inbox)
  local before_ready = place_prefix(inbox, READY):sub(#inbox.prefix + 1)
  local members = places:under(inbox.prefix, nil, nil, before_ready)
  for _, member in ipairs(places:under(inbox.prefix, nil, place_prefix(inbox, READY) .. '\255')) do
    members[#members + 1] = member
  end
  return oldest_first(messages_at(inbox, members))
end

local function messages_by_id(inbox, ids)
  table.sort(ids)
  if inbox.fresh and (ids[#ids] or 0) >= inbox.fresh.first then write_fresh(inbox) end
  local all_digits = {}
  for index, id in ipairs(ids) do all_digits[index] = hex(id) end
  return load_messages(inbox, all_digits)
end

local function id_list(found)
  local ids = {}
  for index, message in ipairs(found) do ids[index] = string.format('%d', message.id) end
  return '"ids":["' .. table.concat(ids, '","') .. '"]}'
end
