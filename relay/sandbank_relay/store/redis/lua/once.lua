-- Idempotency keys.

local FORGOTTEN_AT_ONCE = 500

-- The stamp and result of the actor's earlier step with this key, if there was one.
local function recall(key)
  local packed = once:get(step.actor.name .. '\0' .. key)
  if not packed then return end
  local number, at, stamp, result = cmsgpack.unpack(packed)
  if number >= step.actor.keys - IDEMPOTENCY_KEYS and at > now - IDEMPOTENCY_MS then
    return stamp, result
  end
end

local function forget_keys(inbox, last_number)
  local prefix = inbox.name .. '\0'
  local members, fields = once_order:under(prefix, nil, nil, hex(last_number) .. '\255'), {}
  for index, member in ipairs(members) do
    fields[index] = prefix .. member:sub(#prefix + DIGITS + 1)
    once_order:set(member, false)
  end
  once:prefetch(fields)
  for _, field in ipairs(fields) do -- a key that was used again has a later number
    local packed = once:get(field)
    if packed and cmsgpack.unpack(packed) <= last_number then once:set(field, false) end
  end
end

local function remember(key, result)
  local actor = step.actor
  actor.keys, changed_inboxes[actor] = actor.keys + 1, true
  once:set(actor.name .. '\0' .. key, cmsgpack.pack(actor.keys, now, step.stamp, result))
  once_order:set(actor.name .. '\0' .. hex(actor.keys) .. key, '0')
  if actor.keys % FORGOTTEN_AT_ONCE == 0 and actor.keys > IDEMPOTENCY_KEYS then
    forget_keys(actor, actor.keys - IDEMPOTENCY_KEYS - 1)
  end
end
