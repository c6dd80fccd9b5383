-- Hashes and sorted sets that buffer their writes, so that many steps share a few commands.

local CHUNK = 1000 -- `unpack` cannot spread a long list

local function in_chunks(command, key, arguments)
  for first = 1, #arguments, CHUNK do
    redis.call(command, key, unpack(arguments, first, math.min(first + CHUNK - 1, #arguments)))
  end
end

-- A hash with a cache. `get` returns false for a missing field, and setting false deletes a field.
local Hash = {}
Hash.__index = Hash

local function hash(key)
  return setmetatable({ key = key, known = {}, changed = {} }, Hash)
end

function Hash:get(field)
  if self.known[field] == nil then
    self.known[field] = redis.call('HGET', self.key, field)
  end
  return self.known[field]
end

function Hash:prefetch(fields)
  local known, missing = self.known, {}
  for _, field in ipairs(fields) do
    if known[field] == nil then missing[#missing + 1] = field end
  end
  for first = 1, #missing, CHUNK do
    local last = math.min(first + CHUNK - 1, #missing)
    for offset, value in ipairs(redis.call('HMGET', self.key, unpack(missing, first, last))) do
      known[missing[first + offset - 1]] = value
    end
  end
end

function Hash:set(field, value)
  self.known[field], self.changed[field] = value, value
end

function Hash:flush()
  if next(self.changed) == nil then return end
  local written, deleted = {}, {}
  for field, value in pairs(self.changed) do
    if value then
      written[#written + 1] = field
      written[#written + 1] = value
    else
      deleted[#deleted + 1] = field
    end
  end
  in_chunks('HSET', self.key, written)
  in_chunks('HDEL', self.key, deleted)
  self.changed = {}
end

-- A set is ordered either by score, or by its members' bytes with every score '0'.
local Sorted = {}
Sorted.__index = Sorted

local function sorted(key)
  return setmetatable({ key = key, changed = {} }, Sorted)
end

-- A score of false removes the member.
function Sorted:set(member, score)
  self.changed[member] = score
end

function Sorted:flush()
  if next(self.changed) == nil then return end
  local added, removed = {}, {}
  for member, score in pairs(self.changed) do
    if score then
      added[#added + 1] = score
      added[#added + 1] = member
    else
      removed[#removed + 1] = member
    end
  end
  in_chunks('ZADD', self.key, added)
  in_chunks('ZREM', self.key, removed)
  self.changed = {}
end

-- Returns the members that start with `prefix`, from after the member `after` to `prefix .. last`.
function Sorted:under(prefix, limit, after, last)
  self:flush()
  local from, to = after and '(' .. after or '[' .. prefix, '[' .. prefix .. (last or '\255')
  return redis.call('ZRANGEBYLEX', self.key, from, to, 'LIMIT', '0', limit or '-1')
end

function Sorted:count_under(prefix)
  self:flush()
  return redis.call('ZLEXCOUNT', self.key, '[' .. prefix, '[' .. prefix .. '\255')
end

function Sorted:up_to(score, limit)
  self:flush()
  return redis.call('ZRANGEBYSCORE', self.key, '-inf', score, 'LIMIT', '0', limit)
end

function Sorted:lowest_score()
  self:flush()
  return tonumber(redis.call('ZRANGE', self.key, '0', '0', 'WITHSCORES')[2])
end
