-- needs: base counts jobs
-- ARGV: token, then "pause", a queue and 1 or 0; or "restart"; or "skew" and what to add to it.

if repeated() then
  return 0
end
write_even_if_full()
if ARGV[2] == 'pause' then
  if ARGV[3] == '' then
    call('DEL', prefix .. 'paused')
  end
  if (call('HGET', prefix .. 'paused', '') or '0') == ARGV[4] then
    call('HDEL', prefix .. 'paused', ARGV[3])
  else
    call('HSET', prefix .. 'paused', ARGV[3], ARGV[4])
  end
elseif ARGV[2] == 'restart' then
  call('HSET', prefix .. 'meta', 'restarts', digits(math.max(now, (meta[4] or 0) + 1)))
else
  call('HINCRBY', prefix .. 'meta', 'skew', ARGV[3])
end
wake()
remember('')
return 0
