-- The scheduler's view of a database: what is due, who holds which slot, and which runners are alive.

-- name: survey
-- This is the only query of a pass that has no lease to recover.
SELECT extract(epoch FROM clock_timestamp())::float8 AS now, paused_at IS NOT NULL AS paused,
       ARRAY(SELECT number FROM bgops.partitions ORDER BY number) AS partitions,
       capacity, (SELECT count(*) FROM bgops.slots WHERE pool = name) AS used_slots,
       EXISTS (SELECT FROM bgops.slots WHERE expires_at < now()) AS any_expired
FROM bgops.control, bgops.pools WHERE name = 'operations';

-- name: pick_from_partition
-- This reads the parent table, because naming a partition would fail once that partition is dropped.
(SELECT id, due_at FROM bgops.background_operation_workers
 WHERE partition = %(partition)s AND due_at <= now() AND (handler IS NULL OR handler = ANY (%(handlers)s::text[]))
 ORDER BY due_at LIMIT %(limit)s);

-- name: pick
SELECT id FROM (%(partitions)s) AS due ORDER BY due_at, id LIMIT %(limit)s;

-- name: missing_handlers
-- The first few due operations that need code which this runner lacks.
SELECT id, handler FROM bgops.background_operation_workers
WHERE due_at <= now() AND handler <> ALL (%(handlers)s::text[]) AND handler IS NOT NULL ORDER BY due_at LIMIT 20;

-- name: could_use_more
-- Running operations that have an unclaimed job, those with the fewest slots first.
SELECT w.id, w.options, w.defaults, w.canary_passed, busy.slots,
       (SELECT is_ordered FROM bgops.steps WHERE operation_id = w.id AND number = w.step)
FROM (SELECT operation_id, count(*) AS slots FROM bgops.slots GROUP BY operation_id) AS busy
JOIN bgops.background_operation_workers w ON w.id = busy.operation_id
WHERE w.status = %(ACTIVE)s AND (w.handler IS NULL OR w.handler = ANY (%(handlers)s::text[])) AND EXISTS (
    SELECT FROM bgops.background_operation_jobs job
    WHERE job.partition = w.partition AND job.operation_id = w.id AND job.status = %(PENDING)s
      AND NOT EXISTS (SELECT FROM bgops.slots WHERE slots.id = job.slot_id))
ORDER BY busy.slots, w.id;

-- name: lock_pool
-- The pool's row lock serializes claims. Slots are counted in a second statement, which gets a newer
-- snapshot.
SELECT FROM bgops.pools WHERE name = %(pool)s FOR UPDATE;
SELECT capacity > (SELECT count(*) FROM bgops.slots WHERE pool = name) AND paused_at IS NULL
FROM bgops.pools, bgops.control WHERE name = %(pool)s;

-- name: lock_claimable
-- If `most_slots` is 1, locks a due operation that has no slot. Otherwise, locks a running one with fewer
-- slots than that.
SELECT status, partition, started_at IS NULL AS is_new
FROM bgops.background_operation_workers w
WHERE id = %(id)s AND CASE WHEN %(most_slots)s = 1 THEN due_at <= now() ELSE status = %(ACTIVE)s END
  AND (SELECT count(*) FROM bgops.slots WHERE operation_id = w.id) < %(most_slots)s
FOR UPDATE SKIP LOCKED;

-- name: begin_probing
UPDATE bgops.background_operation_workers SET due_at = NULL WHERE id = %(id)s AND partition = %(partition)s;

-- name: insert_slot
INSERT INTO bgops.slots (id, pool, runner, operation_id, expires_at)
VALUES (%(slot)s, %(pool)s, %(runner)s, %(operation)s, clock_timestamp() + (SELECT lease FROM bgops.control));

-- name: delete_slot
WITH gone AS (DELETE FROM bgops.slots WHERE id = %(slot)s RETURNING id)
SELECT EXISTS (SELECT FROM gone) AS was_held,
       (SELECT count(*) FROM bgops.slots WHERE operation_id = %(operation)s AND id <> %(slot)s) AS others;

