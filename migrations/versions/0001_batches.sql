-- What every batch runs. On partitioned tables these take several times longer to plan than to run, and a
-- function keeps its plans, even behind a pooler. A plan that is kept must not be one that suits only the
-- empty table that it was made for, hence `enable_seqscan`; the cost that this adds would start the JIT.
-- Such a plan takes a weak lock on every partition, of which there are normally two or three.

-- All that a slot looks at before each batch. NULL, once the slot is gone.
CREATE FUNCTION bgops.glance(part integer, operation bigint, slot uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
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
        'sends_wal', EXISTS (SELECT FROM pg_stat_get_wal_senders()),
        'archives_wal', current_setting('archive_mode') <> 'off',
        'time_slice', extract(epoch FROM control.time_slice),
        'slot_is_wanted', coalesce(pool.wanted_at > now() - interval '2 seconds', false),
        'slots', others.slots,
        'older_slots', others.older_slots,
        'over_capacity', others.older_in_pool >= pool.capacity)
    FROM bgops.background_operation_workers w, bgops.control, bgops.slots mine
    JOIN bgops.pools pool ON pool.name = mine.pool, LATERAL (
        SELECT count(*) FILTER (WHERE operation_id = operation) AS slots,
               count(*) FILTER (WHERE operation_id = operation AND taken_at < mine.taken_at) AS older_slots,
               count(*) FILTER (WHERE taken_at < mine.taken_at) AS older_in_pool
        FROM bgops.slots WHERE slots.pool = mine.pool
    ) AS others
    WHERE w.id = operation AND w.partition = part AND mine.id = slot);
END $$;

-- A batch's first write: moves the job's cursor by compare-and-set, and returns whether it did. It commits with
-- the user's statement, and that alone makes the work exactly once. The compare is that of `jobs.owned`.
CREATE FUNCTION bgops.advance(
    part integer, operation bigint, job bigint, slot uuid, old_cursor text[], old_last text[],
    new_cursor text[], new_status integer, examined bigint
) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE bgops.background_operation_jobs
    SET cursor_key = new_cursor, status = new_status, retry_at = NULL, sqlstate = NULL, error = NULL,
        rows_examined = rows_examined + examined, batches = batches + 1
    WHERE partition = part AND operation_id = operation AND id = job AND slot_id = slot
      AND status IN (0, 2) AND cursor_key IS NOT DISTINCT FROM old_cursor AND last_key = old_last
      AND EXISTS (SELECT FROM bgops.slots WHERE id = slot)
      AND EXISTS (SELECT FROM bgops.background_operation_workers w, bgops.control
                  WHERE w.id = operation AND w.partition = part
                    AND w.status IN (1, 2) AND w.due_at IS NULL AND control.paused_at IS NULL);
    RETURN FOUND;
END $$;

-- A batch's last write.
CREATE FUNCTION bgops.count_changed(part integer, operation bigint, job bigint, changed bigint)
RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE bgops.background_operation_jobs SET rows_changed = rows_changed + changed
    WHERE partition = part AND operation_id = operation AND id = job;
END $$;
