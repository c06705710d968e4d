DROP FUNCTION bgops.transition, bgops.first_release_wait_kind, bgops.set_status, bgops.count_changed, bgops.glance,
              bgops.free_steps;
-- No batch commits without moving its cursor, so a runner of an earlier release now commits none.
ALTER FUNCTION bgops.advance RENAME TO move_cursor;

-- A hash of the tables that the names mean, and of these tables' names, columns, triggers, rules, keys and children. A
-- foreign key has a trigger on each of its two tables. Any change to a catalog row gives it another xmin.
CREATE FUNCTION bgops.signature(names text[], tables oid[]) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN md5(concat(
        ARRAY(SELECT to_regclass(name)::oid FROM unnest(names) AS name),
        ARRAY(SELECT (c.oid, relname, (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = relnamespace))
              FROM pg_catalog.pg_class c WHERE oid = ANY (tables) ORDER BY oid),
        (SELECT (count(*), sum(xmin::text::bigint)) FROM pg_catalog.pg_attribute WHERE attrelid = ANY (tables) AND attnum > 0),
        (SELECT (count(*), sum(xmin::text::bigint)) FROM pg_catalog.pg_rewrite WHERE ev_class = ANY (tables)),
        (WITH RECURSIVE family (id) AS (
             SELECT unnest(tables)
             UNION ALL
             SELECT inhrelid FROM family, LATERAL (
                 SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = family.id OFFSET 0) AS children)
         SELECT ((SELECT sum(id::bigint) FROM family), count(*), sum(xmin::text::bigint),
                 (SELECT sum(indexrelid::bigint) FROM pg_catalog.pg_index
                  WHERE indrelid = ANY (ARRAY(SELECT id FROM family)) AND indisunique AND indisvalid))
         FROM pg_catalog.pg_trigger WHERE tgrelid = ANY (ARRAY(SELECT id FROM family)))));
END $$;

CREATE FUNCTION bgops.require_signature(names text[], tables oid[], expected text) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF bgops.signature(names, tables) <> expected THEN
        RAISE 'a table has changed since the step was compiled' USING ERRCODE = 'BG001';
    END IF;
END $$;

-- A key can be personal data, such as the address of someone whose row was erased, and finished work needs none.
CREATE FUNCTION bgops.forget_keys(part integer, operation bigint) RETURNS void LANGUAGE sql AS $$
    UPDATE bgops.background_operation_jobs
    SET after_key = '{}', cursor_key = '{}', last_key = '{}', canary_keys = NULL, bad_row = NULL
    WHERE partition = part AND operation_id = operation;
    UPDATE bgops.background_operation_workers SET first_key = NULL, key_bounds = NULL WHERE partition = part AND id = operation;
    DELETE FROM bgops.changed_rows WHERE operation_id = operation;
$$;

-- Two operations keep their order if either writes a table that the other reads or writes.
CREATE OR REPLACE FUNCTION bgops.ahead_of(operation bgops.background_operation_workers) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    written regclass[];
    used regclass[];
BEGIN
    IF operation.started_at IS NULL THEN
        written := bgops.with_parents(operation.writes);
        used := written || bgops.with_parents(operation.reads);
        RETURN QUERY
        SELECT id FROM bgops.background_operation_workers
        WHERE id = ANY (operation.after_ids) AND finished_at IS NULL
        UNION
        SELECT id FROM bgops.background_operation_workers
        WHERE operation.ordered AND ordered AND finished_at IS NULL AND (writes && used OR reads && written)
          -- An undo does not wait for the followers of what it undoes, which may never start.
          AND (id < operation.id AND NOT operation.request ? 'undoes' OR started_at IS NOT NULL);
    END IF;
END $$;