-- name: renew
-- An expired slot still belongs to its holder until it is deleted.
WITH renewed AS (
    UPDATE bgops.slots SET expires_at = clock_timestamp() + (SELECT lease FROM bgops.control)
    WHERE id IN (SELECT id FROM bgops.slots WHERE id = ANY (%(slots)s::uuid[]) FOR UPDATE SKIP LOCKED)
), seen AS (
    UPDATE bgops.control SET runner_seen_at = now()
    WHERE is_only_row IN (SELECT is_only_row FROM bgops.control FOR UPDATE SKIP LOCKED)
), registered AS (
    INSERT INTO bgops.runners (id, name, operation_ids, code, standby_wait, expires_at)
    VALUES (%(runner)s, %(name)s, %(operations)s::bigint[], %(handlers)s::text[], bgops.standby_wait(),
            clock_timestamp() + (SELECT lease FROM bgops.control))
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, operation_ids = excluded.operation_ids,
        standby_wait = excluded.standby_wait
    RETURNING standby_wait
)
SELECT ARRAY(
    SELECT slots.id::text FROM bgops.slots JOIN bgops.background_operation_workers w ON w.id = operation_id, bgops.control
    WHERE slots.id = ANY (%(slots)s::uuid[]) AND w.status <= %(HELD)s AND control.paused_at IS NULL) AS held,
    (SELECT extract(epoch FROM lease / 4)::float8 FROM bgops.control) AS renew_in,
    (SELECT standby_wait FROM registered);

-- name: sign_off
DELETE FROM bgops.runners WHERE id = %(runner)s;

-- name: delete_expired
DELETE FROM bgops.runners WHERE id IN (SELECT id FROM bgops.runners WHERE expires_at < now() FOR UPDATE SKIP LOCKED);
DELETE FROM bgops.slots WHERE id IN (SELECT id FROM bgops.slots WHERE expires_at < now() FOR UPDATE SKIP LOCKED)
RETURNING id::text, operation_id, runner;

-- name: terminate
-- The name is set per transaction, so this finds only a backend that is inside a transaction of that slot.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = %(tag)s AND datname = current_database() AND pid <> pg_backend_pid()
  -- Ending a COMMIT that waits for a synchronous standby would make rows visible that the standby does not have.
  AND wait_event IS DISTINCT FROM 'SyncRep';

-- name: blocked_by
SELECT min(waiter.pid) FROM pg_stat_activity batch, pg_locks waiter
WHERE batch.application_name = %(tag)s AND batch.datname = current_database() AND NOT waiter.granted
  AND batch.pid = ANY (pg_blocking_pids(waiter.pid))
  AND waiter.pid NOT IN (SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'bgops%');

-- name: abandoned
-- Running operations that have no slot.
SELECT id FROM bgops.background_operation_workers w
WHERE status IN (%(ACTIVE)s, %(HELD)s) AND due_at IS NULL AND NOT EXISTS (SELECT FROM bgops.slots WHERE operation_id = w.id)
FOR UPDATE SKIP LOCKED;

-- name: slot_exists
SELECT EXISTS (SELECT FROM bgops.slots WHERE id = %(slot)s);

-- name: has_slot
SELECT EXISTS (SELECT FROM bgops.slots WHERE operation_id = %(id)s);

-- name: release_late_followers
-- Releases followers whose enqueue had not yet committed when the operation ahead of them ended.
SELECT bgops.release_followers(blocked_by, %(client)s)
FROM (SELECT DISTINCT blocked_by FROM bgops.background_operation_workers WHERE blocked_by IS NOT NULL) AS behind
WHERE NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = behind.blocked_by AND finished_at IS NULL);

-- name: request_slot
UPDATE bgops.pools SET wanted_at = now()
WHERE name = %(pool)s AND coalesce(wanted_at < now() - interval '0.5 seconds', true);

-- name: take_slot_request
-- Each request makes only one slot make way.
UPDATE bgops.pools SET wanted_at = NULL WHERE name = %(pool)s AND wanted_at IS NOT NULL RETURNING true;

-- name: should_stop
-- Why a slot should give up a long statement: the operation was stopped, or another session waits for a lock that it holds.
SELECT NOT EXISTS (SELECT FROM bgops.background_operation_workers, bgops.control
                   WHERE id = %(id)s AND status IN (%(ACTIVE)s, %(HELD)s) AND paused_at IS NULL)
       OR EXISTS (SELECT FROM pg_stat_activity working, pg_locks waiter
                  WHERE working.application_name = %(tag)s AND working.datname = current_database()
                    AND NOT waiter.granted AND waiter.mode = 'AccessExclusiveLock'
                    AND working.pid = ANY (pg_blocking_pids(waiter.pid)));
