-- The bgops schema, without its partitions. `make schema` generates this file from the migrations.

CREATE SCHEMA bgops;

CREATE FUNCTION bgops.add_written(a jsonb, b jsonb) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE
    AS $$
BEGIN
    IF a IS NULL OR b IS NULL THEN
        RETURN coalesce(a, b);
    END IF;
    RETURN a || (
        SELECT jsonb_object_agg(key, ARRAY[coalesce((a -> key ->> 0)::bigint, 0) + (value ->> 0)::bigint,
                                           coalesce((a -> key ->> 1)::bigint, 0) + (value ->> 1)::bigint,
                                           coalesce((a -> key ->> 2)::bigint, 0) + (value ->> 2)::bigint])
        FROM jsonb_each(b));
END $$;

CREATE TABLE bgops.background_operation_workers (
    id bigint NOT NULL,
    partition integer NOT NULL,
    status smallint DEFAULT 0 NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    due_at timestamp with time zone,
    on_hold_until timestamp with time zone,
    started_at timestamp with time zone,
    finished_at timestamp with time zone,
    name text,
    table_name text NOT NULL,
    relation regclass NOT NULL,
    family regclass[] NOT NULL,
    handler text,
    settings jsonb NOT NULL,
    options jsonb DEFAULT '{}'::jsonb NOT NULL,
    defaults jsonb DEFAULT '{}'::jsonb NOT NULL,
    ordered boolean DEFAULT true NOT NULL,
    after_ids bigint[] DEFAULT '{}'::bigint[] NOT NULL,
    blocked_by bigint,
    bounded boolean DEFAULT false NOT NULL,
    first_key text[],
    estimated_rows bigint,
    bad_rows bigint DEFAULT 0 NOT NULL,
    paused_by text,
    waiting_for text,
    error text,
    batch_size integer,
    rows_per_second double precision,
    paced_until timestamp with time zone,
    wal_position pg_lsn,
    wal_paid_until timestamp with time zone,
    canary_passed bigint,
    vacuumed_at_rows bigint DEFAULT 0 NOT NULL,
    vacuum_slot_id uuid,
    waiting_kind text,
    writes regclass[] DEFAULT '{}'::regclass[] NOT NULL,
    key_order jsonb,
    setbacks integer DEFAULT 0 NOT NULL,
    key_bounds jsonb,
    staging_rounds integer DEFAULT 0 NOT NULL,
    staged_rows bigint DEFAULT 0 NOT NULL,
    snapshot_at timestamp with time zone,
    request jsonb DEFAULT '{}'::jsonb NOT NULL,
    step integer DEFAULT 1 NOT NULL,
    step_count integer DEFAULT 1 NOT NULL,
    other_rows bigint DEFAULT 0 NOT NULL,
    duty_cycle double precision,
    application_load double precision,
    lagging_slots text[] DEFAULT '{}'::text[] NOT NULL,
    vacuum_since text,
    planned_wait_ended_at timestamp with time zone,
    full_name text,
    reads regclass[] DEFAULT '{}'::regclass[] NOT NULL,
    CONSTRAINT operation_ended_has_a_time CHECK (((status = ANY (ARRAY[3, 6])) = (finished_at IS NOT NULL))),
    CONSTRAINT operation_failed_has_an_error CHECK (((status <> 4) OR (error IS NOT NULL))),
    CONSTRAINT operation_held_has_an_end CHECK (((status = 2) = (on_hold_until IS NOT NULL))),
    CONSTRAINT operation_is_due_only_if_queued_or_held CHECK (((due_at IS NULL) OR (status = ANY (ARRAY[0, 2])))),
    CONSTRAINT operation_paused_has_a_cause CHECK (((status = 5) = (paused_by IS NOT NULL))),
    CONSTRAINT operation_queued_is_due_or_blocked CHECK (((status <> 0) OR ((due_at IS NULL) = (blocked_by IS NOT NULL)))),
    CONSTRAINT operation_status_is_known CHECK (((status >= 0) AND (status <= 6)))
)
PARTITION BY LIST (partition);

COMMENT ON TABLE bgops.background_operation_workers IS 'Operations. No foreign key joins the partitioned tables, because dropping a partition would then take more locks. All rows of one operation have the same partition instead, and are dropped together.';

COMMENT ON COLUMN bgops.background_operation_workers.due_at IS 'What the pick orders by. It is NULL while the operation has a slot, is behind another, or needs a person.';

COMMENT ON COLUMN bgops.background_operation_workers.family IS 'The walked table, with its partitions and children.';

COMMENT ON COLUMN bgops.background_operation_workers.handler IS 'What a runner must have imported to pick it.';

COMMENT ON COLUMN bgops.background_operation_workers.defaults IS 'Pacing from the config that it was queued under.';

COMMENT ON COLUMN bgops.background_operation_workers.bounded IS 'Whether its range has been fixed. Its jobs hold the range.';

COMMENT ON COLUMN bgops.background_operation_workers.paused_by IS 'person, interrupt, canary or predecessor.';

COMMENT ON COLUMN bgops.background_operation_workers.waiting_kind IS 'The kind of wait, while the operation is held.';

COMMENT ON COLUMN bgops.background_operation_workers.writes IS 'The tables that its steps write, until it ends.';

COMMENT ON COLUMN bgops.background_operation_workers.key_order IS 'What bgops.key_order gave when the range was fixed.';

COMMENT ON COLUMN bgops.background_operation_workers.setbacks IS 'How many times in a row it was held for missing its deadline, with no row changed in between.';

COMMENT ON COLUMN bgops.background_operation_workers.key_bounds IS 'The first and last key when the operation was queued, unless it had to wait for another.';

COMMENT ON COLUMN bgops.background_operation_workers.snapshot_at IS 'When its rows were first staged.';

COMMENT ON COLUMN bgops.background_operation_workers.request IS 'The options that its steps are compiled with, and that a repeat is compared with.';

COMMENT ON COLUMN bgops.background_operation_workers.other_rows IS 'The part of estimated_rows that is not this step''s: what earlier steps examined, and the estimates of later ones.';

COMMENT ON COLUMN bgops.background_operation_workers.application_load IS 'How many other sessions had a statement under way, on average.';

COMMENT ON COLUMN bgops.background_operation_workers.lagging_slots IS 'Those of the standbys that it was held for.';

COMMENT ON COLUMN bgops.background_operation_workers.vacuum_since IS 'The transaction id from which the next vacuum should be able to reclaim rows.';

COMMENT ON COLUMN bgops.background_operation_workers.planned_wait_ended_at IS 'When it last waited for its window or for a predecessor.';

COMMENT ON COLUMN bgops.background_operation_workers.full_name IS 'Its first table, with the schema, as it was when queued.';

COMMENT ON COLUMN bgops.background_operation_workers.reads IS 'The tables that its steps read, until it ends.';

CREATE FUNCTION bgops.ahead_of(operation bgops.background_operation_workers) RETURNS SETOF bigint
    LANGUAGE plpgsql STABLE
    AS $$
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

CREATE FUNCTION bgops.archive(expired bigint[]) RETURNS void
    LANGUAGE sql
    AS $$
    UPDATE bgops.identities i
    SET outcome = (SELECT to_jsonb(o) FROM bgops.operations o WHERE o.id = w.id), operation = to_jsonb(w)
    FROM bgops.background_operation_workers w WHERE w.id = ANY (expired) AND i.operation_id = w.id AND i.operation IS NULL;
    DELETE FROM bgops.steps s
    WHERE operation_id = ANY (expired) AND NOT EXISTS (SELECT FROM bgops.identities WHERE operation_id = s.operation_id);
$$;

CREATE FUNCTION bgops.cancel(id bigint) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.steer(id, 'cancel') $$;

CREATE FUNCTION bgops.cancel(name text) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.cancel(bgops.operation_id(name)) $$;

CREATE FUNCTION bgops.children_first(row_count bigint, starts integer[], parents integer[], children integer[]) RETURNS TABLE(node integer, start integer, place integer, before integer, after integer)
    LANGUAGE plpgsql IMMUTABLE
    AS $$
