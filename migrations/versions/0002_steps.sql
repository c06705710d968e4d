-- An operation with several steps keeps its first statement in its own row, and all of them in bgops.steps. Its jobs,
-- its range and its method are those of the step that is being worked.

ALTER TABLE bgops.background_operation_workers
    ADD request jsonb NOT NULL DEFAULT '{}',
    ADD step integer NOT NULL DEFAULT 1,
    ADD step_count integer NOT NULL DEFAULT 1,
    ADD other_rows bigint NOT NULL DEFAULT 0;
COMMENT ON COLUMN bgops.background_operation_workers.request IS 'Options such as --cascade, with which a repeat is compared.';
COMMENT ON COLUMN bgops.background_operation_workers.other_rows IS
    'The part of estimated_rows that is not this step''s: what earlier steps examined, and the estimates of later ones.';

ALTER TABLE bgops.background_operation_jobs ADD written jsonb, ADD rows_written bigint NOT NULL DEFAULT 0;
COMMENT ON COLUMN bgops.background_operation_jobs.written IS 'By table, the rows inserted, updated and deleted.';
COMMENT ON COLUMN bgops.background_operation_jobs.rows_written IS
    'What --canary counts. Under --cascade that is the rows of every table, and otherwise the same as rows_changed.';

CREATE TABLE bgops.steps (
    operation_id bigint NOT NULL,
    number integer NOT NULL,
    schema_name text,
    table_name text NOT NULL,
    full_name text NOT NULL,
    family bigint[] NOT NULL,
    statement text NOT NULL,
    method text NOT NULL,
    definition jsonb NOT NULL,
    walk jsonb NOT NULL,
    settings jsonb NOT NULL,
    later_rows bigint NOT NULL,
    changed_before bigint NOT NULL DEFAULT 0,
    rows_changed bigint,
    written jsonb,
    PRIMARY KEY (operation_id, number)
);
COMMENT ON COLUMN bgops.steps.schema_name IS 'The schema that --schemas gave it.';
COMMENT ON COLUMN bgops.steps.later_rows IS 'The estimated rows of the steps after it.';
COMMENT ON COLUMN bgops.steps.rows_changed IS 'NULL until the next step has begun.';

CREATE FUNCTION bgops.add_written(a jsonb, b jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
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
CREATE AGGREGATE bgops.sum_written(jsonb) (SFUNC = bgops.add_written, STYPE = jsonb);

-- Makes the operation's range open again. Its jobs become one that has no keys and keeps their counts, which is
-- returned. The caller holds the operation's row lock.
CREATE FUNCTION bgops.reopen(part integer, operation bigint, later_rows bigint)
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
           coalesce(sum(batches), 0), coalesce(sum(greatest(rows_written, rows_changed)), 0), bgops.sum_written(written),
           (bgops.concatenated(canary_keys ORDER BY id))[:1000]
    FROM gone RETURNING * INTO done;
    DELETE FROM bgops.changed_rows WHERE operation_id = operation;
    DELETE FROM bgops.partly_deleted WHERE operation_id = operation;
    UPDATE bgops.background_operation_workers
    SET bounded = false, first_key = NULL, key_bounds = NULL, key_order = NULL, staging_rounds = 0, bad_rows = 0,
        batch_size = NULL, vacuumed_at_rows = done.rows_changed, other_rows = done.rows_examined + later_rows,
        estimated_rows = greatest(estimated_rows, done.rows_examined + later_rows)
    WHERE partition = part AND id = operation;
    RETURN done;
END $$;

-- Ends a step whose jobs have all succeeded, and begins the next one.
CREATE FUNCTION bgops.next_step(part integer, operation bigint, ended integer) RETURNS void LANGUAGE plpgsql AS $$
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
    SET step = next.number, method = next.method, relation = coalesce(to_regclass(next.full_name), 0)
    WHERE partition = part AND id = operation;
END $$;

-- Steps hold statements, so they go when their operation's statement is erased.
CREATE FUNCTION bgops.free_steps() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    DELETE FROM bgops.steps WHERE operation_id = ANY (ARRAY(
        SELECT operation_id FROM bgops.steps first WHERE number = 1
        AND NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = first.operation_id)
        AND NOT EXISTS (SELECT FROM bgops.identities
                        WHERE operation_id = first.operation_id AND identity LIKE 'name:%' AND verified_at IS NULL)));
$$;
