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
        -- A program of the first release fixes a range without recording its order.
        key_order = CASE WHEN key_order IS NULL AND bounded AND target = 1
                         THEN bgops.key_order(relation, walk -> 'columns') ELSE key_order END,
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
        UPDATE bgops.undo_records SET expires_at = moment + keep WHERE operation_id = operation;
        -- A dump that leaves out a table cannot be restored while a regclass value still names that table.
        UPDATE bgops.background_operation_workers SET relation = 0, family = '{}', writes = '{}'
        WHERE id = operation AND partition = was.partition;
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

-- These tables, and those that they are partitions or children of today. An operation on a parent cannot have
-- recorded a partition that was made after it was queued.
CREATE FUNCTION bgops.with_parents(tables regclass[]) RETURNS regclass[] LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN (WITH RECURSIVE found (id) AS (
        SELECT unnest(tables)::oid UNION SELECT inhparent FROM pg_inherits JOIN found ON inhrelid = id)
        SELECT coalesce(array_agg(id::regclass), '{}') FROM found);
END $$;

-- Ends the back-off of an operation's waiting keys, because a person may have removed its cause.
CREATE FUNCTION bgops.wake_jobs(part integer, operation bigint) RETURNS void LANGUAGE sql AS $$
    UPDATE bgops.background_operation_workers SET setbacks = 0 WHERE partition = part AND id = operation AND setbacks > 0;
    UPDATE bgops.background_operation_jobs SET retry_at = now(), attempts = 0
    WHERE partition = part AND operation_id = operation AND id IN (
        SELECT id FROM bgops.background_operation_jobs
        WHERE partition = part AND operation_id = operation AND status = 2 FOR UPDATE SKIP LOCKED);
$$;

-- The unended operations that this one must wait for. One that has started counts whatever its id, as an
-- application may commit its enqueue long after it drew the id.
CREATE OR REPLACE FUNCTION bgops.ahead_of(operation bgops.background_operation_workers) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tables regclass[];
BEGIN
    IF operation.started_at IS NULL THEN
        tables := bgops.with_parents(operation.family || operation.writes);
        RETURN QUERY
        SELECT id FROM bgops.background_operation_workers
        WHERE id = ANY (operation.after_ids) AND finished_at IS NULL
        UNION
        SELECT id FROM bgops.background_operation_workers
        WHERE operation.ordered AND ordered AND finished_at IS NULL AND (family || writes) && tables
          -- An undo does not wait for the followers of what it undoes, which may never start.
          AND (id < operation.id AND NOT operation.request ? 'undoes' OR started_at IS NOT NULL);
    END IF;
END $$;