DECLARE
    next_edge integer[];
    stacked_at integer[];  -- 0 until a row is reached, and -1 once it has been returned
    stack integer[] := '{}';
    path integer[] := '{}';
    cycle_starts integer[] := '{}';
    top integer := 0;
    depth integer := 0;
    cycles integer := 0;
    current integer;
    child integer;
    edge integer;
BEGIN
    -- The arrays take about 60 bytes of the server's memory for each row.
    IF row_count > 10000000 THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            'more than 10 million of the rows to delete refer to each other, which is too many to put in order; '
            'cancel the operation, and delete them in parts with narrower filters';
    END IF;
    next_edge := array_fill(0, ARRAY[row_count::integer]);
    stacked_at := array_fill(0, ARRAY[row_count::integer]);
    FOR n IN REVERSE cardinality(parents) .. 1 LOOP
        next_edge[parents[n]] := n;
    END LOOP;
    place := 0;
    FOREACH start IN ARRAY starts LOOP
        child := start;
        LOOP
            IF stacked_at[child] = 0 THEN
                top := top + 1;
                stack[top] := child;
                stacked_at[child] := top;
                depth := depth + 1;
                path[depth] := child;
                cycles := cycles + 1;
                cycle_starts[cycles] := top;
            ELSIF stacked_at[child] > 0 THEN
                WHILE cycle_starts[cycles] > stacked_at[child] LOOP
                    cycles := cycles - 1;
                END LOOP;
            END IF;
            EXIT WHEN depth = 0;
            current := path[depth];
            edge := next_edge[current];
            IF parents[edge] = current THEN
                next_edge[current] := edge + 1;
                child := children[edge];
                CONTINUE;
            END IF;
            child := NULL;
            depth := depth - 1;
            IF cycle_starts[cycles] = stacked_at[current] THEN
                FOR n IN cycle_starts[cycles] .. top LOOP
                    node := stack[n];
                    place := place + 1;
                    before := n - cycle_starts[cycles];
                    after := top - n;
                    stacked_at[node] := -1;
                    RETURN NEXT;
                END LOOP;
                top := cycle_starts[cycles] - 1;
                cycles := cycles - 1;
            END IF;
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION bgops.count_written(part integer, operation bigint, job bigint, changed bigint, total bigint, by_table jsonb) RETURNS void
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    place constant tid := bgops.lock_job(part, operation, job);
BEGIN
    UPDATE bgops.background_operation_jobs
    SET rows_changed = rows_changed + changed, rows_written = rows_written + total,
        written = bgops.add_written(written, by_table)
    WHERE partition = part AND ctid = place;
END $$;

CREATE FUNCTION bgops.delete_expired() RETURNS integer
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET lock_timeout TO '100ms'
    AS $$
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

CREATE FUNCTION bgops.describe_collation(id oid) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $$
DECLARE
    own constant jsonb := (SELECT to_jsonb(c) FROM pg_collation c WHERE oid = id);
    database constant jsonb := (SELECT to_jsonb(d) FROM pg_database d WHERE datname = current_database());
    source constant jsonb := CASE own ->> 'collprovider' WHEN 'd' THEN database ELSE own END;
    provider constant text := coalesce(source ->> 'collprovider', source ->> 'datlocprovider', 'c');
    locale constant text := coalesce(
        source ->> 'colllocale', source ->> 'colliculocale', source ->> 'collcollate',
        source ->> 'datlocale', source ->> 'daticulocale', source ->> 'datcollate');
BEGIN
    RETURN CASE WHEN provider = 'b' OR provider = 'c' AND locale IN ('C', 'POSIX') THEN 'C'
                WHEN provider = 'c' THEN regexp_replace(locale, '(?i)utf-?8', 'UTF-8')
                ELSE concat_ws(' ', 'ICU', locale, source ->> 'collicurules', source ->> 'daticurules') END;
END $$;

CREATE FUNCTION bgops.drop_partition() RETURNS integer
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET lock_timeout TO '100ms'
    AS $_$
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
END $_$;

CREATE FUNCTION bgops.end_planned_wait() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    NEW.planned_wait_ended_at := clock_timestamp();
    RETURN NEW;
END $$;

CREATE FUNCTION bgops.erase_statement() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.exact_text(value anyelement) RETURNS text
    LANGUAGE sql STABLE STRICT
    SET "DateStyle" TO 'iso'
    SET extra_float_digits TO '3'
    AS $$
    SELECT concat(value)
$$;

CREATE FUNCTION bgops.forget_keys(part integer, operation bigint) RETURNS void
    LANGUAGE sql
    AS $$
    UPDATE bgops.background_operation_jobs
    SET after_key = '{}', cursor_key = '{}', last_key = '{}', canary_keys = NULL, bad_row = NULL
    WHERE partition = part AND operation_id = operation;
    UPDATE bgops.background_operation_workers SET first_key = NULL, key_bounds = NULL WHERE partition = part AND id = operation;
    DELETE FROM bgops.changed_rows WHERE operation_id = operation;
$$;

CREATE FUNCTION bgops.free_saved_rows() RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $$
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

CREATE FUNCTION bgops.free_staged_rows() RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $$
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

CREATE TABLE bgops.partitions (
    number integer NOT NULL,
    opened_at timestamp with time zone DEFAULT now() NOT NULL,
    closed_at timestamp with time zone
);

COMMENT ON TABLE bgops.partitions IS 'New operations go to the partition with the highest number.';

CREATE FUNCTION bgops.is_expired(part bgops.partitions) RETURNS boolean
    LANGUAGE sql
    AS $$
    SELECT CASE WHEN part.closed_at + retention <= now() THEN NOT EXISTS (
        SELECT FROM bgops.background_operation_workers
        WHERE partition = part.number AND (finished_at IS NULL OR finished_at + retention > now())
    ) ELSE false END
    FROM bgops.control
$$;

CREATE FUNCTION bgops.is_published() RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    SELECT EXISTS (SELECT FROM pg_publication)
       AND EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = 'bgops' AND tablename ~ '^(background|events|samples)')
$$;

CREATE FUNCTION bgops.keep_replaced() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO bgops.identities (identity, fingerprint, work, operation_id)
    VALUES ('replaced:' || OLD.operation_id, '', '', OLD.operation_id);
    UPDATE bgops.identities SET outcome = OLD.outcome, operation = OLD.operation
    WHERE identity = 'replaced:' || OLD.operation_id;
    RETURN NULL;
END $$;

CREATE FUNCTION bgops.key_order(relation regclass, columns jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object('table', relation::oid::bigint, 'columns', coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'collation', "collation", 'number', attnum,
            'rules', bgops.describe_collation(to_regcollation("collation")),
            'version', pg_collation_actual_version(to_regcollation("collation")),
            'labels', (SELECT jsonb_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum
                       WHERE enumtypid = (SELECT coalesce(nullif(typbasetype, 0), oid) FROM pg_type WHERE oid = atttypid))
        ) ORDER BY place), '[]'))
        FROM ROWS FROM (jsonb_to_recordset(columns) AS (name text, "collation" text)) WITH ORDINALITY
             AS given (name, "collation", place)
        LEFT JOIN LATERAL (SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = relation AND attname = name::name
                           OFFSET 0) AS found ON true);
END $$;

CREATE FUNCTION bgops.key_order_change(relation regclass, recorded jsonb) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $$
DECLARE
    current constant jsonb := bgops.key_order(relation, recorded -> 'columns');
BEGIN
    IF current = recorded THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT min(CASE
            -- A restore gives the table another OID, and closes the gaps that dropped columns have left.
            WHEN CASE WHEN current -> 'table' = recorded -> 'table' THEN (was ->> 'number')::int <> (now ->> 'number')::int
                      ELSE (was ->> 'number')::int < (now ->> 'number')::int END
            THEN format('another column has taken the name %s', was ->> 'name')
            WHEN was -> 'rules' <> now -> 'rules'
            THEN format('the collation of %s has changed from %s to %s', was ->> 'name', was ->> 'rules', now ->> 'rules')
            WHEN was ->> 'version' <> now ->> 'version'
            THEN format('the version of the collation of %s has changed from %s to %s',
                        was ->> 'name', was ->> 'version', now ->> 'version')
            WHEN jsonb_typeof(was -> 'labels') = 'array' AND jsonb_typeof(now -> 'labels') = 'array'
                 AND was -> 'labels' IS DISTINCT FROM (
                     SELECT jsonb_agg(label ORDER BY n) FROM jsonb_array_elements(now -> 'labels') WITH ORDINALITY AS l (label, n)
                     WHERE was -> 'labels' @> label)
            THEN format('the values of the enum column %s have changed', was ->> 'name') END)
        FROM ROWS FROM (jsonb_array_elements(recorded -> 'columns'), jsonb_array_elements(current -> 'columns'))
             AS pairs (was, now));
