-- What every batch runs. The settings on these functions are explained in 0001_batches.sql.
--
-- While an old snapshot is open, every earlier version of a row stays in the table, and a plain lookup visits them
-- all. New versions are normally stored last, so these functions read the index backward and stop at the first
-- match. `BETWEEN x AND x` keeps the planner from dropping that order, as it would for `= x`.

CREATE OR REPLACE FUNCTION bgops.glance(part integer, operation bigint, slot uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    sends_wal boolean := true;
BEGIN
    BEGIN
        sends_wal := EXISTS (SELECT FROM pg_stat_get_wal_senders());
    EXCEPTION WHEN OTHERS THEN
        -- The check of replica lag then finds out what it can read, and reports it.
        NULL;
    END;
    RETURN (SELECT jsonb_build_object(
        'running', w.status IN (1, 2) AND w.due_at IS NULL AND control.paused_at IS NULL,
        'on_trial', w.status = 2,
        'options', w.options,
        'bad_rows', w.bad_rows,
        'canary_passed', w.canary_passed,
        'vacuumed_at_rows', w.vacuumed_at_rows,
        'now', extract(epoch FROM clock_timestamp()),
        'paced_for', coalesce(extract(epoch FROM w.paced_until - clock_timestamp()), 0),
        'deadlock_timeout', extract(epoch FROM current_setting('deadlock_timeout')::interval),
        'sends_wal', sends_wal,
        'archives_wal', current_setting('archive_mode') <> 'off',
        'time_slice', extract(epoch FROM control.time_slice),
        'slot_is_wanted', coalesce(pool.wanted_at > now() - interval '2 seconds', false),
        'slots', others.slots,
        'older_slots', others.older_slots,
        'over_capacity', others.older_in_pool >= pool.capacity)
    FROM (SELECT * FROM bgops.background_operation_workers WHERE id BETWEEN operation AND operation AND partition = part
          ORDER BY id DESC LIMIT 1) AS w,
         (SELECT * FROM bgops.control ORDER BY is_only_row DESC LIMIT 1) AS control,
         (SELECT * FROM bgops.slots WHERE id BETWEEN slot AND slot ORDER BY id DESC LIMIT 1) AS mine
    JOIN bgops.pools pool ON pool.name = mine.pool, LATERAL (
        SELECT count(*) FILTER (WHERE operation_id = operation) AS slots,
               count(*) FILTER (WHERE operation_id = operation AND taken_at < mine.taken_at) AS older_slots,
               count(*) FILTER (WHERE taken_at < mine.taken_at) AS older_in_pool
        FROM bgops.slots WHERE slots.pool = mine.pool
    ) AS others);
END $$;

-- Locks a job's row, and returns where it is.
CREATE FUNCTION bgops.lock_job(part integer, operation bigint, job bigint) RETURNS tid LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT ctid FROM bgops.background_operation_jobs
            WHERE partition = part AND operation_id = operation AND id BETWEEN job AND job
            ORDER BY id DESC LIMIT 1 FOR NO KEY UPDATE);
END $$;

-- A batch's first write: moves the job's cursor by compare-and-set, and returns whether it did. It commits with
-- the user's statement, and that alone makes the work exactly once. The comparison is that of `jobs.owned`.
CREATE OR REPLACE FUNCTION bgops.advance(
    part integer, operation bigint, job bigint, slot uuid, old_cursor text[], old_last text[],
    new_cursor text[], new_status integer, examined bigint
) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    place constant tid := bgops.lock_job(part, operation, job);
    w record;
BEGIN
    SELECT status IN (1, 2) AND due_at IS NULL AS is_running, bgops.key_order_change(relation, key_order) AS change INTO w
    FROM bgops.background_operation_workers WHERE id BETWEEN operation AND operation AND partition = part
    ORDER BY id DESC LIMIT 1;
    UPDATE bgops.background_operation_jobs
    SET cursor_key = new_cursor, status = new_status, retry_at = NULL, sqlstate = NULL, error = NULL, attempts = 0,
        rows_examined = rows_examined + examined, batches = batches + 1
    WHERE partition = part AND ctid = place AND slot_id = slot
      AND status = ANY ('{0, 2}') AND cursor_key IS NOT DISTINCT FROM old_cursor AND last_key = old_last
      AND (SELECT true FROM bgops.slots WHERE id BETWEEN slot AND slot ORDER BY id DESC LIMIT 1)
      AND w.is_running AND (SELECT paused_at IS NULL FROM bgops.control ORDER BY is_only_row DESC LIMIT 1);
    IF FOUND AND w.change IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format(
            '%s, so the operation''s cursors are no longer valid; bgops show %s lists the keys that are left, '
            'so cancel it and queue those', w.change, operation);
    END IF;
    RETURN FOUND;
END $$;

-- A batch's last write.
CREATE FUNCTION bgops.count_written(part integer, operation bigint, job bigint, changed bigint, total bigint, by_table jsonb)
RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    place constant tid := bgops.lock_job(part, operation, job);
BEGIN
    UPDATE bgops.background_operation_jobs
    SET rows_changed = rows_changed + changed, rows_written = rows_written + total,
        written = bgops.add_written(written, by_table)
    WHERE partition = part AND ctid = place;
END $$;

-- Says so if one of bgops's commits has been waiting for a synchronous standby. Only a role with pg_monitor sees
-- the standbys' names, and other roles' commits.
CREATE FUNCTION bgops.standby_wait() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    configured constant text := current_setting('synchronous_standby_names');
BEGIN
    IF configured = '' THEN
        RETURN NULL;
    END IF;
    PERFORM FROM pg_stat_activity
    WHERE wait_event = 'SyncRep' AND application_name LIKE 'bgops%' AND query_start < clock_timestamp() - interval '1 second';
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN format(
        'A COMMIT is waiting for the synchronous standby %s. Bring the standby back, or change synchronous_standby_names.',
        coalesce((SELECT string_agg(application_name, ', ') FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum')),
                 format('that is named by %L', configured)));
EXCEPTION WHEN insufficient_privilege THEN
    RETURN NULL;
END $$;
