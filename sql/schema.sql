-- Installing the schema, and reading its version.

-- name: installed
SELECT current_database()::text AS database, current_user::text AS role,
       current_setting('server_version_num')::int AS server_version,
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS usable,
       EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'schema_version') AS has_version_view
FROM (SELECT) AS one
LEFT JOIN pg_namespace n ON n.nspname = 'bgops'
LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'alembic_version';

-- name: has_rows
SELECT EXISTS (SELECT FROM bgops.alembic_version);

-- name: restore_partitions
INSERT INTO bgops.partitions (number, closed_at)
SELECT number, CASE WHEN number < max(number) OVER () THEN now() END
FROM (SELECT substring(inhrelid::regclass::text FROM '\d+$')::int AS number
      FROM pg_inherits WHERE inhparent = 'bgops.background_operation_workers'::regclass) AS existing
ON CONFLICT DO NOTHING;

-- name: restore_stamp
INSERT INTO bgops.alembic_version VALUES (%(revision)s);

-- name: lift_statement_timeout
-- A revision may wait minutes for its locks, and cannot lift the timeout from inside the DO block that it runs in.
SELECT set_config('bgops.script_statement_timeout', current_setting('statement_timeout'), true),
       set_config('statement_timeout', '0', true);

-- name: restore_statement_timeout
-- Outside a transaction, nothing was lifted and nothing was saved.
SELECT set_config('statement_timeout', saved, true)
FROM current_setting('bgops.script_statement_timeout') AS saved WHERE saved <> '';

-- name: apply_if_missing
-- The body of a DO block.
DECLARE
    installed text := CASE WHEN to_regclass('bgops.alembic_version') IS NULL THEN '' ELSE '0001' END;
BEGIN
    IF to_regclass('bgops.schema_version') IS NOT NULL THEN
        SELECT revision INTO installed FROM bgops.schema_version;
    END IF;
    IF installed < %(revision)s THEN
        EXECUTE %(sql)s;
    END IF;
END;

-- name: require_revision
-- The start of a printed upgrade.
DO $$
DECLARE
    installed text := '0001';
BEGIN
    IF to_regclass('bgops.schema_version') IS NOT NULL THEN
        SELECT revision INTO installed FROM bgops.schema_version;
    END IF;
    IF installed <> %(revision)s THEN
        RAISE 'this script upgrades bgops from revision %, but the database is at %', %(revision)s, installed;
    END IF;
END $$;

-- name: create
-- CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
DO $$ BEGIN
    IF to_regnamespace('bgops') IS NULL THEN
        CREATE SCHEMA bgops;
    END IF;
END $$;
CREATE TABLE bgops.alembic_version (
    version_num varchar(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num));

-- name: stamp
-- A subscriber that has stamped its own copy passes over the UPDATE, while an INSERT would stop it.
UPDATE bgops.alembic_version SET version_num = %(revision)s;
INSERT INTO bgops.alembic_version VALUES (%(revision)s) ON CONFLICT DO NOTHING;

-- name: publications
SELECT DISTINCT pubname::text AS name FROM pg_publication_tables WHERE schemaname = 'bgops' ORDER BY 1;

-- name: lock_install
SELECT pg_advisory_xact_lock(hashtextextended('bgops.install', 0));

-- name: owner
SELECT relowner::regrole::text AS name, pg_has_role(relowner, 'USAGE') AS is_me
FROM pg_class WHERE oid = 'bgops.control'::regclass;

-- name: grant
-- Partitions need no grants, as they are reached through their parents.
GRANT USAGE ON SCHEMA bgops TO %(role)s;
GRANT SELECT ON ALL TABLES IN SCHEMA bgops TO %(role)s;
GRANT INSERT, UPDATE, DELETE ON
    bgops.background_operation_workers, bgops.background_operation_jobs, bgops.events, bgops.identities, bgops.notifications,
    bgops.control, bgops.pools, bgops.slots, bgops.runners, bgops.recurring, bgops.marks,
    bgops.registries, bgops.followed, bgops.reconcilers, bgops.samples, bgops.changed_rows,
    bgops.steps, bgops.partly_deleted, bgops.due_roots, bgops.conflicts, bgops.undo_records, bgops.duty,
    bgops.leftovers, bgops.unfilled TO %(role)s;
GRANT USAGE ON SEQUENCE bgops.operation_ids, bgops.job_ids, bgops.event_ids, bgops.mark_ids TO %(role)s;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA bgops TO %(role)s;

-- name: lock_unfinished
-- The lock waits for an enqueue that has not committed, and keeps out later ones.
LOCK TABLE bgops.background_operation_workers IN ACCESS EXCLUSIVE MODE;
SELECT id, s.name AS status FROM bgops.background_operation_workers JOIN bgops.statuses s USING (status)
WHERE finished_at IS NULL ORDER BY id LIMIT 1;

-- name: dependents
-- What DROP SCHEMA ... CASCADE would drop outside the schema. A rule, trigger or default has its table's schema.
SELECT DISTINCT pg_describe_object(classid, objid, objsubid) AS name
FROM pg_depend
WHERE CASE WHEN deptype = 'n' AND refobjid >= 16384 AND (pg_identify_object(refclassid, refobjid, 0)).schema = 'bgops'
           THEN coalesce((pg_identify_object(classid, objid, 0)).schema,
                         (pg_identify_object_as_address(classid, objid, 0)).object_names[1]) <> 'bgops' END
ORDER BY 1;

-- name: drop
DROP SCHEMA bgops CASCADE;

-- name: revision
SELECT revision FROM bgops.schema_version;
