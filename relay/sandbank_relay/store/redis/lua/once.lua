-- Idempotency keys. To forget the oldest keys first, `once_order` lists them in order of use, with
-- one member for all the keys that an inbox used in one script call.

local FORGOTTEN_AT_ONCE = 500

-- Returns the stamp and result of the actor's earlier step with this key, if there was one.
local function recall(field)
  local packed = once:get(field)
  if not packed then return end
  local number, at, stamp, result = cmsgpack.unpack(packed)
  if number >= step.actor.keys - IDEMPOTENCY_KEYS and at > now - IDEMPOTENCY_MS then
    return stamp, result
  end
end

local function save_keys(inbox)
  if inbox.new_keys then
    once_order:set(inbox.prefix .. hex(inbox.keys) .. cmsgpack.pack(inbox.new_keys), '0')
    inbox.new_keys = false
  end
end

local function forget_keys(inbox, last_number)
  save_keys(inbox)
  local fields = {}
  for _, member in ipairs(once_order:under(inbox.prefix, nil, nil, hex(last_number) .. '\255')) do
    for _, field in ipairs(cmsgpack.unpack(member:sub(#inbox.prefix + DIGITS + 1))) do
      fields[#fields + 1] = field
    end
    once_order:set(member, false)
  end
  once:prefetch(fields)
  for _, field in ipairs(fields) do -- a key that was used again has a later number
    local packed = once:get(field)
    if packed and cmsgpack.unpack(packed) <= last_number then once:set(field, false) end
  end
end

local function remember(field, result)
  local actor = step.actor
  actor.keys, actor.new_keys, changed_inboxes[actor] = actor.keys + 1, actor.new_keys or {}, true
  table.insert(actor.new_keys, field)
  once:set(field, cmsgpack.pack(actor.keys, now, step.stamp, result))
  if actor.keys % FORGOTTEN_AT_ONCE == 0 and actor.keys > IDEMPOTENCY_KEYS then
    forget_keys(actor, actor.keys - IDEMPOTENCY_KEYS - 1)
  end
end
