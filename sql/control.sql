-- Database-wide state: settings, partitions and recurring entries.

-- name: configure
-- Changes only the settings that are given.
UPDATE bgops.pools SET capacity = %(capacity)s::int WHERE name = 'operations' AND capacity <> %(capacity)s::int;
UPDATE bgops.control SET
    time_slice = coalesce(make_interval(secs => %(time_slice)s::float8), time_slice),
    partition_age = coalesce(make_interval(secs => %(partition_age)s::float8), partition_age),
    partition_size = coalesce(%(partition_size)s::bigint, partition_size),
    retention = coalesce(make_interval(secs => %(retention)s::float8), retention);

-- name: switch
UPDATE bgops.control
SET paused_at = CASE WHEN %(paused)s THEN now() END,
    paused_by = CASE WHEN %(paused)s THEN format('%s (%s)', session_user, %(client)s::text) END
WHERE (paused_at IS NOT NULL) <> %(paused)s;

-- name: time_slice
SELECT extract(epoch FROM time_slice)::float8 FROM bgops.control;

-- name: paused_by
SELECT paused_by FROM bgops.control;

-- name: open_partition
SELECT bgops.open_partition() AS opened, extract(epoch FROM least(partition_age, retention))::float8 AS shortest
FROM bgops.control;

-- name: drop_partition
SELECT bgops.drop_partition();

-- name: delete_expired
SELECT bgops.delete_expired();

-- name: lock_recurring
-- A new or changed entry first runs at its next scheduled time. The row lock serializes runners, so no leader
-- is needed.
INSERT INTO bgops.recurring AS r (name, cron, timezone, ticked_at)
VALUES (%(name)s, %(cron)s, %(timezone)s, date_trunc('minute', now()) - interval '1 second')
ON CONFLICT (name) DO UPDATE
SET cron = excluded.cron, timezone = excluded.timezone, ticked_at = greatest(r.ticked_at, excluded.ticked_at)
WHERE (r.cron, r.timezone) <> (excluded.cron, excluded.timezone);
SELECT extract(epoch FROM ticked_at)::float8 AS ticked_at, extract(epoch FROM clock_timestamp())::float8 AS now,
       operation_id, error,
       (SELECT status FROM bgops.background_operation_workers WHERE id = operation_id) AS status
FROM bgops.recurring WHERE name = %(name)s;

-- name: record_tick
UPDATE bgops.recurring
SET ticked_at = to_timestamp(%(now)s::float8), operation_id = coalesce(%(operation)s, operation_id), error = %(error)s
WHERE name = %(name)s;

-- name: free_saved_rows
SELECT bgops.free_saved_rows();

-- name: free_staged_rows
SELECT bgops.free_staged_rows();
