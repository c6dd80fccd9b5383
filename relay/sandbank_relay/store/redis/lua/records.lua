-- Records. In this file, a record's `name` is its kind and its key, joined by \0.

-- Returns a record's version, time of writing, due time and size, or nothing if it does not exist.
local function describe(name)
  local packed = records:get(name)
  if packed then return cmsgpack.unpack(packed) end
end

local function version_of(kind, key)
  return describe(kind .. '\0' .. key) or 0
end

local function delete(kind, key)
  local name = kind .. '\0' .. key
  local version, _, due, size = describe(name)
  if not version then return end
  records:set(name, false)
  records:set(name .. '\0', false)
  by_key:set(name, false)
  by_version:set(kind .. '\0' .. hex(version) .. key, false)
  if due then dues:set(name, false) end
  count(kind, -1, -size)
end

local function set_due(name, due)
  dues:set(name, due)
  session.due = math.min(session.due, due)
end

local function put(kind, key, value, due, version)
  delete(kind, key)
  local name = kind .. '\0' .. key
  records:set(name, cmsgpack.pack(version, now, due or false, #value))
  records:set(name .. '\0', value)
  by_key:set(name, '0')
  by_version:set(kind .. '\0' .. hex(version) .. key, '0')
  if due then set_due(name, due) end
  count(kind, 1, #value)
end

local function numbered(key, number)
  return string.format('%s%016d', key, number)
end

local function make_due(kind, key)
  local name = kind .. '\0' .. key
  local version, written, _, size = describe(name)
  if version then
    records:set(name, cmsgpack.pack(version, written, now, size))
    set_due(name, now)
  end
end

-- Loads these records, and stops after the one that brings their total size over PAGE_BYTES.
local function page(names)
  records:prefetch(names)
  local found, values, room = {}, {}, PAGE_BYTES
  for index, name in ipairs(names) do
    local version, written, due, size = describe(name)
    local kind, key = name:match('^(%Z*)%z(.*)$')
    found[index], values[index] = { kind, key, version, written, due }, name .. '\0'
    room = room - size
    if room < 0 then break end
  end
  records:prefetch(values)
  for index, record in ipairs(found) do record[6] = records:get(values[index]) end
  return found
end

-- Calls `visit(key, version)` for the records past a version, in order, until it returns true.
local function each_since(kind, version, visit)
  local prefix = kind .. '\0'
  local after = prefix .. hex(version) .. '\255'
  while after do
    local members = by_version:under(prefix, 256, after)
    for _, member in ipairs(members) do
      local key, digits = member:sub(#prefix + DIGITS + 1), member:sub(#prefix + 1, #prefix + DIGITS)
      if visit(key, tonumber(digits, 16)) then return end
    end
    after = members[256]
  end
end

local function names_since(kind, after, prefix, limit)
  local names = {}
  each_since(kind, after, function(key)
    if key:sub(1, #prefix) == prefix then names[#names + 1] = kind .. '\0' .. key end
    return #names >= limit
  end)
  return names
end

local function trim_records(kind, tally)
  each_since(kind, 0, function(key, version)
    if is_within_history(tally, 0) and version ~= tally[3] then return true end
    delete(kind, key)
    tally[3] = version
  end)
end

function run.Version(kind, key, version)
  if version_of(kind, key) ~= version then return {}, 'stale' end
end

function run.Unchanged(kind, prefix, since)
  if names_since(kind, since, prefix, 1)[1] then return {}, 'stale' end
end

function run.Exists(kind, key)
  if version_of(kind, key) == 0 then return {}, 'missing' end
end

function run.Below(kind, key, limit)
  if tally_of(kind)[1] >= limit and version_of(kind, key) == 0 then return {}, 'limit' end
end

function run.Room(kind, size, limit)
  if tally_of(kind)[2] + size > limit then return {}, 'limit' end
end

function run.Get(kind, key)
  return version_of(kind, key) > 0 and page({ kind .. '\0' .. key })[1]
end

function run.Scan(kind, prefix, after, limit)
  local first = kind .. '\0'
  return page(by_key:under(first .. prefix, limit, after ~= '' and first .. after))
end

function run.Keys(kind, prefix)
  local keys = by_key:under(kind .. '\0' .. prefix)
  for index, name in ipairs(keys) do keys[index] = name:sub(#kind + 2) end
  return keys
end

function run.Since(kind, after, prefix, limit)
  return page(names_since(kind, after, prefix, limit))
end

function run.Put(kind, key, value, due_in, is_numbered)
  key = is_numbered and numbered(key, step.stamp) or key
  put(kind, key, value, due_in and now + due_in, step.stamp)
  step.stamp_is_used = true
end

run.Delete = delete
