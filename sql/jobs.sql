-- Jobs. A job belongs to the slot in `slot_id` for as long as that slot exists. One that is waiting is tried again at
-- `retry_at`. A NULL cursor is just before the operation's first key.

-- name: insert
INSERT INTO bgops.background_operation_jobs (partition, operation_id, after_key, cursor_key, last_key)
VALUES (%(partition)s, %(operation)s, %(after)s::text[], %(after)s::text[], %(last)s::text[]);

-- name: take
-- Takes jobs that are due for a retry first, the most overdue first, and then the others in order of
-- creation.
UPDATE bgops.background_operation_jobs SET slot_id = %(slot)s
WHERE partition = %(partition)s AND operation_id = %(operation)s AND id = (
    SELECT id FROM bgops.background_operation_jobs job
    WHERE partition = %(partition)s AND operation_id = %(operation)s
      AND status <> %(SUCCEEDED)s AND status = ANY (%(statuses)s::smallint[]) AND coalesce(retry_at <= now(), true)
      AND NOT EXISTS (SELECT FROM bgops.slots WHERE slots.id = job.slot_id)
    ORDER BY retry_at NULLS LAST, id
    LIMIT 1 FOR UPDATE)
RETURNING id, cursor_key, last_key, status = %(WAITING)s AS was_waiting, attempts;

-- name: owned
-- The condition of every compare-and-set on a job, here and in bgops.move_cursor. It includes the last key,
-- because a failover can undo a split and leave the cursor unchanged.
partition = %(partition)s AND operation_id = %(operation)s AND id = %(job)s AND slot_id = %(slot)s
AND status IN (%(PENDING)s, %(WAITING)s) AND cursor_key IS NOT DISTINCT FROM %(cursor)s::text[] AND last_key = %(last)s::text[];

-- name: move_cursor
SELECT bgops.move_cursor(%(partition)s, %(operation)s, %(job)s, %(slot)s, %(cursor)s, %(last)s,
                     %(new_cursor)s, %(status)s, %(rows)s) AS has_moved;

-- name: count_written
-- `seconds` is the time that the server has spent so far on the message that contains this statement.
SELECT extract(epoch FROM clock_timestamp() - statement_timestamp())::float8 AS seconds,
       CASE WHEN %(rows)s <> 0 OR %(tables)s IS NOT NULL
            THEN bgops.count_written(%(partition)s, %(operation)s, %(job)s, %(rows)s, %(total)s, %(tables)s) END;

-- name: shorten
UPDATE bgops.background_operation_jobs SET last_key = %(new_last)s::text[] WHERE %(owned)s RETURNING true;

-- name: merge
-- Once more than `keep` jobs have succeeded, two of them that are neighbours become one.
WITH done AS (
    SELECT id, after_key, last_key FROM bgops.background_operation_jobs
    WHERE partition = %(partition)s AND operation_id = %(operation)s AND status = %(SUCCEEDED)s
), pair AS (
    SELECT low.id AS low, high.id AS high FROM done low JOIN done high ON high.after_key = low.last_key
    WHERE high.id <> low.id AND (SELECT count(*) FROM done) > %(keep)s LIMIT 1
), gone AS (
    DELETE FROM bgops.background_operation_jobs job USING pair
    WHERE partition = %(partition)s AND operation_id = %(operation)s AND id = pair.high
    RETURNING pair.low, job.*
)
UPDATE bgops.background_operation_jobs job
SET cursor_key = gone.last_key, last_key = gone.last_key, batches = job.batches + gone.batches,
    rows_examined = job.rows_examined + gone.rows_examined, rows_changed = job.rows_changed + gone.rows_changed,
    rows_written = job.rows_written + gone.rows_written, written = bgops.add_written(job.written, gone.written),
    canary_keys = job.canary_keys || gone.canary_keys
FROM gone WHERE job.partition = %(partition)s AND job.operation_id = %(operation)s AND job.id = gone.low;

-- name: set_aside
UPDATE bgops.background_operation_jobs
SET status = %(status)s, slot_id = NULL, sqlstate = %(sqlstate)s, error = %(error)s, attempts = %(attempts)s,
    retry_at = clock_timestamp() + make_interval(secs => %(wait)s::float8)
WHERE %(owned)s
RETURNING true;

