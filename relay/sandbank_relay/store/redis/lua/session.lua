-- One session's keys and counters. keys.py names the keys, in this order.

local head = hash(KEYS[1]) --        '' -> the counters below; kind -> its tally; see also failover.lua
local inboxes = hash(KEYS[2]) --     name -> inbox
local messages = hash(KEYS[3]) --    inbox \0 id -> message; the same with 'b' appended -> its body
local places = sorted(KEYS[4]) --    inbox \0 place \0 priority id
local timers = sorted(KEYS[5]) --    inbox, by its timer; inbox \0 id, by when it expires
local once = hash(KEYS[6]) --        inbox \0 key -> the first outcome
local once_order = sorted(KEYS[7]) -- inbox \0 number keys
local records = hash(KEYS[8]) --     kind \0 key -> record; the same with \0 appended -> its value
local by_key = sorted(KEYS[9]) --    kind \0 key
local by_version = sorted(KEYS[10]) -- kind \0 version key
local dues = sorted(KEYS[11]) --     kind \0 key, by when it is due
local EVENT_LOG = KEYS[12] --        a stream of blocks of events

local NEVER = 2 ^ 53
local DIGITS = 14

-- Formats a number so that sorting the texts sorts the numbers.
local function hex(number)
  return string.format('%014x', number < NEVER and number or NEVER)
end

local max_normal, max_steer, max_inbox_bytes, max_history, max_history_bytes,
  trims_letters, node_id, channel = cmsgpack.unpack(ARGV[1])

local time = redis.call('TIME')
local microseconds = time[1] * 1000000 + time[2]
local now = math.floor(microseconds / 1000)

-- `clock` is the last id, version or event number that was given out. `timer` is no later than the
-- first deadline of any message, and `due` no later than the first deadline of any record.
-- `revision` rises with every wake-up, so that a node can tell when it has missed one.
local session = { clock = 0, used = now, timer = NEVER, due = NEVER, revision = 0 }
local NUMBERING = '\0numbering'
head:prefetch({ '', NUMBERING })
local stored_counters = head:get('')
local exists = stored_counters ~= false
if exists then
  session.clock, session.used, session.timer, session.due, session.revision =
    cmsgpack.unpack(stored_counters)
end

local function pack_counters()
  return cmsgpack.pack(session.clock, session.used, session.timer, session.due, session.revision)
end

local function raise_revision()
  session.revision = math.max(session.revision + 1, microseconds)
end

local step = {} -- the running step's stamp, stamp_is_used and actor
local topics = {}

-- Guards and operations by the name of their class in steps.py, with its fields as arguments.
-- To refuse a step, such a function returns the details and the name of the refusal.
local run = {}

local tallies, changed_tallies = {}, {}

local function tally_of(kind)
  if not tallies[kind] then
    local packed = head:get(kind)
    tallies[kind] = packed and { cmsgpack.unpack(packed) } or { 0, 0, 0 }
  end
  return tallies[kind] -- count, size, forgotten
end

local function count(kind, items, size)
  local tally = tally_of(kind)
  tally[1], tally[2] = tally[1] + items, tally[2] + size
  changed_tallies[kind] = tally
end

local function is_within_history(tally, slack)
  return tally[1] <= max_history + math.floor(max_history * slack)
    and tally[2] <= max_history_bytes + math.floor(max_history_bytes * slack)
end

function run.Used()
  return session.used
end
