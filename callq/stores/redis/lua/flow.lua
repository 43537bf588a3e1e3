-- The changes of state, with what each means for unique keys, dependencies and throttles.

local ended_parents, emptied = {}, {}

-- Put a job among the waiting ones. `due` is in milliseconds; without it the job keeps its place.
local function enqueue(job, due)
  edit(job)
  job.lease = '-'
  job.at = due and digits(math.max(due * 1000, due <= now and reserve(1) + 1 or 0)) or job.at
  if (job.x.waiting or 0) > 0 then
    job.state = 'blocked'
  elseif due and due > now then
    job.state = 'scheduled'
  else
    job.state = job.x.throttle and 'blocked' or 'ready'
  end
end

local function release_key(job)
  if job.x.unique and call('HGET', prefix .. 'unique', job.x.unique) == job.id then
    call('HDEL', prefix .. 'unique', job.x.unique)
  end
end

local function unlink(job)
  if job.x.waiting then
    for _, parent in ipairs(call('SMEMBERS', prefix .. 'parents:' .. job.id)) do
      call('SREM', prefix .. 'children:' .. parent, job.id)
    end
    call('DEL', prefix .. 'parents:' .. job.id)
    job.x.waiting = nil
  end
end

local function finish(job, state, reason)
  edit(job)
  release_key(job)
  local x = job.x
  job.state, job.at, job.lease = state, NOW .. '000', '-'
  x.cancel, x.expires, x.wake, x.reason = nil, nil, nil, reason
  if state == 'failed' then
    return
  elseif state == 'done' then
    unlink(job)
  end
  if x.keep or x.result or x.parent then
    x.drop = now + (x.keep or DEFAULT_KEEP)
  else
    later(additions, 'RPUSH', 'recent', job.id)
  end
  if x.parent then
    ended_parents[#ended_parents + 1] = job
  end
end

local function erase(id, queue)
  later(removals, 'HDEL', 'bodies', id)
  later(removals, 'HDEL', 'states', id)
  later(removals, 'HDEL', 'origins', id)
  emptied[queue] = true
end

local function drop(job)
  edit(job)
  release_key(job)
  unlink(job)
  job.state = 'gone'
  erase(job.id, job.queue)
  if next(job.x) then
    later(removals, 'HDEL', 'results', job.id)
    later(removals, 'HDEL', 'progress', job.id)
    call('DEL', prefix .. 'errors:' .. job.id)
  end
  if job.x.parent then
    ended_parents[#ended_parents + 1] = job
  end
end

-- How many of these parents are still to be done; false if one never will be.
local function unfinished(parents)
  local count = 0
  for _, parent in ipairs(parents) do
    if not parent or parent.state == 'cancelled' then
      return false
    end
    count = count + (parent.state == 'done' and 0 or 1)
  end
  return count
end

local function tell_children(parent)
  local key = prefix .. 'children:' .. parent.id
  local children = {}
  for _, child in ipairs(load(call('SMEMBERS', key))) do
    children[#children + 1] = child or nil
  end
  table.sort(children, function(a, b) return a.seq < b.seq end)
  for _, child in ipairs(children) do
    if parent.state ~= 'done' then
      if not ENDED[child.state] and child.state ~= 'running' then
        finish(child, 'cancelled', 'parent')
      end
    elseif child.state == 'blocked' and child.x.waiting > 0 then
      edit(child)
      child.x.waiting = child.x.waiting - 1
      if child.x.waiting == 0 then
        enqueue(child, child.at == child.seq and now or millis(child))
      end
    end
  end
  if parent.state == 'gone' then
    call('DEL', key)
  end
end

-- Make the first job of each of a key's lines ready if the throttle lets it start, and blocked if not.
local function admit(key)
  local fronts = call('HGETALL', prefix .. 'fronts:' .. key)
  for i = 1, #fronts, 2 do
    local queue, first = fronts[i], call('ZRANGE', prefix .. 'line:' .. key .. ':' .. fronts[i], '0', '0')[1]
    local old, front = unpack(load({fronts[i + 1], first and first:sub(34) or ''}))
    if old and old ~= front and (old.state == 'ready' or old.x.wake) then
      edit(old)
      old.state, old.x.wake = old.state == 'ready' and 'blocked' or old.state, nil
    end
    if front then
      call('HSET', prefix .. 'fronts:' .. key, queue, front.id)
      local x = front.x
      local oldest = x.rate and call('LINDEX', prefix .. 'starts:' .. key, digits(x.rate - 1))
      local opens = oldest and oldest + x.period >= now and oldest + x.period + 1 or nil
      local full = x.concurrency and call('SCARD', prefix .. 'busy:' .. key) >= x.concurrency
      local state = (opens or full) and 'blocked' or 'ready'
      if state ~= front.state or opens ~= x.wake then
        edit(front)
        front.state, x.wake = state, opens
      end
    else
      call('HDEL', prefix .. 'fronts:' .. key, queue)
    end
  end
end

local function forget_if_empty(queue)
  local keys = {}
  for i, state in ipairs({'ready', 'scheduled', 'blocked', 'done', 'failed', 'cancelled'}) do
    keys[i] = prefix .. state .. ':' .. queue
  end
  if call('EXISTS', unpack(keys)) + call('HEXISTS', prefix .. 'running', queue) == 0 then
    call('SREM', prefix .. 'queues', queue)
  end
end

-- Write every change, and those that follow from them.
local function commit()
  while #ended_parents > 0 do
    tell_children(table.remove(ended_parents))
  end
  flush()
  if next(throttles) then
    for key in pairs(throttles) do
      admit(key)
    end
    flush()
    throttles = {}
  end
  for queue in pairs(emptied) do
    forget_if_empty(queue)
    emptied[queue] = nil
  end
end
