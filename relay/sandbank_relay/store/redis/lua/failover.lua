-- Keeps a session from using a number twice, and makes WAIT cover what a commit has only read.
--
-- Ids, versions, fences and event numbers all come from the session's clock. A promoted replica or
-- a restarted server may lack the last writes, and so have an older clock. Both get a new
-- replication id. When a session finds that the id has changed, it moves its clock forward to a
-- value that depends only on the time: its age in milliseconds, multiplied by NUMBERS_PER_MS. No
-- session counts that fast, so the value is above every earlier number, even if the record of an
-- earlier jump was lost too.

local NUMBERS_PER_MS = 200
local FALLBACK_JUMP = 1e9 -- for a server whose time is behind that of the previous one

local replication = redis.call('INFO', 'replication')
local replication_id = replication:match('master_replid:(%x+)') or ''

local function pack_numbering(start)
  return cmsgpack.pack(replication_id, start)
end

if exists then
  -- A session from before this field gets the start that fits its clock, on every server alike.
  local last_id, start = nil, session.used - math.ceil(session.clock / NUMBERS_PER_MS)
  if head:get(NUMBERING) then last_id, start = cmsgpack.unpack(head:get(NUMBERING)) end
  if last_id ~= replication_id then
    local by_time = (now - start) * NUMBERS_PER_MS
    session.clock = by_time > session.clock and by_time or session.clock + FALLBACK_JUMP
    raise_revision() -- so that listeners look at what the new server has
    stored_counters = pack_counters()
    -- A full Redis refuses this, and can still be read. The next call then jumps further.
    redis.pcall('HSET', head.key, '', stored_counters, NUMBERING, pack_numbering(start))
  end
end

local function start_numbering()
  head:set(NUMBERING, pack_numbering(now))
end

-- A commit that changes nothing may still confirm an earlier change, as a retry does. Since Redis
-- 7.2, WAIT covers only what precedes the connection's own last write. So such a commit rewrites
-- one field, for the replicas alone and not for the append-only file. A server keeps a backlog
-- while it has replicas, and also while one is away and may come back.
local function write_for_replicas()
  if replication:find('repl_backlog_active:1', 1, true) then
    redis.set_repl(redis.REPL_REPLICA)
    redis.pcall('HSET', head.key, '', stored_counters)
  end
end