-- name: count_bad_rows
UPDATE bgops.background_operation_jobs SET bad_row = %(bad_row)s::jsonb
WHERE partition = %(partition)s AND operation_id = %(operation)s AND id = %(job)s;
UPDATE bgops.background_operation_workers SET bad_rows = bad_rows + %(rows)s
WHERE id = %(operation)s AND partition = %(partition)s;

-- name: give_back
UPDATE bgops.background_operation_jobs SET slot_id = NULL WHERE %(owned)s;

-- name: wake
SELECT bgops.wake_jobs(%(partition)s, %(operation)s);

-- name: remaining
-- What remains to be done, failed jobs aside.
SELECT count(*) FILTER (WHERE status = %(PENDING)s) AS pending, count(*) FILTER (WHERE status = %(WAITING)s) AS waiting,
       (array_agg(sqlstate ORDER BY retry_at, id))[1] AS sqlstate, (array_agg(error ORDER BY retry_at, id))[1] AS error,
       coalesce(extract(epoch FROM min(retry_at) - clock_timestamp()), 0)::float8 AS wait
FROM bgops.background_operation_jobs
WHERE partition = %(partition)s AND operation_id = %(operation)s AND status <> %(SUCCEEDED)s AND status IN (%(PENDING)s, %(WAITING)s);

-- name: ranges_left
SELECT cursor_key, last_key FROM bgops.background_operation_jobs
WHERE partition = %(partition)s AND operation_id = %(operation)s AND status <> %(SUCCEEDED)s ORDER BY id;

-- name: last_key
-- The end of the operation's range, which is the only job end at which no other job begins.
SELECT last_key FROM bgops.background_operation_jobs WHERE partition = %(partition)s AND operation_id = %(operation)s
EXCEPT
SELECT after_key FROM bgops.background_operation_jobs WHERE partition = %(partition)s AND operation_id = %(operation)s;

-- name: latest_failure
SELECT bad_row, last_key, sqlstate, error FROM bgops.background_operation_jobs
WHERE partition = %(partition)s AND operation_id = %(operation)s AND status = %(FAILED)s ORDER BY id DESC LIMIT 1;

-- name: totals
SELECT coalesce(sum(rows_examined), 0)::bigint AS examined, coalesce(sum(rows_changed), 0)::bigint AS changed
FROM bgops.background_operation_jobs WHERE partition = %(partition)s AND operation_id = %(operation)s;

-- name: rows_written
SELECT coalesce(sum(rows_written), 0)::bigint
FROM bgops.background_operation_jobs WHERE partition = %(partition)s AND operation_id = %(operation)s;

-- name: add_canary_keys
UPDATE bgops.background_operation_jobs SET canary_keys = (canary_keys || %(keys)s::text[])[:%(most)s]
WHERE partition = %(partition)s AND operation_id = %(operation)s AND id = %(job)s;

-- name: canary_keys
SELECT ARRAY(SELECT unnest(canary_keys) FROM (
    SELECT canary_keys FROM bgops.background_operation_jobs WHERE partition = %(partition)s AND operation_id = %(operation)s
    ORDER BY id) AS in_order);

-- name: lock_all
SELECT FROM bgops.background_operation_jobs WHERE partition = %(partition)s AND operation_id = %(operation)s FOR SHARE;

-- name: await_batches
-- Returns once the batches that are in flight have ended; for every operation if none is named.
SELECT FROM bgops.background_operation_jobs
WHERE slot_id IN (SELECT id FROM bgops.slots WHERE operation_id = coalesce(%(operation)s, operation_id))
  AND operation_id = ANY (ARRAY(SELECT operation_id FROM bgops.slots)) AND status <> %(SUCCEEDED)s
FOR SHARE;

-- name: give_back_all
UPDATE bgops.background_operation_jobs SET slot_id = NULL
WHERE partition = %(partition)s AND operation_id = %(operation)s AND slot_id = %(slot)s AND status <> %(SUCCEEDED)s;

-- name: step_has_committed
-- The job that has no keys keeps the counts of earlier steps.
SELECT EXISTS (SELECT FROM bgops.background_operation_jobs
               WHERE partition = %(partition)s AND operation_id = %(operation)s AND batches > 0 AND last_key <> '{}'
                 AND (%(counts_idle)s OR rows_changed > 0 OR written IS NOT NULL));
