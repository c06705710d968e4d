-- What concerns a whole database: the schema's version, its settings, partitions and recurring entries.

-- name: installed
SELECT current_database()::text AS database, current_user::text AS role,
       current_setting('server_version_num')::int AS server_version,
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS usable
FROM (SELECT) AS one
LEFT JOIN pg_namespace n ON n.nspname = 'bgops'
LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'alembic_version';

-- name: revision
SELECT version_num::text FROM bgops.alembic_version;

-- name: create_schema
-- CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
DO $$ BEGIN
    IF to_regnamespace('bgops') IS NULL THEN
        CREATE SCHEMA bgops;
    END IF;
END $$;

-- name: stamp
-- Alembic's own version table, for an install that is part of a user's migration.
CREATE TABLE IF NOT EXISTS bgops.alembic_version (
    version_num varchar(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num));
DELETE FROM bgops.alembic_version;
INSERT INTO bgops.alembic_version VALUES (%(revision)s);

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
    bgops.background_operation_workers, bgops.background_operation_jobs, bgops.events, bgops.identities,
    bgops.control, bgops.pools, bgops.slots, bgops.runners, bgops.recurring, bgops.marks,
    bgops.registries, bgops.followed, bgops.reconcilers, bgops.samples TO %(role)s;
GRANT USAGE ON ALL SEQUENCES IN SCHEMA bgops TO %(role)s;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA bgops TO %(role)s;

-- name: configure
-- Only what is given changes.
UPDATE bgops.pools SET capacity = %(capacity)s::int WHERE name = 'operations' AND capacity <> %(capacity)s::int;
UPDATE bgops.control SET
    time_slice = coalesce(make_interval(secs => %(time_slice)s::float8), time_slice),
    partition_age = coalesce(make_interval(secs => %(partition_age)s::float8), partition_age),
    partition_size = coalesce(%(partition_size)s::bigint, partition_size),
    retention = coalesce(make_interval(secs => %(retention)s::float8), retention);

-- name: switch
UPDATE bgops.control
SET paused_at = CASE WHEN %(paused)s THEN now() END,
    paused_by = CASE WHEN %(paused)s THEN format('%s (%s)', session_user, %(client)s::text) END
WHERE (paused_at IS NOT NULL) <> %(paused)s;

-- name: time_slice
SELECT extract(epoch FROM time_slice)::float8 FROM bgops.control;

-- name: paused_by
SELECT paused_by FROM bgops.control;

-- name: open_partition
SELECT bgops.open_partition() AS opened, extract(epoch FROM least(partition_age, retention))::float8 AS shortest
FROM bgops.control;

-- name: drop_partition
SELECT bgops.drop_partition();

-- name: lock_recurring
-- A new or changed entry owes no tick from before the present minute. The row's lock stands in for a leader.
INSERT INTO bgops.recurring AS r (name, cron, timezone, ticked_at)
VALUES (%(name)s, %(cron)s, %(timezone)s, date_trunc('minute', now()) - interval '1 second')
ON CONFLICT (name) DO UPDATE
SET cron = excluded.cron, timezone = excluded.timezone, ticked_at = greatest(r.ticked_at, excluded.ticked_at)
WHERE (r.cron, r.timezone) <> (excluded.cron, excluded.timezone);
SELECT extract(epoch FROM ticked_at)::float8 AS ticked_at, extract(epoch FROM clock_timestamp())::float8 AS now,
       operation_id,
       (SELECT status FROM bgops.background_operation_workers WHERE id = operation_id) AS status
FROM bgops.recurring WHERE name = %(name)s;

-- name: record_tick
UPDATE bgops.recurring
SET ticked_at = to_timestamp(%(now)s::float8), operation_id = coalesce(%(operation)s, operation_id), error = %(error)s
WHERE name = %(name)s;
