-- Every operation has its steps in bgops.steps. What the earlier layout held is set aside here, and converted once the
-- tables have their new shape. An unlogged table is not published, so subscribers see only rows of the new shape.
CREATE UNLOGGED TABLE bgops.earlier_steps AS
WITH operations AS (
    SELECT id, to_jsonb(w) || jsonb_build_object('relation', relation::oid::bigint, 'family', family::oid[]::bigint[]) AS fields
    FROM bgops.background_operation_workers w
    UNION ALL
    SELECT operation_id, operation || '{"relation": 0, "family": []}' FROM bgops.identities
    WHERE operation #>> '{definition, text}' <> ''
      AND NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = operation_id)
)
SELECT id AS operation_id, coalesce(s.number, 1) AS number, s.number IS NULL AS is_new,
       fields ->> 'finished_at' IS NULL AS is_open,
       CASE WHEN coalesce(s.number = (fields ->> 'step')::int, true) THEN nullif((fields ->> 'relation')::oid, 0) END AS relation,
       coalesce(s.schema_name, (parse_ident(fields #>> '{definition, must_exist, 0}'))[1]) AS schema_name,
       coalesce(s.table_name, fields ->> 'table_name') AS table_name, coalesce(s.full_name, fields ->> 'full_name') AS full_name,
       coalesce(s.family, ARRAY(SELECT jsonb_array_elements_text(fields -> 'family')::bigint)) AS family,
       coalesce(s.method, fields ->> 'method', 'range') AS method, own.definition AS work,
       coalesce(s.walk, fields -> 'walk') || coalesce(own.definition -> 'walker', '{}') AS walker,
       nullif(regexp_replace(fields ->> 'handler', '^bgops>=0\.2 ?', ''), '') AS requires,
       (fields -> 'settings') || coalesce(s.settings, '{}') AS settings
FROM operations LEFT JOIN bgops.steps s ON s.operation_id = id,
     LATERAL (SELECT coalesce(s.definition, fields -> 'definition')) AS own (definition);

ALTER TABLE bgops.steps
    DROP walk,
    ALTER full_name DROP NOT NULL,
    ALTER method DROP NOT NULL,
    ADD kind text NOT NULL DEFAULT '',
    ADD is_ordered boolean NOT NULL DEFAULT false,
    ADD options jsonb NOT NULL DEFAULT '{}',
    ADD relations regclass[] NOT NULL DEFAULT '{}',
    ADD compilation integer NOT NULL DEFAULT 0,
    ADD line integer,
    ADD changes text[],
    ADD progress jsonb NOT NULL DEFAULT '{}';
ALTER TABLE bgops.steps ALTER kind DROP DEFAULT;
COMMENT ON TABLE bgops.steps IS 'An operation''s steps. Its jobs and its range are those of the step that is being worked.';
COMMENT ON COLUMN bgops.steps.definition IS 'What it was compiled to, and what the catalog then said of its tables.';
COMMENT ON COLUMN bgops.steps.options IS 'Options that it is compiled with, over those in the operation''s request.';
COMMENT ON COLUMN bgops.steps.changes IS 'A hash of each statement that it carries out, with all those before it in the script.';
COMMENT ON COLUMN bgops.steps.progress IS 'How far it has got, where no job says so, and its recent setbacks.';
COMMENT ON COLUMN bgops.steps.relations IS 'The tables that it names, until the operation ends.';
COMMENT ON COLUMN bgops.steps.compilation IS 'How many times it has been compiled since it started.';
COMMENT ON COLUMN bgops.background_operation_workers.request IS
    'The options that its steps are compiled with, and that a repeat is compared with.';
COMMENT ON COLUMN bgops.background_operation_workers.key_bounds IS
    'The first and last key when the operation was queued, unless it had to wait for another.';
COMMENT ON TABLE bgops.alembic_version IS NULL;

CREATE TABLE bgops.conflicts (
    operation_id bigint NOT NULL,
    number bigint NOT NULL,
    table_name text NOT NULL,
    key text[] NOT NULL,
    sqlstate text NOT NULL,
    reason text NOT NULL,
    blocks text[],
    is_due boolean NOT NULL DEFAULT false,
    is_consequence boolean NOT NULL DEFAULT false,
    PRIMARY KEY (operation_id, number)
);
CREATE INDEX conflicts_that_block ON bgops.conflicts (operation_id) WHERE blocks IS NOT NULL;
CREATE INDEX conflicts_by_hash ON bgops.conflicts USING gin (blocks) WITH (fastupdate = off);
COMMENT ON TABLE bgops.conflicts IS 'The saved rows that an undo has left alone. Those that are due are tried again.';
COMMENT ON COLUMN bgops.conflicts.is_consequence IS 'Whether it is left alone only because another conflict is.';
COMMENT ON COLUMN bgops.conflicts.blocks IS 'Hashes of the values by which children refer to that row.';

CREATE TABLE bgops.due_roots (operation_id bigint NOT NULL, root text NOT NULL, PRIMARY KEY (operation_id, root));
COMMENT ON TABLE bgops.due_roots IS 'The rows that a --cascade is to stage again, with all that lies under them.';

ALTER TABLE bgops.notifications ADD problem text;
COMMENT ON COLUMN bgops.notifications.operation_id IS '0 for a recurring entry whose run was refused.';
COMMENT ON COLUMN bgops.notifications.problem IS 'Why the last attempt to send it failed.';

CREATE TABLE bgops.leftovers (
    operation_id bigint NOT NULL,
    tag text NOT NULL,
    name text NOT NULL,
    relation regclass NOT NULL,
    removal text NOT NULL,
    added_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (operation_id, tag, name)
);
COMMENT ON TABLE bgops.leftovers IS 'What an operation has added to a table for its own use, and must remove however it ends.';
COMMENT ON COLUMN bgops.leftovers.removal IS 'SQL for format(), which is given the table.';

CREATE TABLE bgops.unfilled (
    operation_id bigint NOT NULL,
    filler text NOT NULL,
    key jsonb NOT NULL,
    id uuid PRIMARY KEY DEFAULT gen_random_uuid()
);
COMMENT ON TABLE bgops.unfilled IS 'Rows for which the trigger that keeps a new column filled has met an error.';

-- A subscriber gets new rows from its publisher, and must not have them already.
INSERT INTO bgops.conflicts
SELECT operation_id, number, table_name, key, sqlstate, reason, blocks, is_due FROM bgops.changed_rows
WHERE reason IS NOT NULL AND NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = 'bgops.steps'::regclass);

-- A runner of an earlier release fails when it next renews its lease, and picks no more work.
ALTER TABLE bgops.runners RENAME handlers TO code;

DROP INDEX bgops.operations_sweeping;
CREATE INDEX operations_sweeping ON bgops.background_operation_workers (handler, id) WHERE handler LIKE 'reconciler:%';

ALTER TABLE bgops.background_operation_workers ADD reads regclass[] NOT NULL DEFAULT '{}';
COMMENT ON COLUMN bgops.background_operation_workers.writes IS 'The tables that its steps write, until it ends.';
COMMENT ON COLUMN bgops.background_operation_workers.reads IS 'The tables that its steps read, until it ends.';

ALTER TABLE bgops.undo_records ADD is_freed boolean NOT NULL DEFAULT false;
COMMENT ON COLUMN bgops.undo_records.is_freed IS 'Whether its saved rows have all been deleted.';
CREATE INDEX undo_records_to_free ON bgops.undo_records (operation_id) WHERE state <> 'kept' AND NOT is_freed;
COMMENT ON COLUMN bgops.background_operation_workers.application_load IS 'How many other sessions had a statement under way, on average.';
