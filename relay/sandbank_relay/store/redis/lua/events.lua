-- The log of events.

local function emit(kind, agent, data)
  session.clock = session.clock + 1
  local id, at = string.format('%d-0', session.clock), string.format('%d', now)
  redis.call('XADD', EVENT_LOG, id, 't', at, 'k', kind, 'a', agent or '', 'd', data)
  count(EVENTS, 1, #data)
  topics[EVENTS] = true
  return session.clock
end

function run.Emit(kind, agent, data)
  emit(kind, agent, data)
end

-- Calls `visit(seq, fields)` for at most `limit` events, until it returns true.
local function each_event(after, limit, visit)
  local tally = tally_of(EVENTS)
  local at_once = math.max(1, math.min(256, math.floor(PAGE_BYTES * tally[1] / (tally[2] + 1))))
  while limit > 0 and after < session.clock do
    local from = string.format('%d', after + 1)
    local entries = redis.call('XRANGE', EVENT_LOG, from, '+', 'COUNT', math.min(at_once, limit))
    if #entries == 0 then return end
    for _, entry in ipairs(entries) do
      after = tonumber(entry[1]:sub(1, -3))
      if visit(after, entry[2]) then return end
    end
    limit = limit - #entries
  end
end

function run.Events(after, limit)
  local found, room = {}, PAGE_BYTES
  each_event(after, limit, function(seq, fields)
    found[#found + 1] = { seq, tonumber(fields[2]), fields[4], fields[6], fields[8] }
    room = room - #fields[8]
    return room < 0
  end)
  return found
end

local function trim_events(tally)
  each_event(tally[3], tally[1], function(seq, fields)
    tally[1], tally[2], tally[3] = tally[1] - 1, tally[2] - #fields[8], seq
    return is_within_history(tally, 0)
  end)
  redis.call('XTRIM', EVENT_LOG, 'MINID', string.format('%d', tally[3] + 1))
end