END $$;

CREATE FUNCTION bgops.line_up(operation bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.lock_job(part integer, operation bigint, job bigint) RETURNS tid
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (SELECT ctid FROM bgops.background_operation_jobs
            WHERE partition = part AND operation_id = operation AND id BETWEEN job AND job
            ORDER BY id DESC LIMIT 1 FOR NO KEY UPDATE);
END $$;

CREATE FUNCTION bgops.move_cursor(part integer, operation bigint, job bigint, slot uuid, old_cursor text[], old_last text[], new_cursor text[], new_status integer, examined bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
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

CREATE FUNCTION bgops.next_saved_statement() RETURNS bigint
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    SELECT nextval('bgops.saved_chunks_id_seq')
$$;

CREATE FUNCTION bgops.next_step(part integer, operation bigint, ended integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.note(operation bigint, what text, why text, client text, is_routine boolean DEFAULT false) RETURNS void
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.open_partition() RETURNS integer
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET lock_timeout TO '200ms'
    AS $_$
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
    IF newest.number IS NOT NULL AND bgops.is_published() THEN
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
END $_$;

CREATE FUNCTION bgops.operation_id(reference text) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $_$
DECLARE
    operation bigint;
BEGIN
    IF btrim(reference) ~ '^[0-9]{1,18}$' THEN
        RETURN btrim(reference)::bigint;
    END IF;
    operation := coalesce(
        (SELECT i.operation_id FROM bgops.identities i WHERE identity = 'name:' || reference),
        (SELECT r.operation_id FROM bgops.recurring r WHERE name = reference));
    IF operation IS NULL THEN
        RAISE 'there is no operation %', reference USING HINT = 'bgops.operations lists them.';
    END IF;
    RETURN operation;
END $_$;

CREATE FUNCTION bgops.pause(id bigint) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.steer(id, 'pause') $$;

CREATE FUNCTION bgops.pause(name text) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.pause(bgops.operation_id(name)) $$;

CREATE FUNCTION bgops.record_notification() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    INSERT INTO bgops.notifications (operation_id, event, happened_at, name)
    SELECT NEW.id, name, clock_timestamp(), NEW.name FROM bgops.statuses WHERE status = NEW.status
    ON CONFLICT DO NOTHING;
    DELETE FROM bgops.notifications WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM bgops.notifications WHERE expires_at < now() ORDER BY expires_at LIMIT 10 FOR UPDATE SKIP LOCKED));
    RETURN NULL;
END $$;

CREATE FUNCTION bgops.release_followers(operation bigint, client text) RETURNS void
    LANGUAGE plpgsql
    AS $$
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

CREATE TABLE bgops.background_operation_jobs (
    id bigint NOT NULL,
    partition integer NOT NULL,
    operation_id bigint NOT NULL,
    status smallint DEFAULT 0 NOT NULL,
    after_key text[],
    cursor_key text[],
    last_key text[] NOT NULL,
    slot_id uuid,
    retry_at timestamp with time zone,
    rows_examined bigint DEFAULT 0 NOT NULL,
    rows_changed bigint DEFAULT 0 NOT NULL,
    batches bigint DEFAULT 0 NOT NULL,
    sqlstate text,
    error text,
    attempts integer DEFAULT 0 NOT NULL,
    bad_row jsonb,
    written jsonb,
    rows_written bigint DEFAULT 0 NOT NULL,
    canary_keys text[],
    CONSTRAINT job_in_trouble_has_an_error CHECK (((status = ANY (ARRAY[2, 4])) = (error IS NOT NULL))),
    CONSTRAINT job_status_is_known CHECK ((status = ANY (ARRAY[0, 2, 3, 4]))),
    CONSTRAINT job_succeeded_is_at_its_end CHECK (((status <> 3) OR (NOT (cursor_key IS DISTINCT FROM last_key)))),
    CONSTRAINT job_waiting_has_an_end CHECK (((status = 2) = (retry_at IS NOT NULL)))
)
PARTITION BY LIST (partition);

COMMENT ON TABLE bgops.background_operation_jobs IS 'A job covers the keys above after_key, up to and including last_key, and is done up to cursor_key.';

COMMENT ON COLUMN bgops.background_operation_jobs.status IS '0 pending, 2 waiting, 3 succeeded, 4 failed.';

COMMENT ON COLUMN bgops.background_operation_jobs.attempts IS 'How many times in a row its key has missed the deadline.';

COMMENT ON COLUMN bgops.background_operation_jobs.bad_row IS 'The `table`, `columns` and `key` that name its bad row.';

COMMENT ON COLUMN bgops.background_operation_jobs.written IS 'By table, the rows inserted, updated and deleted.';

COMMENT ON COLUMN bgops.background_operation_jobs.rows_written IS 'What --canary counts. Under --cascade that is the rows of every table, and otherwise the same as rows_changed.';

COMMENT ON COLUMN bgops.background_operation_jobs.canary_keys IS 'The keys of rows that it changed for a canary.';

CREATE FUNCTION bgops.reopen(part integer, operation bigint, later_rows bigint) RETURNS bgops.background_operation_jobs
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.require_signature(names text[], tables oid[], expected text) RETURNS void
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF bgops.signature(names, tables) <> expected THEN
        RAISE 'a table has changed since the step was compiled' USING ERRCODE = 'BG001';
    END IF;
END $$;

CREATE FUNCTION bgops.resume(id bigint) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.steer(id, 'resume') $$;

CREATE FUNCTION bgops.resume(name text) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.resume(bgops.operation_id(name)) $$;

CREATE FUNCTION bgops.retry(id bigint) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.steer(id, 'retry') $$;

CREATE FUNCTION bgops.retry(name text) RETURNS text
    LANGUAGE sql
    AS $$ SELECT bgops.retry(bgops.operation_id(name)) $$;

CREATE FUNCTION bgops.sample(operation bigint, part integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.save(statement bigint, layout jsonb, cells text[], saved_by name) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    WITH chunk AS (
        INSERT INTO bgops.saved_chunks (operation_id, statement, step, layout, rows, bytes)
        SELECT operation_id, statement, current_setting('bgops.step')::integer, layout, array_length(cells, 2),
               pg_column_size(cells) + pg_column_size(layout)
        FROM bgops.undo_records WHERE operation_id = current_setting('bgops.operation')::bigint AND state = 'kept'
        RETURNING id
    )
    INSERT INTO bgops.saved_rows SELECT id, layout ->> 'name', saved_by, cells FROM chunk;
    RETURN FOUND;
END $$;

CREATE FUNCTION bgops.set_status(operation bigint, target integer, why text DEFAULT NULL::text, client text DEFAULT NULL::text, pauser text DEFAULT 'person'::text, kind text DEFAULT NULL::text, hold interval DEFAULT NULL::interval) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.signature(names text[], tables oid[]) RETURNS text
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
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

CREATE FUNCTION bgops.slot_state(part integer, operation bigint, slot uuid) RETURNS jsonb
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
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

CREATE FUNCTION bgops.stage(operation bigint, first bigint, last bigint, place integer, items text[], sources text[], staged_by name) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    INSERT INTO bgops.staged_rows VALUES (operation, first, last, place, staged_by, sources, items);
    RETURN last;
END $$;

CREATE FUNCTION bgops.standby_wait() RETURNS text
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.steer(operation bigint, command text, client text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION bgops.wake_jobs(part integer, operation bigint) RETURNS void
    LANGUAGE sql
    AS $$
    UPDATE bgops.background_operation_workers SET setbacks = 0 WHERE partition = part AND id = operation AND setbacks > 0;
    UPDATE bgops.background_operation_jobs SET retry_at = now(), attempts = 0
    WHERE partition = part AND operation_id = operation AND id IN (
        SELECT id FROM bgops.background_operation_jobs
        WHERE partition = part AND operation_id = operation AND status = 2 FOR UPDATE SKIP LOCKED);
$$;

CREATE FUNCTION bgops.with_parents(tables regclass[]) RETURNS regclass[]
    LANGUAGE plpgsql STABLE
    SET jit TO 'off'
    AS $$
BEGIN
    RETURN (WITH RECURSIVE found (id) AS (
        SELECT unnest(tables)::oid UNION SELECT inhparent FROM pg_inherits JOIN found ON inhrelid = id)
        SELECT coalesce(array_agg(id::regclass), '{}') FROM found);
END $$;

CREATE AGGREGATE bgops.concatenated(anycompatiblearray) (
    SFUNC = array_cat,
    STYPE = anycompatiblearray
);

CREATE AGGREGATE bgops.sum_written(jsonb) (
    SFUNC = bgops.add_written,
    STYPE = jsonb
);

CREATE TABLE bgops.alembic_version (
    version_num character varying(32) NOT NULL
);

CREATE TABLE bgops.changed_rows (
    operation_id bigint NOT NULL,
    number bigint NOT NULL,
    key text[] NOT NULL,
    rows bigint NOT NULL,
    is_due boolean NOT NULL
);

COMMENT ON TABLE bgops.changed_rows IS 'Staged rows that had changed when their batch ran. Those that are due get staged again, and the others are bad rows.';

CREATE TABLE bgops.conflicts (
    operation_id bigint NOT NULL,
    number bigint NOT NULL,
    table_name text NOT NULL,
    key text[] NOT NULL,
    sqlstate text NOT NULL,
    reason text NOT NULL,
    blocks text[],
    is_due boolean DEFAULT false NOT NULL,
    is_consequence boolean DEFAULT false NOT NULL
);

COMMENT ON TABLE bgops.conflicts IS 'The saved rows that an undo has left alone. Those that are due are tried again.';

COMMENT ON COLUMN bgops.conflicts.blocks IS 'Hashes of the values by which children refer to that row.';

COMMENT ON COLUMN bgops.conflicts.is_consequence IS 'Whether it is left alone only because another conflict is.';

CREATE TABLE bgops.control (
    is_only_row boolean DEFAULT true NOT NULL,
    paused_at timestamp with time zone,
    paused_by text,
    runner_seen_at timestamp with time zone,
    time_slice interval DEFAULT '00:00:05'::interval NOT NULL,
    partition_age interval DEFAULT '14 days'::interval NOT NULL,
    partition_size bigint DEFAULT 104857600 NOT NULL,
    retention interval DEFAULT '14 days'::interval NOT NULL,
    lease interval DEFAULT '00:00:10'::interval NOT NULL,
    planned_wait_ended_at timestamp with time zone,
    CONSTRAINT control_has_one_row CHECK (is_only_row),
    CONSTRAINT control_lease_is_positive CHECK ((lease > '00:00:00'::interval))
);

COMMENT ON TABLE bgops.control IS 'One row, with the switch of pause --all and the settings that a config stores.';

COMMENT ON COLUMN bgops.control.lease IS 'How long a slot stays with a runner that has stopped renewing it.';

COMMENT ON COLUMN bgops.control.planned_wait_ended_at IS 'When pause --all was last lifted.';

CREATE TABLE bgops.dropped_totals (
    is_only_row boolean DEFAULT true NOT NULL,
    batches bigint DEFAULT 0 NOT NULL,
    rows_examined bigint DEFAULT 0 NOT NULL,
    rows_changed bigint DEFAULT 0 NOT NULL,
    CONSTRAINT dropped_totals_has_one_row CHECK (is_only_row)
);

COMMENT ON TABLE bgops.dropped_totals IS 'One row, with what the jobs of dropped partitions had done, so that the counters in the metrics never go down.';

CREATE TABLE bgops.due_roots (
    operation_id bigint NOT NULL,
    root text NOT NULL
);

COMMENT ON TABLE bgops.due_roots IS 'The rows that a --cascade is to stage again, with all that lies under them.';

CREATE UNLOGGED TABLE bgops.duty (
    is_only_row boolean DEFAULT true NOT NULL,
    state jsonb NOT NULL,
    decided_at timestamp with time zone NOT NULL,
    next_turn_at timestamp with time zone NOT NULL,
    CONSTRAINT duty_has_one_row CHECK (is_only_row)
);

CREATE TABLE bgops.events (
    id bigint NOT NULL,
    partition integer NOT NULL,
    operation_id bigint NOT NULL,
    happened_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    actor text NOT NULL,
    event text NOT NULL,
    detail text,
    routine boolean DEFAULT false NOT NULL
)
PARTITION BY LIST (partition);

COMMENT ON TABLE bgops.events IS 'Who did what. Of the routine events, which runners cause, only the latest are kept.';

CREATE SEQUENCE bgops.event_ids
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

ALTER SEQUENCE bgops.event_ids OWNED BY bgops.events.id;

CREATE TABLE bgops.followed (
    registry text NOT NULL,
    events text NOT NULL,
    relation regclass NOT NULL,
    "position" bigint,
    gaps jsonb DEFAULT '[]'::jsonb NOT NULL
);

COMMENT ON TABLE bgops.followed IS 'A cursor over an event table, and the ids below it that may still commit.';

CREATE TABLE bgops.identities (
    identity text NOT NULL,
    fingerprint text NOT NULL,
    operation_id bigint NOT NULL,
    verified_at timestamp with time zone,
    outcome jsonb,
    operation jsonb,
    work text
);

COMMENT ON TABLE bgops.identities IS 'What has been queued before, kept for good. outcome and operation are filled in when the partition is dropped.';

COMMENT ON COLUMN bgops.identities.work IS 'The fingerprint without tuning settings. The first release leaves it NULL.';

CREATE SEQUENCE bgops.job_ids
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

ALTER SEQUENCE bgops.job_ids OWNED BY bgops.background_operation_jobs.id;

CREATE TABLE bgops.leftovers (
    operation_id bigint NOT NULL,
    tag text NOT NULL,
    name text NOT NULL,
    relation regclass NOT NULL,
    removal text NOT NULL,
    added_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
);

COMMENT ON TABLE bgops.leftovers IS 'What an operation has added to a table for its own use, and must remove however it ends.';

COMMENT ON COLUMN bgops.leftovers.removal IS 'SQL for format(), which is given the table.';

CREATE TABLE bgops.marks (
    target text NOT NULL,
    is_background boolean DEFAULT false NOT NULL,
    id bigint NOT NULL,
    key text NOT NULL,
    is_removal boolean DEFAULT false NOT NULL,
    scope jsonb,
    operation_id bigint,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    retry_at timestamp with time zone,
    error text
);

COMMENT ON COLUMN bgops.marks.key IS 'A registry item''s key, or a hash of a reconciler''s scope.';

COMMENT ON COLUMN bgops.marks.operation_id IS 'The sweep that made the mark.';

CREATE SEQUENCE bgops.mark_ids
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

ALTER SEQUENCE bgops.mark_ids OWNED BY bgops.marks.id;

CREATE TABLE bgops.notifications (
    operation_id bigint NOT NULL,
    event text NOT NULL,
    happened_at timestamp with time zone NOT NULL,
    name text,
    attempts integer DEFAULT 0 NOT NULL,
    due_at timestamp with time zone DEFAULT now(),
    expires_at timestamp with time zone DEFAULT (now() + '1 day'::interval) NOT NULL,
    problem text
);

COMMENT ON TABLE bgops.notifications IS 'Events for the receiver in [notify]. They are recorded whether or not there is one.';

COMMENT ON COLUMN bgops.notifications.operation_id IS '0 for a recurring entry whose run was refused.';

COMMENT ON COLUMN bgops.notifications.happened_at IS 'For a stall, when it began, so that each stall has one row.';

COMMENT ON COLUMN bgops.notifications.due_at IS 'When a runner may next try to send it, or NULL once it is dealt with.';

COMMENT ON COLUMN bgops.notifications.problem IS 'Why the last attempt to send it failed.';

CREATE SEQUENCE bgops.operation_ids
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

ALTER SEQUENCE bgops.operation_ids OWNED BY bgops.background_operation_workers.id;

CREATE TABLE bgops.pools (
    name text NOT NULL,
    capacity integer NOT NULL,
    wanted_at timestamp with time zone,
    CONSTRAINT pool_has_room CHECK ((capacity > 0))
);

COMMENT ON COLUMN bgops.pools.wanted_at IS 'When a runner last had due work and found no free slot.';

CREATE TABLE bgops.runners (
    id uuid NOT NULL,
    name text NOT NULL,
    operation_ids bigint[],
    code text[] CONSTRAINT runners_handlers_not_null NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    standby_wait text
);

COMMENT ON TABLE bgops.runners IS 'Live runners, so that an operation can say when none of them could work it.';

COMMENT ON COLUMN bgops.runners.operation_ids IS 'The only operations that it works, or NULL for any.';

COMMENT ON COLUMN bgops.runners.standby_wait IS 'What bgops.standby_wait gave when the runner last renewed its lease.';

CREATE TABLE bgops.saved_chunks (
    operation_id bigint NOT NULL,
    statement bigint NOT NULL,
    id bigint NOT NULL,
    step integer NOT NULL,
    layout jsonb NOT NULL,
    rows integer NOT NULL,
    bytes integer NOT NULL
);

COMMENT ON TABLE bgops.saved_chunks IS 'Up to 1,000 rows that one statement wrote to one table, without their values.';

COMMENT ON COLUMN bgops.saved_chunks.layout IS 'The table, the kind of write, and the columns that were saved.';

CREATE TABLE bgops.slots (
    id uuid NOT NULL,
    pool text NOT NULL,
    runner text NOT NULL,
    operation_id bigint,
    taken_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    expires_at timestamp with time zone NOT NULL
);

COMMENT ON TABLE bgops.slots IS 'A slot counts until its row is deleted, either by its holder or, once it has expired, by any runner.';

CREATE TABLE bgops.statuses (
    status smallint NOT NULL,
    name text NOT NULL
);

CREATE TABLE bgops.steps (
    operation_id bigint NOT NULL,
    number integer NOT NULL,
    schema_name text,
    table_name text NOT NULL,
    full_name text,
    family bigint[] NOT NULL,
    statement text NOT NULL,
    method text,
    definition jsonb NOT NULL,
    settings jsonb NOT NULL,
    later_rows bigint NOT NULL,
    changed_before bigint DEFAULT 0 NOT NULL,
    rows_changed bigint,
    written jsonb,
    kind text NOT NULL,
    is_ordered boolean DEFAULT false NOT NULL,
    options jsonb DEFAULT '{}'::jsonb NOT NULL,
    relations regclass[] DEFAULT '{}'::regclass[] NOT NULL,
    compilation integer DEFAULT 0 NOT NULL,
    line integer,
    changes text[],
    progress jsonb DEFAULT '{}'::jsonb NOT NULL
);

COMMENT ON TABLE bgops.steps IS 'An operation''s steps. Its jobs and its range are those of the step that is being worked.';

COMMENT ON COLUMN bgops.steps.schema_name IS 'The schema that --schemas gave it.';

COMMENT ON COLUMN bgops.steps.definition IS 'What it was compiled to, and what the catalog then said of its tables.';

COMMENT ON COLUMN bgops.steps.later_rows IS 'The estimated rows of the steps after it.';

COMMENT ON COLUMN bgops.steps.rows_changed IS 'NULL until the next step has begun.';

COMMENT ON COLUMN bgops.steps.options IS 'Options that it is compiled with, over those in the operation''s request.';

COMMENT ON COLUMN bgops.steps.relations IS 'The tables that it names, until the operation ends.';

COMMENT ON COLUMN bgops.steps.compilation IS 'How many times it has been compiled since it started.';

COMMENT ON COLUMN bgops.steps.changes IS 'A hash of each statement that it carries out, with all those before it in the script.';

COMMENT ON COLUMN bgops.steps.progress IS 'How far it has got, where no job says so, and its recent setbacks.';

CREATE TABLE bgops.undo_records (
    operation_id bigint NOT NULL,
    keep interval NOT NULL,
    expires_at timestamp with time zone,
    state text DEFAULT 'kept'::text NOT NULL,
    undone_by bigint,
    is_freed boolean DEFAULT false NOT NULL,
    CONSTRAINT undo_state_is_known CHECK ((state = ANY (ARRAY['kept'::text, 'expired'::text, 'discarded'::text])))
);

COMMENT ON TABLE bgops.undo_records IS 'One row for each operation that had --keep-undo. It is kept for good.';

COMMENT ON COLUMN bgops.undo_records.expires_at IS 'NULL until the operation has ended.';

COMMENT ON COLUMN bgops.undo_records.is_freed IS 'Whether its saved rows have all been deleted.';

CREATE VIEW bgops.undo_states AS
 SELECT operation_id,
        CASE state
            WHEN 'kept'::text THEN expires_at
            ELSE NULL::timestamp with time zone
        END AS undo_until,
        CASE state
            WHEN 'kept'::text THEN ( SELECT COALESCE(sum(saved_chunks.bytes), (0)::bigint) AS "coalesce"
               FROM bgops.saved_chunks
              WHERE (saved_chunks.operation_id = r.operation_id))
            ELSE NULL::bigint
        END AS undo_bytes,
    undone_by
   FROM bgops.undo_records r;

CREATE VIEW bgops.operations AS
 SELECT w.id,
    w.name,
    NULLIF(w.table_name, ''::text) AS "table",
    s.name AS status,
    done.rows_examined,
    done.rows_changed,
    done.batches,
        CASE
            WHEN (w.status = 3) THEN (1)::double precision
            WHEN (w.estimated_rows > 0) THEN LEAST(((done.rows_examined)::double precision / (w.estimated_rows)::double precision), (0.99)::double precision)
            ELSE NULL::double precision
        END AS progress,
    pace.rows_per_second,
        CASE
            WHEN (w.estimated_rows > done.rows_examined) THEN (((w.estimated_rows - done.rows_examined))::double precision / NULLIF(pace.rows_per_second, (0)::double precision))
            ELSE NULL::double precision
        END AS seconds_left,
    wait.kind_and_text[2] AS waiting_for,
    w.error,
    (COALESCE(( SELECT jsonb_agg(jsonb_build_object('table', COALESCE((background_operation_jobs.bad_row ->> 'table'::text), step.table_name), 'key', (background_operation_jobs.bad_row -> 'key'::text), 'sqlstate', background_operation_jobs.sqlstate, 'error', background_operation_jobs.error) ORDER BY background_operation_jobs.id) AS jsonb_agg
           FROM bgops.background_operation_jobs
          WHERE ((background_operation_jobs.partition = w.partition) AND (background_operation_jobs.operation_id = w.id) AND (background_operation_jobs.status = 4))), '[]'::jsonb) || COALESCE(( SELECT jsonb_agg(jsonb_build_object('table', left_alone.table_name, 'key', left_alone.key, 'sqlstate', left_alone.sqlstate, 'error', left_alone.reason) ORDER BY left_alone.is_consequence, left_alone.number) AS jsonb_agg
           FROM ( SELECT conflicts.is_consequence,
                    conflicts.number,
                    conflicts.table_name,
                    conflicts.key,
                    conflicts.sqlstate,
                    conflicts.reason
                   FROM bgops.conflicts
                  WHERE ((conflicts.operation_id = w.id) AND (NOT conflicts.is_due))
                UNION ALL
                 SELECT false,
                    changed_rows.number,
                    step.table_name,
                    changed_rows.key,
                    '40001'::text,
                        CASE changed_rows.key
                            WHEN '{}'::text[] THEN (changed_rows.rows || ' of the staged rows changed or went before their batch, and cannot be found again'::text)
                            ELSE
                            CASE step.kind
                                WHEN 'cascade'::text THEN 'the row went, or got another key, when it was partly deleted'::text
                                ELSE 'the row changed after the snapshot, so it was left alone'::text
                            END
                        END AS "case"
                   FROM bgops.changed_rows
                  WHERE ((changed_rows.operation_id = w.id) AND (NOT changed_rows.is_due))
          ORDER BY 1, 2
         LIMIT 100000) left_alone), '[]'::jsonb)) AS bad_rows,
    COALESCE(( SELECT steps.statement
           FROM bgops.steps
          WHERE ((steps.operation_id = w.id) AND (steps.number = 1))), ''::text) AS statement,
    w.options,
    w.created_at,
    w.started_at,
    w.finished_at,
    wait.kind_and_text[1] AS waiting_kind,
        CASE
            WHEN ((w.step_count = 1) OR (NOT (EXISTS ( SELECT
               FROM bgops.steps
              WHERE ((steps.operation_id = w.id) AND (steps.method IS DISTINCT FROM step.method)))))) THEN step.method
            ELSE NULL::text
        END AS method,
    w.snapshot_at,
    ( SELECT COALESCE(jsonb_agg(jsonb_build_object('statement', steps.statement, 'table', NULLIF(steps.table_name, ''::text), 'line', steps.line, 'method', steps.method, 'kind', COALESCE("substring"(steps.kind, '^(transaction|index|validate)'::text), 'batches'::text), 'status',
                CASE
                    WHEN (steps.number < w.step) THEN 'finished'::text
                    WHEN ((steps.number = w.step) OR (w.status = 6)) THEN s.name
                    ELSE 'queued'::text
                END, 'rows_changed',
                CASE
                    WHEN (steps.number = w.step) THEN (done.rows_changed - steps.changed_before)
                    ELSE COALESCE(steps.rows_changed, (0)::bigint)
                END) ORDER BY steps.number), '[]'::jsonb) AS "coalesce"
           FROM bgops.steps
          WHERE (((w.step_count > 1) OR (step.kind = ANY (ARRAY['transaction'::text, 'index'::text, 'validate'::text]))) AND (steps.operation_id = w.id))) AS steps,
    ( SELECT COALESCE(jsonb_agg(to_jsonb(totals.*) ORDER BY (totals."table" COLLATE "C")), '[]'::jsonb) AS "coalesce"
           FROM ( SELECT jsonb_each.key AS "table",
                    sum(((jsonb_each.value ->> 0))::bigint) AS inserted,
                    sum(((jsonb_each.value ->> 1))::bigint) AS updated,
                    sum(((jsonb_each.value ->> 2))::bigint) AS deleted
                   FROM ( SELECT background_operation_jobs.written
                           FROM bgops.background_operation_jobs
                          WHERE ((background_operation_jobs.partition = w.partition) AND (background_operation_jobs.operation_id = w.id))
                        UNION ALL
                         SELECT steps.written
                           FROM bgops.steps
                          WHERE ((w.step_count > 1) AND (steps.operation_id = w.id))) parts,
                    LATERAL jsonb_each(parts.written) jsonb_each(key, value)
                  GROUP BY jsonb_each.key) totals) AS tables,
    ( SELECT events.actor
           FROM bgops.events
          WHERE ((events.partition = w.partition) AND (events.operation_id = w.id) AND (events.event = 'enqueued'::text))
          ORDER BY events.id
         LIMIT 1) AS queued_by,
    undo.undo_until,
    undo.undo_bytes,
    undo.undone_by,
        CASE
            WHEN (w.status = 1) THEN COALESCE(w.duty_cycle, (1)::double precision)
            ELSE NULL::double precision
        END AS duty_cycle
   FROM ((((((((((bgops.background_operation_workers w
     CROSS JOIN LATERAL ( SELECT statuses.name
           FROM bgops.statuses
          WHERE (statuses.status = w.status)
         LIMIT 1) s)
     CROSS JOIN LATERAL ( SELECT COALESCE(min(steps.table_name), w.table_name) AS table_name,
            min(steps.method) AS method,
            min(steps.kind) AS kind
           FROM bgops.steps
          WHERE ((steps.operation_id = w.id) AND (steps.number = w.step))) step)
     LEFT JOIN LATERAL ( SELECT undo_states.operation_id,
            undo_states.undo_until,
            undo_states.undo_bytes,
            undo_states.undone_by
           FROM bgops.undo_states
          WHERE (undo_states.operation_id = w.id)
         LIMIT 1) undo ON (true))
     CROSS JOIN ( SELECT control_1.paused_at
           FROM bgops.control control_1
         LIMIT 1) control)
     CROSS JOIN LATERAL ( SELECT (COALESCE(sum(background_operation_jobs.rows_examined), (0)::numeric))::bigint AS rows_examined,
            (COALESCE(sum(background_operation_jobs.rows_changed), (0)::numeric))::bigint AS rows_changed,
            (COALESCE(sum(background_operation_jobs.batches), (0)::numeric))::bigint AS batches,
            min(ARRAY[
                CASE background_operation_jobs.sqlstate
                    WHEN '55P03'::text THEN 'row_lock'::text
                    ELSE 'deadline'::text
                END, background_operation_jobs.error]) FILTER (WHERE (background_operation_jobs.status = 2)) AS waiting_key
           FROM bgops.background_operation_jobs
          WHERE ((background_operation_jobs.partition = w.partition) AND (background_operation_jobs.operation_id = w.id))) done)
     CROSS JOIN LATERAL ( SELECT count(*) AS slots
           FROM bgops.slots
          WHERE ((slots.operation_id = w.id) AND (slots.expires_at > now()))) busy)
     CROSS JOIN LATERAL ( SELECT
                CASE
                    WHEN ((w.status = 1) AND (busy.slots > 0)) THEN (w.rows_per_second * (busy.slots)::double precision)
                    ELSE NULL::double precision
                END AS rows_per_second) pace)
     CROSS JOIN LATERAL ( SELECT regexp_replace(w.handler, '^reconciler:'::text, ''::text) AS code) needs)
     CROSS JOIN LATERAL ( SELECT
                CASE
                    WHEN (count(*) = 0) THEN (('There is no runner. Start bgops schedule'::text || COALESCE((' with --import for the module that defines '::text || needs.code), ''::text)) || '.'::text)
                    WHEN bool_or(((w.handler IS NULL) OR (w.handler = ANY (runners.code)))) THEN NULL::text
                    ELSE format('So far no runner has imported %s. Deploy it, and name its module in imports.'::text, needs.code)
                END AS lack,
            min(runners.standby_wait) AS standby_wait
           FROM bgops.runners
          WHERE ((runners.expires_at > now()) AND ((runners.operation_ids IS NULL) OR (w.id = ANY (runners.operation_ids))))) runner)
     CROSS JOIN LATERAL ( SELECT
                CASE
                    WHEN (w.finished_at IS NOT NULL) THEN NULL::text[]
                    WHEN (w.status = 4) THEN ARRAY['failed'::text, 'It failed, and its error says what to do.'::text]
                    WHEN (w.paused_by = 'interrupt'::text) THEN ARRAY['paused'::text, format('It was paused by Ctrl-C. Repeat the same bgops run, or run: bgops resume %s'::text, w.id)]
                    WHEN (w.status = 5) THEN ARRAY['paused'::text, format('It is paused%s. To continue, run: bgops resume %s'::text, (' because '::text || w.waiting_for), w.id)]
                    WHEN (control.paused_at IS NOT NULL) THEN ARRAY['paused'::text, 'The whole database is paused. To continue, run: bgops resume --all'::text]
                    WHEN (w.blocked_by IS NOT NULL) THEN ARRAY['predecessor'::text, ( SELECT (format('It is waiting for operation %s%s to finish. That one is %s.'::text, w.blocked_by, ((' ('::text || max(ahead.name)) || ')'::text), COALESCE(max(statuses.name), 'gone'::text)) ||
                            CASE
                                WHEN ((max(ahead.status) = 4) AND (w.blocked_by <> ALL (w.after_ids))) THEN ' If their order does not matter, repeat the command with --unordered.'::text
                                ELSE ''::text
                            END)
                       FROM (bgops.background_operation_workers ahead
                         JOIN bgops.statuses USING (status))
                      WHERE (ahead.id = w.blocked_by))]
                    WHEN (runner.standby_wait IS NOT NULL) THEN ARRAY['sync_standby'::text, runner.standby_wait]
                    WHEN (w.status = 2) THEN ARRAY[w.waiting_kind, concat_ws(' '::text, w.waiting_for, runner.lack)]
                    WHEN (busy.slots > 0) THEN
                    CASE
                        WHEN (step.kind ~ '^index'::text) THEN ARRAY['index'::text, concat('It is building an index', ( SELECT concat(': ', pg_stat_progress_create_index.phase, ((', '::text || COALESCE(((100 * pg_stat_progress_create_index.blocks_done) / NULLIF(pg_stat_progress_create_index.blocks_total, 0)), ((100 * pg_stat_progress_create_index.tuples_done) / NULLIF(pg_stat_progress_create_index.tuples_total, 0)))) || '%'::text), ((' (process '::text || NULLIF(pg_stat_progress_create_index.current_locker_pid, 0)) || ')'::text)) AS concat
                           FROM (pg_stat_progress_create_index
                             JOIN pg_class c ON ((c.oid = pg_stat_progress_create_index.index_relid)))
                          WHERE ((pg_stat_progress_create_index.datname = current_database()) AND starts_with((c.relname)::text, (('bgops_'::text || w.id) || '_'::text)))
                         LIMIT 1), '.')]
                        WHEN (step.kind ~ '^validate'::text) THEN ARRAY['validate'::text, 'It is validating a constraint, which reads the whole table.'::text]
                        WHEN ((step.method <> 'range'::text) AND (NOT w.bounded)) THEN ARRAY['staging'::text, 'It is staging its rows, which takes about as long as selecting them.'::text]
                        WHEN (w.vacuum_slot_id IN ( SELECT slots.id
                           FROM bgops.slots)) THEN ARRAY['vacuum'::text, 'It is waiting for its vacuum to finish (--vacuum-every).'::text]
                        WHEN (w.paced_until > (now() + '00:00:01'::interval)) THEN ARRAY['pacing'::text, 'It is pausing before its next batch (--sleep or --rate).'::text]
                        WHEN ((done.waiting_key IS NULL) AND (w.duty_cycle < (1)::double precision)) THEN ARRAY['pacing'::text, format('It is yielding to the application, and works %s%% of the time (--yielding).'::text, round(((100)::double precision * w.duty_cycle)))]
                        ELSE done.waiting_key
                    END
                    WHEN (COALESCE(runner.lack, w.waiting_for) IS NOT NULL) THEN ARRAY['no_runner'::text, concat_ws(' '::text, runner.lack, w.waiting_for)]
                    WHEN (( SELECT count(*) AS count
                       FROM bgops.slots
                      WHERE (slots.pool = 'operations'::text)) >= ( SELECT pools.capacity
                       FROM bgops.pools
                      WHERE (pools.name = 'operations'::text))) THEN ARRAY['slot'::text, 'It is waiting for a free slot.'::text]
                    ELSE ARRAY['slot'::text, 'It is waiting for a runner to take it.'::text]
                END AS kind_and_text
         OFFSET 0) wait);

CREATE TABLE bgops.partly_deleted (
    operation_id bigint NOT NULL,
    root text NOT NULL
);

COMMENT ON TABLE bgops.partly_deleted IS 'The rows that a --cascade has deleted children of, and has not yet deleted.';

CREATE TABLE bgops.reconcilers (
    name text NOT NULL,
    refreshes bigint NOT NULL,
    rows_written bigint NOT NULL
);

CREATE TABLE bgops.recurring (
    name text NOT NULL,
    cron text NOT NULL,
    timezone text NOT NULL,
    ticked_at timestamp with time zone NOT NULL,
    operation_id bigint,
    error text
);

CREATE TABLE bgops.registries (
    name text NOT NULL,
    relation regclass NOT NULL,
    source text
);

COMMENT ON COLUMN bgops.registries.source IS 'The source whose existing items have been queued for registering.';

CREATE TABLE bgops.samples (
    partition integer NOT NULL,
    operation_id bigint NOT NULL,
    batches bigint NOT NULL,
    rows_examined bigint NOT NULL,
    rows_changed bigint NOT NULL,
    taken_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    application_load double precision
)
PARTITION BY LIST (partition);

COMMENT ON TABLE bgops.samples IS 'An operation''s totals over time. The latest says when it last made progress.';

ALTER TABLE bgops.saved_chunks ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME bgops.saved_chunks_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE bgops.saved_rows (
    chunk_id bigint NOT NULL,
    source text NOT NULL,
    saved_by name NOT NULL,
    cells text[] NOT NULL
);
ALTER TABLE ONLY bgops.saved_rows ALTER COLUMN cells SET STORAGE EXTERNAL;

COMMENT ON COLUMN bgops.saved_rows.cells IS 'The values as text, by column and then by row.';

CREATE VIEW bgops.schema_version AS
 SELECT '0003'::text AS revision;

CREATE TABLE bgops.staged_rows (
    operation_id bigint NOT NULL,
    first_number bigint NOT NULL,
    last_number bigint NOT NULL,
    place integer NOT NULL,
    staged_by name NOT NULL,
    sources text[] NOT NULL,
    items text[] NOT NULL
);
ALTER TABLE ONLY bgops.staged_rows ALTER COLUMN items SET STORAGE EXTERNAL;

COMMENT ON TABLE bgops.staged_rows IS 'One column, at this place, of the staged rows with these numbers.';

CREATE TABLE bgops.transitions (
    from_status smallint NOT NULL,
    to_status smallint NOT NULL,
    reason text NOT NULL
);

COMMENT ON TABLE bgops.transitions IS 'Every change of status that is allowed, and why it happens.';

CREATE TABLE bgops.unfilled (
    operation_id bigint NOT NULL,
    filler text NOT NULL,
    key jsonb NOT NULL,
    id uuid DEFAULT gen_random_uuid() NOT NULL
);

COMMENT ON TABLE bgops.unfilled IS 'Rows for which the trigger that keeps a new column filled has met an error.';

ALTER TABLE ONLY bgops.background_operation_jobs ALTER COLUMN id SET DEFAULT nextval('bgops.job_ids'::regclass);

ALTER TABLE ONLY bgops.background_operation_workers ALTER COLUMN id SET DEFAULT nextval('bgops.operation_ids'::regclass);

ALTER TABLE ONLY bgops.events ALTER COLUMN id SET DEFAULT nextval('bgops.event_ids'::regclass);

ALTER TABLE ONLY bgops.marks ALTER COLUMN id SET DEFAULT nextval('bgops.mark_ids'::regclass);

ALTER TABLE ONLY bgops.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);

ALTER TABLE ONLY bgops.background_operation_jobs
    ADD CONSTRAINT background_operation_jobs_pkey PRIMARY KEY (operation_id, id, partition);

ALTER TABLE ONLY bgops.background_operation_workers
    ADD CONSTRAINT background_operation_workers_pkey PRIMARY KEY (id, partition);

ALTER TABLE ONLY bgops.changed_rows
    ADD CONSTRAINT changed_rows_pkey PRIMARY KEY (operation_id, number);

ALTER TABLE ONLY bgops.conflicts
    ADD CONSTRAINT conflicts_pkey PRIMARY KEY (operation_id, number);

ALTER TABLE ONLY bgops.control
    ADD CONSTRAINT control_pkey PRIMARY KEY (is_only_row);

ALTER TABLE ONLY bgops.dropped_totals
    ADD CONSTRAINT dropped_totals_pkey PRIMARY KEY (is_only_row);

ALTER TABLE ONLY bgops.due_roots
    ADD CONSTRAINT due_roots_pkey PRIMARY KEY (operation_id, root);

ALTER TABLE ONLY bgops.duty
    ADD CONSTRAINT duty_pkey PRIMARY KEY (is_only_row);

ALTER TABLE ONLY bgops.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (operation_id, id, partition);

ALTER TABLE ONLY bgops.followed
    ADD CONSTRAINT followed_pkey PRIMARY KEY (registry, events);

ALTER TABLE ONLY bgops.identities
    ADD CONSTRAINT identities_pkey PRIMARY KEY (identity);

ALTER TABLE ONLY bgops.leftovers
    ADD CONSTRAINT leftovers_pkey PRIMARY KEY (operation_id, tag, name);

ALTER TABLE ONLY bgops.marks
    ADD CONSTRAINT marks_pkey PRIMARY KEY (target, is_background, id);

ALTER TABLE ONLY bgops.notifications
    ADD CONSTRAINT notifications_pkey PRIMARY KEY (operation_id, event, happened_at);

ALTER TABLE ONLY bgops.partitions
    ADD CONSTRAINT partitions_pkey PRIMARY KEY (number);

ALTER TABLE ONLY bgops.partly_deleted
    ADD CONSTRAINT partly_deleted_pkey PRIMARY KEY (operation_id, root);

ALTER TABLE ONLY bgops.pools
    ADD CONSTRAINT pools_pkey PRIMARY KEY (name);

ALTER TABLE ONLY bgops.reconcilers
    ADD CONSTRAINT reconcilers_pkey PRIMARY KEY (name);

ALTER TABLE ONLY bgops.recurring
    ADD CONSTRAINT recurring_pkey PRIMARY KEY (name);

ALTER TABLE ONLY bgops.registries
    ADD CONSTRAINT registries_pkey PRIMARY KEY (name);

ALTER TABLE ONLY bgops.runners
    ADD CONSTRAINT runners_pkey PRIMARY KEY (id);

ALTER TABLE ONLY bgops.samples
    ADD CONSTRAINT samples_pkey PRIMARY KEY (operation_id, batches, partition);

ALTER TABLE ONLY bgops.saved_chunks
    ADD CONSTRAINT saved_chunks_pkey PRIMARY KEY (operation_id, statement, id);

ALTER TABLE ONLY bgops.saved_rows
    ADD CONSTRAINT saved_rows_pkey PRIMARY KEY (chunk_id);

ALTER TABLE ONLY bgops.slots
    ADD CONSTRAINT slots_pkey PRIMARY KEY (id);

ALTER TABLE ONLY bgops.staged_rows
    ADD CONSTRAINT staged_rows_pkey PRIMARY KEY (operation_id, last_number, place);

ALTER TABLE ONLY bgops.statuses
    ADD CONSTRAINT statuses_pkey PRIMARY KEY (status);

ALTER TABLE ONLY bgops.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (operation_id, number);

ALTER TABLE ONLY bgops.transitions
    ADD CONSTRAINT transitions_pkey PRIMARY KEY (from_status, to_status);

ALTER TABLE ONLY bgops.undo_records
    ADD CONSTRAINT undo_records_pkey PRIMARY KEY (operation_id);

ALTER TABLE ONLY bgops.unfilled
    ADD CONSTRAINT unfilled_pkey PRIMARY KEY (id);

CREATE INDEX conflicts_by_hash ON bgops.conflicts USING gin (blocks) WITH (fastupdate=off);

CREATE INDEX conflicts_that_block ON bgops.conflicts USING btree (operation_id) WHERE (blocks IS NOT NULL);

CREATE INDEX identities_by_operation ON bgops.identities USING btree (operation_id);

CREATE INDEX identities_by_work ON bgops.identities USING btree (COALESCE(work, fingerprint));

CREATE INDEX jobs_left ON ONLY bgops.background_operation_jobs USING btree (operation_id, status) WHERE (status <> 3);

CREATE INDEX marks_by_key ON bgops.marks USING btree (target, key);

CREATE INDEX marks_by_operation ON bgops.marks USING btree (operation_id) WHERE (operation_id IS NOT NULL);

CREATE INDEX notifications_by_expiry ON bgops.notifications USING btree (expires_at);

CREATE INDEX notifications_due ON bgops.notifications USING btree (due_at) WHERE (due_at IS NOT NULL);

CREATE INDEX operations_blocked ON ONLY bgops.background_operation_workers USING btree (blocked_by) WHERE (blocked_by IS NOT NULL);

CREATE INDEX operations_by_status ON ONLY bgops.background_operation_workers USING btree (status, id);

CREATE INDEX operations_due ON ONLY bgops.background_operation_workers USING btree (due_at) INCLUDE (id, partition, handler) WHERE (due_at IS NOT NULL);

CREATE INDEX operations_ended ON ONLY bgops.background_operation_workers USING btree (finished_at, id) WHERE (finished_at IS NOT NULL);

CREATE INDEX operations_in_line ON ONLY bgops.background_operation_workers USING gin (((family || writes))) WITH (fastupdate=off) WHERE (ordered AND (finished_at IS NULL));

CREATE INDEX operations_running ON ONLY bgops.background_operation_workers USING btree (id) WHERE ((status = ANY (ARRAY[1, 2])) AND (due_at IS NULL));

CREATE INDEX operations_sweeping ON ONLY bgops.background_operation_workers USING btree (handler, id) WHERE (handler ~~ 'reconciler:%'::text);

CREATE INDEX operations_swept ON ONLY bgops.background_operation_workers USING btree (handler, id) WHERE ((status = 3) AND (handler ~~ 'reconciler:%'::text));

CREATE INDEX undo_records_by_expiry ON bgops.undo_records USING btree (expires_at) WHERE (state = 'kept'::text);

CREATE INDEX undo_records_to_free ON bgops.undo_records USING btree (operation_id) WHERE ((state <> 'kept'::text) AND (NOT is_freed));

CREATE TRIGGER end_planned_wait BEFORE UPDATE OF status, blocked_by ON bgops.background_operation_workers FOR EACH ROW WHEN (((old.waiting_kind = 'window'::text) OR (old.blocked_by IS NOT NULL))) EXECUTE FUNCTION bgops.end_planned_wait();

CREATE TRIGGER end_planned_wait BEFORE UPDATE OF paused_at ON bgops.control FOR EACH ROW WHEN ((old.paused_at IS NOT NULL)) EXECUTE FUNCTION bgops.end_planned_wait();

CREATE TRIGGER erase_statement BEFORE UPDATE ON bgops.identities FOR EACH ROW WHEN (((new.operation IS NOT NULL) AND ((new.identity !~~ 'name:%'::text) OR (new.verified_at IS NOT NULL)))) EXECUTE FUNCTION bgops.erase_statement();

CREATE TRIGGER keep_replaced AFTER UPDATE OF operation_id ON bgops.identities FOR EACH ROW WHEN ((new.operation_id <> old.operation_id)) EXECUTE FUNCTION bgops.keep_replaced();

CREATE TRIGGER record_notification AFTER UPDATE OF status ON bgops.background_operation_workers FOR EACH ROW WHEN (((new.status <> old.status) AND ((new.status = ANY (ARRAY[3, 4])) OR (new.paused_by <> ALL (ARRAY['person'::text, 'interrupt'::text]))))) EXECUTE FUNCTION bgops.record_notification();

CREATE POLICY readers_of_the_source ON bgops.saved_rows FOR SELECT USING ((EXISTS ( SELECT
   FROM (pg_class c
     JOIN pg_namespace n ON ((n.oid = c.relnamespace)))
  WHERE ((n.nspname = ((parse_ident(saved_rows.source))[1])::name) AND (c.relname = ((parse_ident(saved_rows.source))[2])::name) AND has_schema_privilege(n.oid, 'USAGE'::text) AND has_table_privilege(c.oid, 'SELECT'::text) AND ((saved_rows.saved_by = CURRENT_USER) OR (NOT row_security_active(c.oid)))))));

CREATE POLICY readers_of_the_sources ON bgops.staged_rows FOR SELECT USING (((staged_by = CURRENT_USER) OR (NOT (EXISTS ( SELECT
   FROM unnest(staged_rows.sources) source(source)
  WHERE (NOT (EXISTS ( SELECT
           FROM (pg_class c
             JOIN pg_namespace n ON ((n.oid = c.relnamespace)))
          WHERE ((n.nspname = ((parse_ident(source.source))[1])::name) AND (c.relname = ((parse_ident(source.source))[2])::name) AND has_schema_privilege(n.oid, 'USAGE'::text) AND has_table_privilege(c.oid, 'SELECT'::text) AND (NOT row_security_active(c.oid)))))))))));

ALTER TABLE bgops.saved_rows ENABLE ROW LEVEL SECURITY;

ALTER TABLE bgops.staged_rows ENABLE ROW LEVEL SECURITY;
