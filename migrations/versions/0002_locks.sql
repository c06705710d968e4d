-- Takes every lock that the upgrade needs. While a lock request waits, runners and the application's enqueues queue
-- up behind it, so each attempt is short, and a failed one gives back whatever it had locked.
DO $$
DECLARE
    usual_timeout constant text := current_setting('lock_timeout');
    began constant timestamptz := clock_timestamp();
    attempts integer := 0;
    holders text;
BEGIN
    PERFORM set_config('lock_timeout', '100ms', true);
    LOOP
        BEGIN
            -- Locking the view also locks the tables that it reads.
            LOCK TABLE bgops.operations IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            attempts := attempts + 1;
        END;
        SELECT string_agg(DISTINCT pid::text, ', ') INTO holders
        FROM pg_locks JOIN pg_class c ON c.oid = relation
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relnamespace = 'bgops'::regnamespace AND granted AND pid <> pg_backend_pid();
        IF clock_timestamp() > began + interval '5 minutes' THEN
            RAISE lock_not_available USING MESSAGE = format(
                'the bgops tables stayed locked for five minutes, last by process %s; try again once that has ended', holders);
        ELSIF attempts = 5 THEN
            RAISE WARNING 'waiting for the transactions that use the bgops tables to end (process %)', holders;
        END IF;
        PERFORM pg_sleep(least(0.1 * attempts, 1) * (0.5 + random()));
    END LOOP;
    PERFORM set_config('lock_timeout', usual_timeout, true);
END $$;
