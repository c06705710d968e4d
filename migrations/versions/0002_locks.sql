-- Takes every lock that the upgrade needs. While a lock request waits, runners and the application's enqueues queue
-- up behind it, so each attempt is short, and a failed one gives back whatever it had locked. Later attempts wait
-- longer, so that they get past runners with long batches.
SELECT set_config('bgops.usual_statement_timeout', current_setting('statement_timeout'), true),
       set_config('bgops.usual_lock_timeout', current_setting('lock_timeout'), true),
       set_config('statement_timeout', '0', true);

DO $$
DECLARE
    began constant timestamptz := clock_timestamp();
    attempts integer := 0;
    advice text;
BEGIN
    LOOP
        PERFORM set_config('lock_timeout', least(100 * greatest(attempts - 2, 1), 3000)::text, true);
        BEGIN
            -- These only get comments, and this lock blocks no reader or writer.
            LOCK TABLE bgops.alembic_version, bgops.transitions, bgops.partitions, bgops.events, bgops.samples,
                       bgops.dropped_totals, bgops.marks, bgops.registries, bgops.followed IN SHARE UPDATE EXCLUSIVE MODE;
            -- Locking the view also locks the tables that it reads.
            LOCK TABLE bgops.operations, bgops.identities IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            attempts := attempts + 1;
        END;
        SELECT format('They are in use by process %s. If that is a runner, bgops pause --all stops it.',
                      string_agg(DISTINCT pid::text, ', ')) INTO advice
        FROM pg_locks JOIN pg_class c ON c.oid = relation
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relnamespace = 'bgops'::regnamespace AND granted AND pid <> pg_backend_pid();
        IF clock_timestamp() > began + interval '5 minutes' THEN
            RAISE lock_not_available USING MESSAGE = 'the bgops tables could not be locked in five minutes. ' || advice;
        ELSIF attempts = 4 THEN
            RAISE WARNING 'waiting to lock the bgops tables. %', advice;
        END IF;
        PERFORM pg_sleep(least(0.1 * attempts, 3) * (0.5 + random()));
    END LOOP;
END $$;

SELECT set_config('statement_timeout', current_setting('bgops.usual_statement_timeout'), true),
       set_config('lock_timeout', current_setting('bgops.usual_lock_timeout'), true);
