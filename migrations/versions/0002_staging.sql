-- Staged rows are kept in fixed, logged tables, so they survive a crash, a failover and a dump. A table that was made
-- for each operation would stop a subscriber to all tables.

ALTER TABLE bgops.background_operation_workers
    ADD method text NOT NULL DEFAULT 'range',
    ADD key_bounds jsonb,
    ADD staging_rounds integer NOT NULL DEFAULT 0,
    ADD staged_rows bigint NOT NULL DEFAULT 0,
    ADD snapshot_at timestamptz;
COMMENT ON COLUMN bgops.background_operation_workers.key_bounds IS
    'For staged rows, the first and last key when the operation was queued, unless it had to wait for another.';
COMMENT ON COLUMN bgops.background_operation_workers.snapshot_at IS 'When its rows were first staged.';
ALTER TABLE bgops.background_operation_jobs ADD bad_row jsonb;
COMMENT ON COLUMN bgops.background_operation_jobs.bad_row IS 'The `table`, `columns` and `key` that name its bad row.';

CREATE TABLE bgops.staged_rows (
    operation_id bigint NOT NULL,
    first_number bigint NOT NULL,
    last_number bigint NOT NULL,
    place integer NOT NULL,
    staged_by name NOT NULL,
    sources text[] NOT NULL,
    items text[] NOT NULL,
    PRIMARY KEY (operation_id, last_number, place)
);
COMMENT ON TABLE bgops.staged_rows IS 'One column, at this place, of the staged rows with these numbers.';
-- Compressing them would take longer than writing them.
ALTER TABLE bgops.staged_rows ALTER items SET STORAGE EXTERNAL;

-- A role sees the rows that it staged itself, and those whose source tables it can read in full.
ALTER TABLE bgops.staged_rows ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers_of_the_sources ON bgops.staged_rows FOR SELECT USING (
    staged_by = current_user OR NOT EXISTS (
        SELECT FROM unnest(sources) AS source WHERE NOT EXISTS (
            SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = (parse_ident(source))[1]::name AND c.relname = (parse_ident(source))[2]::name
              AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
              AND NOT row_security_active(c.oid))));

CREATE TABLE bgops.changed_rows (
    operation_id bigint NOT NULL,
    number bigint NOT NULL,
    key text[] NOT NULL,
    rows bigint NOT NULL,
    is_due boolean NOT NULL,
    PRIMARY KEY (operation_id, number)
);
COMMENT ON TABLE bgops.changed_rows IS
    'Staged rows that had changed when their batch ran. Those that are due get staged again, and the others are bad rows.';

CREATE AGGREGATE bgops.concatenated(anycompatiblearray) (SFUNC = array_cat, STYPE = anycompatiblearray);

-- Staging runs with row security off, under which only the owner may write to a table that has a policy.
CREATE FUNCTION bgops.stage(
    operation bigint, first bigint, last bigint, place integer, items text[], sources text[], staged_by name
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO bgops.staged_rows VALUES (operation, first, last, place, staged_by, sources, items);
    RETURN last;
END $$;

-- Deletes some of the staged rows of operations that have ended, and returns whether there may be more.
CREATE FUNCTION bgops.free_staged_rows() RETURNS boolean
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
    DELETE FROM bgops.partly_deleted WHERE operation_id = operation;
    DELETE FROM bgops.staged_rows WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM bgops.staged_rows WHERE operation_id = operation LIMIT 200 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted > 0;
END $$;
