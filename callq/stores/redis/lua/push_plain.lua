-- needs: base
-- Push plain jobs of one queue and priority. ARGV: token, queue, priority, then each id and body.

if repeated() then
  return 0
end
local queue, priority = ARGV[2], ARGV[3]
local origin = priority .. ' ' .. queue
local last = reserve((#ARGV - 3) / 2)
local origins, places, format = {0, 0}, {0, 0}, string.format
for i = 2, #ARGV - 3, 2 do
  local id, seq = ARGV[i + 2], format('%d', last + i / 2)
  origins[i - 1], origins[i] = id, seq .. origin
  places[i - 1], places[i] = priority, seq .. id
end
call('HSET', prefix .. 'bodies', unpack(ARGV, 4))
call('HSET', prefix .. 'origins', unpack(origins))
call('ZADD', prefix .. 'ready:' .. queue, unpack(places))
activate(queue)
remember('')
return 0
