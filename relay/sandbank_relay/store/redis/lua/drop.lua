-- Removes the session whose keys are KEYS, unless it was used after ARGV[1]. Returns 1 if it is gone.

local counters = redis.call('HGET', KEYS[1], '')
if counters and select(2, cmsgpack.unpack(counters)) > tonumber(ARGV[1]) then return 0 end
redis.call('UNLINK', unpack(KEYS))
return 1
