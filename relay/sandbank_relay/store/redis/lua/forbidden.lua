-- Returns the commands of our scripts that this user may not run on a session's key, KEYS[1].
-- Redis undoes nothing, so a script that is denied a command would leave half a change behind.

local key, forbidden = KEYS[1], {}
if not redis.acl_check_cmd then return forbidden end -- before Redis 7

for _, call in ipairs({
  { 'TIME' }, { 'INFO' }, { 'GET', key }, { 'SETNX', key, '0' }, { 'UNLINK', key },
  { 'HDEL', key, '0' }, { 'HGET', key, '0' }, { 'HKEYS', key },
  { 'HMGET', key, '0' }, { 'HSET', key, '0', '0' },
  { 'XADD', key, '*', '0', '0' }, { 'XRANGE', key, '-', '+' }, { 'XTRIM', key, 'MINID', '0' },
  { 'ZADD', key, '0', '0' }, { 'ZCARD', key }, { 'ZLEXCOUNT', key, '-', '+' },
  { 'ZRANGE', key, '0', '0' }, { 'ZRANGEBYLEX', key, '-', '+' }, { 'ZRANGEBYSCORE', key, '0', '0' },
  { 'ZREM', key, '0' }, { 'ZREMRANGEBYSCORE', key, '0', '0' }, { 'ZSCORE', key, '0' },
}) do
  if not redis.acl_check_cmd(unpack(call)) then forbidden[#forbidden + 1] = call[1] end
end
return forbidden
