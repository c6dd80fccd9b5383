-- The event log, a Redis stream. The events of one script call are stored together as one entry,
-- called a block, whose id is the seq of its last event.

local FIELDS = 3 -- kind, agent and data
local BLOCK_EVENTS, BLOCK_BYTES = 256, 128 * 1024
local BLOCKS_AT_ONCE = 32

local block, block_bytes, seqs = {}, 0, {}

local function save_events()
  if not seqs[1] then return end
  local id, size = string.format('%d-0', seqs[#seqs]), cmsgpack.pack(#seqs, block_bytes)
  redis.call('XADD', EVENT_LOG, id, 'size', size, 'events', cmsgpack.pack(now, seqs, block))
  count(EVENTS, #seqs, block_bytes)
  topics[EVENTS] = true
  block, block_bytes, seqs = {}, 0, {}
end

local function emit(kind, agent, data)
  local seq, index = session.clock + 1, #seqs
  session.clock, seqs[index + 1], block_bytes = seq, seq, block_bytes + #data
  block[index * FIELDS + 1], block[index * FIELDS + 2], block[index * FIELDS + 3] = kind, agent, data
  if index + 1 == BLOCK_EVENTS or block_bytes > BLOCK_BYTES then save_events() end
  return seq
end

function run.Emit(kind, agent, data)
  emit(kind, agent or '', data)
end

function run.Count(kind)
  if kind == EVENTS then save_events() end
  return { unpack(tally_of(kind)) }
end

-- Calls `visit(last seq, size, events)` for each block that ends after the seq `after`, until
-- `visit` returns true.
local function each_block(after, visit)
  local at_once = 1 -- a block may be as large as a request
  while after < session.clock do
    local from = string.format('%d', after + 1)
    local entries, bytes = redis.call('XRANGE', EVENT_LOG, from, '+', 'COUNT', at_once), 0
    for _, entry in ipairs(entries) do
      after, bytes = tonumber(entry[1]:sub(1, -3)), bytes + #entry[2][4]
      if visit(after, entry[2][2], entry[2][4]) then return end
    end
    if #entries < at_once then return end
    at_once = math.max(1, math.min(BLOCKS_AT_ONCE, math.floor(at_once * BLOCK_BYTES / bytes)))
  end
end

-- Calls `visit(seq, at, kind, agent, data)` for each of a block's events after the seq `after`,
-- until `visit` returns true.
local function each_event(packed, after, visit)
  local at, numbers, fields = cmsgpack.unpack(packed)
  for index, seq in ipairs(numbers) do
    local last = index * FIELDS
    if seq > after and visit(seq, at, unpack(fields, last - 2, last)) then return true end
  end
end

function run.Events(after, limit)
  save_events()
  after = math.max(after, tally_of(EVENTS)[3])
  local found, room = {}, PAGE_BYTES
  each_block(after, function(_, _, packed)
    return each_event(packed, after, function(seq, at, kind, agent, data)
      found[#found + 1], room = { seq, at, kind, agent, data }, room - #data
      return room < 0 or #found == limit
    end)
  end)
  return found
end

-- Only whole blocks can be deleted. The tally records the last seq that was trimmed, and readers
-- skip the events up to it that remain in the oldest block.
local function trim_events(tally)
  local is_whole = false
  each_block(tally[3], function(last, size, packed)
    local events, bytes = cmsgpack.unpack(size)
    local rest = { tally[1] - events, tally[2] - bytes }
    if is_whole and not is_within_history(rest, 0) then
      tally[1], tally[2], tally[3] = rest[1], rest[2], last
      return false
    end
    is_whole = true
    return each_event(packed, tally[3], function(seq, _, _, _, data)
      tally[1], tally[2], tally[3] = tally[1] - 1, tally[2] - #data, seq
      return is_within_history(tally, 0)
    end)
  end)
  redis.call('XTRIM', EVENT_LOG, 'MINID', string.format('%d', tally[3] + 1))
end
