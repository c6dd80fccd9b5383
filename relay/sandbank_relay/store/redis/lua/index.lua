-- The index of all sessions and nodes. ARGV[1] names the action, and ARGV[2] holds its arguments.

local FORMAT_KEY, NODES, SESSIONS, USED, DUE = unpack(KEYS)
local NODE_MEMORY_MS = 600000

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local actions = {}

function actions.format()
  redis.call('SETNX', FORMAT_KEY, FORMAT)
  return tonumber(redis.call('GET', FORMAT_KEY))
end

function actions.beat(node, channel)
  actions.format()
  redis.call('ZADD', NODES, now, node)
  redis.call('ZREMRANGEBYSCORE', NODES, '-inf', now - NODE_MEMORY_MS)
  redis.pcall('PUBLISH', channel, '') -- shows subscribers that their connection works
  return redis.call('ZRANGE', NODES, 0, -1, 'WITHSCORES')
end

local function note(session, used, due)
  redis.call('ZADD', SESSIONS, 0, session)
  redis.call('ZADD', USED, 'GT', used, session)
  if due then redis.call('ZADD', DUE, 'LT', due, session) end
end

function actions.note(notes)
  for _, fields in ipairs(notes) do note(unpack(fields, 1, 3)) end
end

function actions.pop_due()
  local due = redis.call('ZRANGEBYSCORE', DUE, '-inf', now, 'LIMIT', 0, 1000)
  if due[1] then redis.call('ZREM', DUE, unpack(due)) end
  return due
end

-- Lists the session and returns 1, unless it is new and `limit` sessions are listed already.
function actions.admit(session, limit)
  if redis.call('ZSCORE', SESSIONS, session) then return 1 end
  if limit and redis.call('ZCARD', SESSIONS) >= limit then return 0 end
  note(session, now)
  return 1
end

function actions.list(after, limit)
  return redis.call('ZRANGEBYLEX', SESSIONS, '(' .. after, '+', 'LIMIT', 0, limit)
end

function actions.unused(ttl, limit)
  return { now - ttl, redis.call('ZRANGEBYSCORE', USED, '-inf', now - ttl, 'LIMIT', 0, limit) }
end

function actions.forget(session)
  for _, key in ipairs({ SESSIONS, USED, DUE }) do redis.call('ZREM', key, session) end
end

return actions[ARGV[1]](unpack(cmsgpack.unpack(ARGV[2])))
