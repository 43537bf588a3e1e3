-- needs: base
-- The time, and every schedule's cursor.

return {now, call('HGETALL', prefix .. 'schedules')}
