-- The one way to change an operation's status. Returns false, and does nothing, where bgops.transitions
-- does not allow the change.
CREATE FUNCTION bgops.set_status(
    operation bigint, target integer, why text, kind text, client text, hold interval, pauser text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    was bgops.background_operation_workers;
    moment timestamptz := clock_timestamp();
BEGIN
    SELECT * INTO was FROM bgops.background_operation_workers WHERE id = operation FOR UPDATE;
    IF NOT EXISTS (SELECT FROM bgops.transitions WHERE from_status = was.status AND to_status = target) THEN
        RETURN false;
    END IF;
    UPDATE bgops.background_operation_workers SET
        status = target,
        due_at = CASE target WHEN 0 THEN CASE WHEN started_at IS NULL THEN created_at ELSE moment END
                             WHEN 2 THEN moment + hold END,
        on_hold_until = CASE target WHEN 2 THEN moment + hold END,
        started_at = coalesce(started_at, CASE target WHEN 1 THEN moment END),
        finished_at = CASE WHEN target IN (3, 6) THEN moment END,
        blocked_by = NULL,
        paused_by = CASE target WHEN 5 THEN pauser END,
        waiting_for = CASE WHEN target IN (2, 5) THEN why END,
        waiting_kind = CASE target WHEN 2 THEN kind END,
        error = CASE target WHEN 4 THEN why WHEN 6 THEN error END
    WHERE id = operation AND partition = was.partition;
    IF (was.status, target) <> (2, 2) OR why IS DISTINCT FROM was.waiting_for THEN
        PERFORM bgops.note(
            operation,
            CASE WHEN (was.status, target) = (5, 0) THEN 'resumed' WHEN (was.status, target) = (4, 0) THEN 'retried'
                 ELSE name END,
            why, client, was.status <= 2 AND target <= 2)
        FROM bgops.statuses WHERE status = target;
    END IF;
    IF target = 0 THEN
        PERFORM bgops.line_up(operation);
    ELSIF target IN (3, 6) THEN
        PERFORM bgops.release_followers(operation, client);
    END IF;
    RETURN true;
END $$;

-- Runners of the first release give only a sentence for a hold. These are all the openings that they use.
CREATE FUNCTION bgops.first_release_wait_kind(why text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(min(kind), 'other')
    FROM (VALUES
        ('its window', 'window'), ('the standby', 'replica_lag'), ('the lag of the standby', 'replica_lag'),
        ('the server''s WAL rate', 'wal_rate'), ('WAL archiving', 'wal_archive'), ('the --hold-while query', 'hold_while'),
        ('a row lock', 'row_lock'), ('a table lock', 'table_lock'), ('a faster', 'deadline'), ('missing rights', 'rights'),
        ('its replica', 'replica'), ('the refreshes', 'refreshes'), ('an error to pass', 'error')
    ) AS known (opening, kind)
    WHERE starts_with(why, opening)
$$;

UPDATE bgops.background_operation_workers SET waiting_kind = bgops.first_release_wait_kind(waiting_for) WHERE status = 2;

-- For changes that need no kind of wait, and for programs of the first release.
CREATE OR REPLACE FUNCTION bgops.transition(
    operation bigint, target integer, why text DEFAULT NULL, client text DEFAULT NULL,
    hold interval DEFAULT NULL, pauser text DEFAULT 'person'
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN bgops.set_status(operation, target, why, bgops.first_release_wait_kind(why), client, hold, pauser);
END $$;