-- Gives a queued operation a due time, or takes it away while another is ahead. Returns whether it is due.
CREATE OR REPLACE FUNCTION bgops.line_up(operation bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    queued bgops.background_operation_workers;
    blocker bigint;
BEGIN
    SELECT * INTO queued FROM bgops.background_operation_workers WHERE id = operation FOR UPDATE;
    SELECT max(ahead) INTO blocker FROM bgops.ahead_of(queued) AS ahead;
    IF queued.status = 0 AND blocker IS DISTINCT FROM queued.blocked_by THEN
        UPDATE bgops.background_operation_workers
        SET blocked_by = blocker, due_at = CASE WHEN blocker IS NULL THEN created_at END
        WHERE id = operation AND partition = queued.partition;
        -- Its enqueue could not see this predecessor, so its range was fixed too early.
        IF blocker IS NOT NULL AND (queued.bounded OR queued.key_bounds IS NOT NULL) THEN
            UPDATE bgops.background_operation_workers SET bounded = false, key_bounds = NULL
            WHERE id = operation AND partition = queued.partition;
            DELETE FROM bgops.background_operation_jobs WHERE operation_id = operation AND partition = queued.partition;
        END IF;
    END IF;
    RETURN blocker IS NULL;
END $$;

-- Only finishing releases those behind an operation. After a cancel, a person must decide about them.
CREATE OR REPLACE FUNCTION bgops.release_followers(operation bigint, client text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended bgops.background_operation_workers;
    follower bigint;
BEGIN
    SELECT * INTO ended FROM bgops.background_operation_workers WHERE id = operation;
    IF ended.status = 6 THEN
        FOR follower IN
            SELECT id FROM bgops.background_operation_workers
            WHERE status = 0 AND started_at IS NULL AND (
                blocked_by = operation OR operation = ANY (after_ids)
                OR ended.ordered AND ordered AND id > operation
                   AND bgops.with_parents(family || writes) && (ended.family || ended.writes))
            ORDER BY id
        LOOP
            PERFORM bgops.transition(follower, 5, format('operation %s, ahead of it, was cancelled', operation),
                                     client, pauser => 'predecessor');
        END LOOP;
    ELSE
        PERFORM bgops.line_up(id)
        FROM (SELECT id FROM bgops.background_operation_workers WHERE blocked_by = operation ORDER BY id) AS behind;
    END IF;
END $$;

-- A person's command, from the command line or from psql. Asking for what already holds is no error.
CREATE OR REPLACE FUNCTION bgops.steer(operation bigint, command text, client text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    was record;
BEGIN
    SELECT w.status, w.partition, w.paused_by, s.name INTO was
    FROM bgops.background_operation_workers w JOIN bgops.statuses s USING (status)
    WHERE id = operation FOR UPDATE OF w;
    IF NOT FOUND THEN
        SELECT (i.operation ->> 'status')::smallint AS status, i.outcome ->> 'status' AS name INTO was
        FROM bgops.identities i WHERE i.operation_id = steer.operation AND i.outcome IS NOT NULL;
    END IF;
    IF NOT FOUND THEN
        RAISE 'there is no operation %', operation USING HINT = 'bgops.operations lists them.';
    END IF;
    IF (command, was.name) = ('pause', 'paused') THEN
        IF was.paused_by = 'interrupt' THEN
            UPDATE bgops.background_operation_workers SET paused_by = 'person', waiting_for = NULL
            WHERE id = operation;
            PERFORM bgops.note(operation, 'paused', NULL, client);
        END IF;
    ELSIF command = 'pause' AND was.status <= 2 THEN
        PERFORM bgops.transition(operation, 5, NULL, client);
    ELSIF command = 'cancel' AND was.name <> 'finished' THEN
        PERFORM bgops.transition(operation, 6, NULL, client);
    ELSIF command IN ('resume', 'retry') AND was.status <= 2 THEN
        UPDATE bgops.background_operation_workers SET due_at = now(), on_hold_until = now()
        WHERE id = operation AND status = 2 AND due_at > now();
        PERFORM bgops.wake_jobs(was.partition, operation);
    ELSIF (command, was.name) = ('resume', 'paused') THEN
        PERFORM bgops.wake_jobs(was.partition, operation);
        PERFORM bgops.transition(operation, 0, NULL, client);
    ELSIF (command, was.name) = ('retry', 'failed') THEN
        UPDATE bgops.background_operation_workers SET bad_rows = 0 WHERE id = operation;
        UPDATE bgops.changed_rows SET is_due = true WHERE operation_id = operation;
        UPDATE bgops.background_operation_jobs SET status = 0, sqlstate = NULL, error = NULL
        WHERE operation_id = operation AND partition = was.partition AND status = 4;
        PERFORM bgops.wake_jobs(was.partition, operation);
        PERFORM bgops.transition(operation, 0, NULL, client);
    ELSE
        RAISE 'cannot % operation %: it is %', command, operation, was.name USING HINT = CASE was.name
            WHEN 'failed' THEN format('bgops retry %s continues it', operation)
            WHEN 'paused' THEN format('bgops resume %s continues it', operation)
            ELSE 'to do its work once more, queue it with --again' END;
    END IF;
    RETURN coalesce((SELECT s.name FROM bgops.background_operation_workers JOIN bgops.statuses s USING (status)
                     WHERE id = operation), was.name);
END $$;
