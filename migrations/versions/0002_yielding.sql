-- The duty cycle that all of a database's operations share. It is written for every batch while they yield, and is
-- worth nothing after a crash, so it is not logged.
CREATE UNLOGGED TABLE bgops.duty (
    is_only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT duty_has_one_row CHECK (is_only_row),
    state jsonb NOT NULL,
    decided_at timestamptz NOT NULL,
    next_turn_at timestamptz NOT NULL
);

ALTER TABLE bgops.background_operation_workers
    ADD duty_cycle double precision,
    ADD application_load double precision,
    ADD lagging_slots text[] NOT NULL DEFAULT '{}',
    ADD vacuum_since text;
COMMENT ON COLUMN bgops.background_operation_workers.application_load IS
    'How many other sessions had a statement or transaction under way, on average.';
COMMENT ON COLUMN bgops.background_operation_workers.lagging_slots IS 'Those of the standbys that it was held for.';
COMMENT ON COLUMN bgops.background_operation_workers.vacuum_since IS
    'The transaction id from which the next vacuum should be able to reclaim rows.';
ALTER TABLE bgops.samples ADD application_load double precision;

-- What a slot reads before each batch. Whether a session has a snapshot or a transaction id can be seen by every role,
-- while its state cannot.
CREATE FUNCTION bgops.slot_state(part integer, operation bigint, slot uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    activity jsonb;
BEGIN
    BEGIN
        SELECT jsonb_build_object(
            'busy_sessions', coalesce(jsonb_agg(concat_ws(' ', pid, backend_xid, backend_xmin))
                                      FILTER (WHERE application_name NOT LIKE 'bgops%'), '[]'),
            'other_batches', count(*) FILTER (WHERE application_name LIKE 'bgops operation%'))
        INTO activity FROM pg_stat_activity
        WHERE (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL) AND usesysid IS NOT NULL AND datid IS NOT NULL
          AND pid <> pg_backend_pid();
    EXCEPTION WHEN OTHERS THEN
        activity := jsonb_build_object('activity_error', SQLERRM);
    END;
    RETURN bgops.glance(part, operation, slot) || activity || jsonb_build_object(
        'decodes_wal', current_setting('wal_level') = 'logical',
        'all_slots', (SELECT count(*) FROM bgops.slots WHERE operation_id IS NOT NULL),
        'duty', (SELECT state || jsonb_build_object('age', extract(epoch FROM clock_timestamp() - decided_at))
                 FROM bgops.duty ORDER BY is_only_row DESC LIMIT 1));
END $$;
