-- Statuses: 0 queued, 1 active, 2 held, 3 finished, 4 failed, 5 paused, 6 cancelled.
-- Lock order: a pool, then an operation, then those behind it, then jobs.

-- Adds to an operation's history. Only its latest routine events are kept, as a long operation can be
-- held and released many thousand times.
CREATE FUNCTION bgops.note(operation bigint, what text, why text, client text, is_routine boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bgops.events (partition, operation_id, actor, event, detail, routine)
    SELECT partition, id, session_user || coalesce(' (' || client || ')', ''), what, why, is_routine
    FROM bgops.background_operation_workers WHERE id = operation;
    IF is_routine THEN
        DELETE FROM bgops.events
        WHERE operation_id = operation AND routine AND id <= (
            SELECT id FROM bgops.events WHERE operation_id = operation AND routine ORDER BY id DESC OFFSET 50 LIMIT 1);
    END IF;
END $$;

-- Records an operation's totals, if they have moved. The caller has locked its row. Beyond 120 samples, the one
-- with the closest neighbours goes, so that those left spread evenly over the operation's whole life.
CREATE FUNCTION bgops.sample(operation bigint, part integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bgops.samples (partition, operation_id, batches, rows_examined, rows_changed)
    SELECT part, operation, sum(batches), sum(rows_examined), sum(rows_changed)
    FROM bgops.background_operation_jobs WHERE partition = part AND operation_id = operation
    HAVING sum(batches) > 0
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        DELETE FROM bgops.samples
        WHERE partition = part AND operation_id = operation AND batches = (
            SELECT batches FROM bgops.samples WHERE partition = part AND operation_id = operation
            WINDOW around AS (ORDER BY batches)
            ORDER BY lead(taken_at) OVER around - lag(taken_at) OVER around DESC NULLS FIRST OFFSET 120 LIMIT 1);
    END IF;
END $$;

-- The unended operations that this one must wait for. One that has started counts whatever its id, as an
-- application may commit its enqueue long after it drew the id.
CREATE FUNCTION bgops.ahead_of(operation bgops.background_operation_workers) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF operation.started_at IS NULL THEN
        RETURN QUERY
        SELECT id FROM bgops.background_operation_workers
        WHERE id = ANY (operation.after_ids) AND finished_at IS NULL
        UNION
        SELECT id FROM bgops.background_operation_workers
        WHERE operation.ordered AND ordered AND finished_at IS NULL AND family && operation.family
          AND (id < operation.id OR started_at IS NOT NULL);
    END IF;
END $$;

-- Gives a queued operation a due time, or takes it away while another is ahead. Returns whether it is due.
CREATE FUNCTION bgops.line_up(operation bigint) RETURNS boolean LANGUAGE plpgsql AS $$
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
        IF blocker IS NOT NULL AND queued.bounded THEN
            UPDATE bgops.background_operation_workers SET bounded = false
            WHERE id = operation AND partition = queued.partition;
            DELETE FROM bgops.background_operation_jobs WHERE operation_id = operation AND partition = queued.partition;
        END IF;
    END IF;
    RETURN blocker IS NULL;
END $$;

-- The one way to change an operation's status. Returns false, and does nothing, where bgops.transitions
-- does not allow the change.
CREATE FUNCTION bgops.transition(
    operation bigint, target integer, why text DEFAULT NULL, client text DEFAULT NULL,
    hold interval DEFAULT NULL, pauser text DEFAULT 'person'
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

-- Only finishing releases those behind an operation. After a cancel, a person must decide about them.
CREATE FUNCTION bgops.release_followers(operation bigint, client text) RETURNS void LANGUAGE plpgsql AS $$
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
                OR ended.ordered AND ordered AND family && ended.family AND id > operation)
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
CREATE FUNCTION bgops.steer(operation bigint, command text, client text DEFAULT NULL) RETURNS text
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
    ELSIF (command, was.name) = ('resume', 'paused') THEN
        PERFORM bgops.transition(operation, 0, NULL, client);
    ELSIF (command, was.name) = ('retry', 'failed') THEN
        UPDATE bgops.background_operation_workers SET bad_rows = 0 WHERE id = operation;
        UPDATE bgops.background_operation_jobs SET status = 0, sqlstate = NULL, error = NULL
        WHERE operation_id = operation AND partition = was.partition AND status = 4;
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

CREATE FUNCTION bgops.pause(id bigint) RETURNS text LANGUAGE sql AS $$ SELECT bgops.steer(id, 'pause') $$;
CREATE FUNCTION bgops.resume(id bigint) RETURNS text LANGUAGE sql AS $$ SELECT bgops.steer(id, 'resume') $$;
CREATE FUNCTION bgops.cancel(id bigint) RETURNS text LANGUAGE sql AS $$ SELECT bgops.steer(id, 'cancel') $$;

-- Partition upkeep needs the owner's rights, and a runner may have only grants. These two functions decide
-- for themselves whether it is time, so a caller gains nothing by them.

-- Opens a new partition if the newest is old or large, and returns its number. Unlike CREATE TABLE ...
-- PARTITION OF, attaching takes no lock that a reader or writer of the parent would wait for.
CREATE FUNCTION bgops.open_partition() RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
DECLARE
    parents constant text[] := '{background_operation_workers, background_operation_jobs, events, samples}';
    newest bgops.partitions;
    opened integer;
    parent text;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('bgops.partitions', 0)) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO newest FROM bgops.partitions ORDER BY number DESC LIMIT 1;
    IF FOUND AND NOT EXISTS (
        SELECT FROM bgops.control
        WHERE EXISTS (SELECT FROM bgops.background_operation_workers WHERE partition = newest.number)
          AND (newest.opened_at + partition_age <= now() OR partition_size <= (
              SELECT sum(pg_total_relation_size(format('bgops.%s_%s', name, newest.number)::regclass))
              FROM unnest(parents) AS name))
    ) THEN
        RETURN NULL;
    END IF;
    opened := coalesce(newest.number, 0) + 1;
    FOREACH parent IN ARRAY parents LOOP
        EXECUTE format('CREATE TABLE bgops.%1$s_%2$s (LIKE bgops.%1$s INCLUDING ALL)', parent, opened);
        EXECUTE format('ALTER TABLE bgops.%1$s ATTACH PARTITION bgops.%1$s_%2$s FOR VALUES IN (%2$s)', parent, opened);
    END LOOP;
    UPDATE bgops.partitions SET closed_at = now() WHERE number = newest.number;
    INSERT INTO bgops.partitions (number) VALUES (opened);
    RETURN opened;
END $$;

CREATE FUNCTION bgops.is_expired(part bgops.partitions) RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN part.closed_at + retention <= now() THEN NOT EXISTS (
        SELECT FROM bgops.background_operation_workers
        WHERE partition = part.number AND (finished_at IS NULL OR finished_at + retention > now())
    ) ELSE false END
    FROM bgops.control
$$;

-- Drops one partition that is past its retention, and returns its number. Raises 55P03 if the tables are
-- busy, as behind an application's open enqueue; the caller tries another time.
CREATE FUNCTION bgops.drop_partition() RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    expired bgops.partitions;
    done record;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('bgops.partitions', 0)) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO expired FROM bgops.partitions part WHERE bgops.is_expired(part) ORDER BY number LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    UPDATE bgops.identities i
    SET outcome = (SELECT to_jsonb(o) FROM bgops.operations o WHERE o.id = w.id), operation = to_jsonb(w)
    FROM bgops.background_operation_workers w
    WHERE w.partition = expired.number AND i.operation_id = w.id;
    SELECT coalesce(sum(batches), 0) AS batches, coalesce(sum(rows_examined), 0) AS rows_examined,
           coalesce(sum(rows_changed), 0) AS rows_changed
    INTO done FROM bgops.background_operation_jobs WHERE partition = expired.number;
    LOCK TABLE ONLY bgops.background_operation_workers, ONLY bgops.background_operation_jobs, ONLY bgops.events,
               ONLY bgops.samples;
    -- An enqueue may have committed since the first look. Under the lock, none is in flight.
    IF NOT bgops.is_expired(expired) THEN
        RETURN NULL;
    END IF;
    EXECUTE format('DROP TABLE bgops.background_operation_workers_%1$s, bgops.background_operation_jobs_%1$s, '
                   'bgops.events_%1$s, bgops.samples_%1$s', expired.number);
    UPDATE bgops.dropped_totals
    SET batches = batches + done.batches, rows_examined = rows_examined + done.rows_examined,
        rows_changed = rows_changed + done.rows_changed;
    DELETE FROM bgops.partitions WHERE number = expired.number;
    RETURN expired.number;
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA bgops FROM PUBLIC;

DO $$ BEGIN PERFORM bgops.open_partition(); END $$;