-- Puts a queued operation behind its last predecessor, and returns whether it has none.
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
        -- Its enqueue could not see this predecessor, so its range and its time were fixed too early.
        IF blocker IS NOT NULL AND (queued.bounded OR queued.key_bounds IS NOT NULL OR queued.settings ? 'bgops.filter_time') THEN
            UPDATE bgops.background_operation_workers
            SET bounded = false, key_bounds = NULL, settings = settings - 'bgops.filter_time'
            WHERE id = operation AND partition = queued.partition;
            DELETE FROM bgops.background_operation_jobs WHERE operation_id = operation AND partition = queued.partition;
            UPDATE bgops.steps SET compilation = 0 WHERE operation_id = operation;
        END IF;
    END IF;
    RETURN blocker IS NULL;
END $$;

-- The one way to change an operation's status. Returns false, and does nothing, where bgops.transitions
-- does not allow the change.
CREATE FUNCTION bgops.set_status(
    operation bigint, target integer, why text DEFAULT NULL, client text DEFAULT NULL, pauser text DEFAULT 'person',
    kind text DEFAULT NULL, hold interval DEFAULT NULL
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
        UPDATE bgops.undo_records SET expires_at = moment + keep WHERE operation_id = operation;
        -- A dump that leaves out a table cannot be restored while a regclass value still names that table.
        UPDATE bgops.background_operation_workers SET relation = 0, family = '{}', writes = '{}', reads = '{}'
        WHERE id = operation AND partition = was.partition;
        UPDATE bgops.steps SET relations = '{}' WHERE operation_id = operation;
    END IF;
    IF target = 3 THEN
        PERFORM bgops.forget_keys(was.partition, operation);
    END IF;
    RETURN true;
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
                   AND (bgops.with_parents(writes) && (ended.writes || ended.reads) OR bgops.with_parents(reads) && ended.writes))
            ORDER BY id
        LOOP
            PERFORM bgops.set_status(follower, 5, format('operation %s, ahead of it, was cancelled', operation),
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
        PERFORM bgops.set_status(operation, 5, NULL, client);
    ELSIF command = 'cancel' AND was.name <> 'finished' THEN
        PERFORM bgops.set_status(operation, 6, NULL, client);
    ELSIF command IN ('resume', 'retry') AND was.status <= 2 THEN
        UPDATE bgops.background_operation_workers SET due_at = now(), on_hold_until = now()
        WHERE id = operation AND status = 2 AND due_at > now();
        PERFORM bgops.wake_jobs(was.partition, operation);
    ELSIF (command, was.name) = ('resume', 'paused') THEN
        PERFORM bgops.wake_jobs(was.partition, operation);
        PERFORM bgops.set_status(operation, 0, NULL, client);
    ELSIF (command, was.name) = ('retry', 'failed') THEN
        UPDATE bgops.background_operation_workers SET bad_rows = 0 WHERE id = operation;
        UPDATE bgops.changed_rows SET is_due = true WHERE operation_id = operation;
        UPDATE bgops.conflicts SET is_due = true WHERE operation_id = operation;
        UPDATE bgops.background_operation_jobs SET status = 0, sqlstate = NULL, error = NULL
        WHERE operation_id = operation AND partition = was.partition AND status = 4;
        PERFORM bgops.wake_jobs(was.partition, operation);
        PERFORM bgops.set_status(operation, 0, NULL, client);
    ELSE
        RAISE 'cannot % operation %: it is %', command, operation, was.name USING HINT = CASE was.name
            WHEN 'failed' THEN format('bgops retry %s continues it', operation)
            WHEN 'paused' THEN format('bgops resume %s continues it', operation)
            ELSE 'to do its work once more, queue it with --again' END;
    END IF;
    RETURN coalesce((SELECT s.name FROM bgops.background_operation_workers JOIN bgops.statuses s USING (status)
                     WHERE id = operation), was.name);
END $$;

-- What a slot reads before each batch. Where the role may not see another session's state, it can still see its
-- snapshot, which one that sits in a transaction has let go of. 0002_batches.sql says why the rows are looked up backward.
CREATE OR REPLACE FUNCTION bgops.slot_state(part integer, operation bigint, slot uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    sends_wal boolean := true;
    activity jsonb;
BEGIN
    BEGIN
        sends_wal := EXISTS (SELECT FROM pg_stat_get_wal_senders());
    EXCEPTION WHEN OTHERS THEN
        -- The check of replica lag then finds out what it can read, and reports it.
        NULL;
    END;
    BEGIN
        SELECT jsonb_build_object(
            'busy_sessions', coalesce(jsonb_agg(concat_ws(' ', pid, backend_xid, backend_xmin))
                                      FILTER (WHERE application_name NOT LIKE 'bgops%'
                                              AND coalesce(state = 'active', backend_xmin IS NOT NULL)), '[]'),
            'other_batches', count(*) FILTER (WHERE application_name LIKE 'bgops operation%'))
        INTO activity FROM pg_stat_activity
        WHERE (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL) AND usesysid IS NOT NULL AND datid IS NOT NULL
          AND pid <> pg_backend_pid();
    EXCEPTION WHEN OTHERS THEN
        activity := jsonb_build_object('activity_error', SQLERRM);
    END;
    RETURN activity || (SELECT jsonb_build_object(
        'has_slots_at_risk', current_setting('wal_level') = 'logical' OR current_setting('max_slot_wal_keep_size') <> '-1',
        'all_slots', (SELECT count(*) FROM bgops.slots WHERE operation_id IS NOT NULL),
        'duty', (SELECT state || jsonb_build_object('age', extract(epoch FROM clock_timestamp() - decided_at))
                 FROM bgops.duty ORDER BY is_only_row DESC LIMIT 1),
        'running', w.status IN (1, 2) AND w.due_at IS NULL AND control.paused_at IS NULL,
        'is_probing', w.status = 2,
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

-- Makes the operation's range open again. Its jobs become one that has no keys and keeps their counts, which is
-- returned. The caller holds the operation's row lock.
CREATE OR REPLACE FUNCTION bgops.reopen(part integer, operation bigint, later_rows bigint)
RETURNS bgops.background_operation_jobs LANGUAGE plpgsql AS $$
DECLARE
    done bgops.background_operation_jobs;
BEGIN
    WITH gone AS (
        DELETE FROM bgops.background_operation_jobs WHERE partition = part AND operation_id = operation RETURNING *
    )
    INSERT INTO bgops.background_operation_jobs (partition, operation_id, status, after_key, cursor_key, last_key,
                                                 rows_examined, rows_changed, batches, rows_written, written, canary_keys)
    SELECT part, operation, 3, '{}', '{}', '{}', coalesce(sum(rows_examined), 0), coalesce(sum(rows_changed), 0),
           coalesce(sum(batches), 0), coalesce(sum(rows_written), 0), bgops.sum_written(written),
           (bgops.concatenated(canary_keys ORDER BY id))[:1000]
    FROM gone RETURNING * INTO done;
    DELETE FROM bgops.changed_rows WHERE operation_id = operation;
    DELETE FROM bgops.due_roots WHERE operation_id = operation;
    DELETE FROM bgops.partly_deleted WHERE operation_id = operation;
    UPDATE bgops.background_operation_workers
    SET bounded = false, first_key = NULL, key_bounds = NULL, key_order = NULL, staging_rounds = 0, bad_rows = 0,
        batch_size = NULL, vacuumed_at_rows = done.rows_changed, other_rows = done.rows_examined + later_rows,
        estimated_rows = greatest(estimated_rows, done.rows_examined + later_rows)
    WHERE partition = part AND id = operation;
    RETURN done;
END $$;

-- Ends a step whose jobs have all succeeded, and begins the next one.
CREATE OR REPLACE FUNCTION bgops.next_step(part integer, operation bigint, ended integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    next bgops.steps;
    done bgops.background_operation_jobs;
BEGIN
    SELECT * INTO next FROM bgops.steps WHERE operation_id = operation AND number = ended + 1;
    done := bgops.reopen(part, operation, next.later_rows);
    UPDATE bgops.background_operation_jobs SET written = NULL WHERE partition = part AND operation_id = operation;
    UPDATE bgops.steps SET rows_changed = done.rows_changed - changed_before, written = done.written
    WHERE operation_id = operation AND number = ended;
    UPDATE bgops.steps SET changed_before = done.rows_changed WHERE operation_id = operation AND number = next.number;
    UPDATE bgops.background_operation_workers
    SET step = next.number, relation = 0
    WHERE partition = part AND id = operation;
END $$;

-- Deletes some of the staged rows of operations that have ended, and returns whether there may be more.
CREATE OR REPLACE FUNCTION bgops.free_staged_rows() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    operation bigint := 0;
    deleted integer;
BEGIN
    LOOP
        SELECT min(operation_id) INTO operation FROM bgops.staged_rows WHERE operation_id > operation;
        IF operation IS NULL THEN
            RETURN false;
        END IF;
        EXIT WHEN NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = operation AND finished_at IS NULL);
    END LOOP;
    DELETE FROM bgops.changed_rows WHERE operation_id = operation;
    DELETE FROM bgops.due_roots WHERE operation_id = operation;
    DELETE FROM bgops.partly_deleted WHERE operation_id = operation;
    DELETE FROM bgops.staged_rows WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM bgops.staged_rows WHERE operation_id = operation LIMIT 200 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted > 0;
END $$;

-- Deletes a few megabytes of the saved rows that are no longer kept, and returns whether there may be more.
CREATE OR REPLACE FUNCTION bgops.free_saved_rows() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    operation bigint;
BEGIN
    -- Saved rows outlive an undo that is under way.
    UPDATE bgops.undo_records SET state = 'expired' WHERE operation_id = ANY (ARRAY(
        SELECT operation_id FROM bgops.undo_records WHERE state = 'kept' AND expires_at <= now()
        AND NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = undone_by AND status IN (0, 1, 2, 5))
        FOR UPDATE SKIP LOCKED));
    -- A batch that was in flight when the rows were discarded may yet add some.
    UPDATE bgops.undo_records r SET is_freed = true WHERE state <> 'kept' AND NOT is_freed
    AND (SELECT statement FROM bgops.saved_chunks WHERE operation_id = r.operation_id ORDER BY statement LIMIT 1) IS NULL
    AND NOT EXISTS (SELECT FROM bgops.slots WHERE operation_id = r.operation_id);
    SELECT operation_id INTO operation FROM bgops.undo_records r WHERE state <> 'kept' AND NOT is_freed
    AND (SELECT statement FROM bgops.saved_chunks WHERE operation_id = r.operation_id ORDER BY statement LIMIT 1) IS NOT NULL
    ORDER BY operation_id LIMIT 1;
    IF operation IS NULL THEN
        -- The conflicts of a cancelled undo are needed for as long as it could be taken up again.
        DELETE FROM bgops.conflicts c
        WHERE NOT EXISTS (SELECT FROM bgops.undo_records WHERE undone_by = c.operation_id AND state = 'kept')
          AND NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = c.operation_id AND finished_at IS NULL);
        RETURN false;
    END IF;
    WITH first AS (
        SELECT id, statement, sum(bytes) OVER (ORDER BY statement, id) - bytes AS bytes_before
        FROM (SELECT * FROM bgops.saved_chunks WHERE operation_id = operation ORDER BY statement, id LIMIT 500
              FOR UPDATE SKIP LOCKED) AS locked
    ), gone AS (
        DELETE FROM bgops.saved_chunks c USING first
        WHERE (c.operation_id, c.statement, c.id) = (operation, first.statement, first.id) AND bytes_before < 8000000
        RETURNING c.id
    )
    DELETE FROM bgops.saved_rows WHERE chunk_id = ANY (ARRAY(SELECT id FROM gone));
    RETURN FOUND;
END $$;

-- Keeps the outcome of operations whose rows are about to go. Their steps stay only until bgops.erase_statement fires.
CREATE FUNCTION bgops.archive(expired bigint[]) RETURNS void LANGUAGE sql AS $$
    UPDATE bgops.identities i
    SET outcome = (SELECT to_jsonb(o) FROM bgops.operations o WHERE o.id = w.id), operation = to_jsonb(w)
    FROM bgops.background_operation_workers w WHERE w.id = ANY (expired) AND i.operation_id = w.id AND i.operation IS NULL;
    DELETE FROM bgops.steps s
    WHERE operation_id = ANY (expired) AND NOT EXISTS (SELECT FROM bgops.identities WHERE operation_id = s.operation_id);
$$;

-- Drops one partition that is past its retention, and returns its number. Raises 55P03 if the tables are
-- busy, as behind an application's open enqueue; the caller tries another time.
CREATE OR REPLACE FUNCTION bgops.drop_partition() RETURNS integer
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
    PERFORM bgops.archive(ARRAY(SELECT id FROM bgops.background_operation_workers WHERE partition = expired.number));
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

-- Where no new partition can be opened, the newest is never dropped. This deletes some of its operations that are past
-- their retention instead, and returns how many.
CREATE OR REPLACE FUNCTION bgops.delete_expired() RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    newest constant integer := (SELECT max(number) FROM bgops.partitions);
    expired bigint[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('bgops.partitions', 0)) OR NOT bgops.is_published() THEN
        RETURN 0;
    END IF;
    expired := ARRAY(SELECT id FROM bgops.background_operation_workers, bgops.control
                     WHERE partition = newest AND finished_at + retention <= now() LIMIT 200);
    IF expired = '{}' THEN
        RETURN 0;
    END IF;
    PERFORM bgops.archive(expired);
    WITH jobs AS (DELETE FROM bgops.background_operation_jobs WHERE operation_id = ANY (expired) RETURNING *)
    UPDATE bgops.dropped_totals t SET (batches, rows_examined, rows_changed) = (
        SELECT t.batches + coalesce(sum(jobs.batches), 0), t.rows_examined + coalesce(sum(jobs.rows_examined), 0),
               t.rows_changed + coalesce(sum(jobs.rows_changed), 0)
        FROM jobs);
    DELETE FROM bgops.events WHERE operation_id = ANY (expired);
    DELETE FROM bgops.samples WHERE operation_id = ANY (expired);
    DELETE FROM bgops.background_operation_workers WHERE id = ANY (expired);
    RETURN cardinality(expired);
END $$;

-- Identities are kept for good, but a statement may hold the very data that it erased. Once retention has ended, only
-- what identifies the operation and its counts stay. A named one keeps its statement until it is verified, because
-- the deploy gate needs it. So this fires when it is archived, and again when it is verified.
CREATE OR REPLACE FUNCTION bgops.erase_statement() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.outcome := NEW.outcome || jsonb_build_object(
        'statement', '', 'error', NULL, 'bad_rows', '[]'::jsonb, 'options', (NEW.outcome -> 'options') - 'hold_while',
        'steps', (SELECT coalesce(jsonb_agg(step || '{"statement": ""}'), '[]')
                  FROM jsonb_array_elements(NEW.outcome -> 'steps') AS step));
    NEW.operation := NEW.operation || jsonb_build_object(
        'request', (NEW.operation -> 'request') - 'set',
        'settings', (SELECT jsonb_object_agg(key, value) FROM jsonb_each(NEW.operation -> 'settings') WHERE key !~ '\.'),
        'options', '{}'::jsonb, 'defaults', '{}'::jsonb, 'first_key', NULL, 'key_bounds', NULL, 'error', NULL);
    DELETE FROM bgops.steps WHERE operation_id = NEW.operation_id;
    RETURN NEW;
END $$;

DROP TRIGGER record_full_name ON bgops.background_operation_workers;
DROP FUNCTION bgops.record_full_name;
