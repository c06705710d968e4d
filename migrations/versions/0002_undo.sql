-- What --keep-undo saves. These tables are not partitioned, because saved rows expire at a time of their own.

CREATE TABLE bgops.undo_records (
    operation_id bigint PRIMARY KEY,
    keep interval NOT NULL,
    expires_at timestamptz,
    state text NOT NULL DEFAULT 'kept' CONSTRAINT undo_state_is_known CHECK (state IN ('kept', 'expired', 'discarded')),
    undone_by bigint
);
COMMENT ON TABLE bgops.undo_records IS 'One row for each operation that had --keep-undo. It is kept for good.';
COMMENT ON COLUMN bgops.undo_records.expires_at IS 'NULL until the operation has ended.';
CREATE INDEX undo_records_by_expiry ON bgops.undo_records (expires_at) WHERE state = 'kept';

CREATE TABLE bgops.saved_chunks (
    operation_id bigint NOT NULL,
    statement bigint NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    step integer NOT NULL,
    layout jsonb NOT NULL,
    rows integer NOT NULL,
    bytes integer NOT NULL,
    PRIMARY KEY (operation_id, statement, id)
);
COMMENT ON TABLE bgops.saved_chunks IS 'Up to 1,000 rows that one statement wrote to one table, without their values.';
COMMENT ON COLUMN bgops.saved_chunks.layout IS 'The table, the kind of write, and the columns that were saved.';

CREATE TABLE bgops.saved_rows (
    chunk_id bigint PRIMARY KEY,
    source text NOT NULL,
    saved_by name NOT NULL,
    cells text[] NOT NULL
);
COMMENT ON COLUMN bgops.saved_rows.cells IS 'The values as text, by column and then by row.';
ALTER TABLE bgops.saved_rows ALTER cells SET STORAGE EXTERNAL;

-- Where the table has a row security policy, a role sees only what it saved itself.
ALTER TABLE bgops.saved_rows ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers_of_the_source ON bgops.saved_rows FOR SELECT USING (EXISTS (
    SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = (parse_ident(source))[1]::name AND c.relname = (parse_ident(source))[2]::name
      AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
      AND (saved_by = current_user OR NOT row_security_active(c.oid))));

ALTER TABLE bgops.changed_rows ADD table_name text, ADD sqlstate text, ADD reason text, ADD blocks text[];
COMMENT ON COLUMN bgops.changed_rows.reason IS 'For an undo, why the saved row with this number is a conflict.';
COMMENT ON COLUMN bgops.changed_rows.blocks IS 'Hashes of the values by which children refer to that row.';
CREATE INDEX changed_rows_that_block ON bgops.changed_rows (operation_id) WHERE blocks IS NOT NULL;

ALTER TABLE bgops.background_operation_jobs ADD canary_keys text[];
COMMENT ON COLUMN bgops.background_operation_jobs.canary_keys IS 'The keys of rows that it changed for a canary.';

CREATE FUNCTION bgops.next_saved_statement() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT nextval('bgops.saved_chunks_id_seq')
$$;

-- A batch runs with row security off, under which only the owner may write to a table that has a policy.
CREATE FUNCTION bgops.save(statement bigint, layout jsonb, cells text[], saved_by name) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

-- For a statement whose own settings would not print every value in a form that reads back exactly.
CREATE FUNCTION bgops.exact_text(value anyelement) RETURNS text
LANGUAGE sql STABLE STRICT SET datestyle = ISO SET extra_float_digits = 3 AS $$
    SELECT concat(value)
$$;

-- Deletes a few megabytes of the saved rows that are no longer kept, and returns whether there may be more.
CREATE FUNCTION bgops.free_saved_rows() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    operation bigint := 0;
BEGIN
    -- Saved rows outlive an undo that is under way.
    UPDATE bgops.undo_records SET state = 'expired' WHERE operation_id IN (
        SELECT operation_id FROM bgops.undo_records WHERE state = 'kept' AND expires_at <= now()
        AND NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = undone_by AND status IN (0, 1, 2, 5))
        FOR UPDATE SKIP LOCKED);
    LOOP
        SELECT min(operation_id) INTO operation FROM bgops.saved_chunks WHERE operation_id > operation;
        IF operation IS NULL THEN
            -- The conflicts of a cancelled undo are needed for as long as it could be taken up again.
            DELETE FROM bgops.changed_rows c
            WHERE reason IS NOT NULL
              AND NOT EXISTS (SELECT FROM bgops.undo_records WHERE undone_by = c.operation_id AND state = 'kept')
              AND NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = c.operation_id AND finished_at IS NULL);
            RETURN false;
        END IF;
        EXIT WHEN NOT EXISTS (SELECT FROM bgops.undo_records WHERE operation_id = operation AND state = 'kept');
    END LOOP;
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
