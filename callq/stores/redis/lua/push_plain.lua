-- needs: base
-- Push plain jobs of one queue and priority. ARGV: token, queue, priority, then each id and body.

if repeated() then
  return 0
end
local queue, priority = ARGV[2], ARGV[3]
local status = 'ready 0 0 - 0 - ' .. queue .. '\n'
local last = reserve((#ARGV - 3) / 2)
local states, origins, places = {}, {}, {}
for i = 2, #ARGV - 3, 2 do
  local id, seq = ARGV[i + 2], string.format('%d', last + i / 2)
  states[i - 1], states[i] = id, status
  origins[i - 1], origins[i] = id, seq .. priority
  places[i - 1], places[i] = priority, seq .. id
end
call('HSET', prefix .. 'bodies', unpack(ARGV, 4))
call('HSET', prefix .. 'states', unpack(states))
call('HSET', prefix .. 'origins', unpack(origins))
call('ZADD', prefix .. 'ready:' .. queue, unpack(places))
activate(queue)
remember('')
return 0
