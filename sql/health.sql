-- What pacing asks about the server's health. A hosted server or a revoked grant can make any of it raise an error.

-- name: standbys
-- Physical standbys only: a logical walsender has a database, and a backup or pg_receivewal replays nothing.
-- Without pg_monitor every column but the name is NULL. reply_time is by the standby's clock, so it is only good
-- for telling one reply from the next. A plan may be made on a standby, which has no position of its own.
SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint AS position, coalesce((
    SELECT jsonb_agg(jsonb_build_object(
        'pid', r.pid,
        'reply', extract(epoch FROM r.reply_time)::text,
        'name', r.application_name,
        'received', (r.write_lsn - '0/0')::bigint,
        'replayed', (r.replay_lsn - '0/0')::bigint,
        'lag', extract(epoch FROM r.replay_lag),
        'catching_up', r.state = 'catchup'))
    FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
    WHERE a.datid IS NULL AND (r.replay_lsn IS NOT NULL OR r.state IS NULL)), '[]') AS standbys
WHERE NOT pg_is_in_recovery();

-- name: archives_wal
SELECT current_setting('archive_mode') <> 'off' AND NOT pg_is_in_recovery();

-- name: archive
-- A segment's name is its timeline and then its position, in hexadecimal. A backup's label is named after the
-- segment in which the backup began, so it says nothing about how far archiving has come.
SELECT (pg_current_wal_lsn() - '0/0')::bigint AS position,
       pg_size_bytes(current_setting('wal_segment_size')) AS segment_size,
       substring(last_archived_wal FROM '^[0-9A-F]{24}$') AS archived,
       substring(last_failed_wal FROM '^[0-9A-F]{24}') AS failed,
       coalesce(last_failed_time > coalesce(last_archived_time, '-infinity'), false) AS is_failing,
       extract(epoch FROM clock_timestamp() - last_archived_time)::float8 AS seconds_since_success,
       concat_ws(' ', archived_count, extract(epoch FROM stats_reset)) AS progress,
       has_function_privilege('pg_ls_archive_statusdir()', 'EXECUTE') AS may_list
FROM pg_stat_archiver;

-- name: waiting_segments
-- The exact backlog. It needs pg_monitor, and looks at every file in the folder.
SELECT count(*) AS segments,
       coalesce(extract(epoch FROM clock_timestamp() - min(modification)), 0)::float8 AS seconds
FROM pg_ls_archive_statusdir() WHERE name ~ '^[0-9A-F]{24}[.]ready$';

-- name: unarchived_checkpoint
-- The position of the last checkpoint, if nothing has been archived since before it.
SELECT (redo_lsn - '0/0')::bigint FROM pg_control_checkpoint(), pg_stat_archiver
WHERE archived_count = 0 AND checkpoint_time >= date_trunc('second', coalesce(stats_reset, '-infinity'));

-- name: wal_position
SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint WHERE NOT pg_is_in_recovery();

-- name: meter_wal
-- Charges all WAL written since the last reading. The debt is capped, so that a hold ends soon after a spike
-- does. The position is read once the row is locked, so a stored one that is ahead of it comes from another
-- server, as after a restore or a failover. Metering then starts again from here.
WITH locked AS MATERIALIZED (
    SELECT wal_position AS previous
    FROM bgops.background_operation_workers WHERE id = %(id)s AND partition = %(partition)s FOR UPDATE
), reading AS MATERIALIZED (
    SELECT pg_current_wal_insert_lsn() AS position, previous FROM locked
), written AS (
    SELECT position, greatest(position - previous, 0)::float8 AS bytes FROM reading
)
UPDATE bgops.background_operation_workers
SET wal_position = position,
    wal_paid_until = least(clock_timestamp() + interval '4 seconds', greatest(
        clock_timestamp() - interval '0.25 seconds',
        coalesce(wal_paid_until, clock_timestamp()) + make_interval(secs => least(bytes / %(rate)s::float8, 1e9))))
FROM written
WHERE id = %(id)s AND partition = %(partition)s
RETURNING bytes, extract(epoch FROM wal_paid_until - clock_timestamp())::float8 AS debt;

-- name: deadlock_timeout
SELECT extract(epoch FROM current_setting('deadlock_timeout')::interval)::float8;

-- name: vacuum_tables
-- The table, and then its partitions and children. Without the right to vacuum one, VACUUM skips it with only
-- a warning. Before PostgreSQL 18, VACUUM reaches an inheritance child only if it is named too.
WITH RECURSIVE family (oid) AS (
    SELECT %(table)s::oid
    UNION
    SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
), server AS (
    SELECT datdba, current_setting('server_version_num')::int AS version
    FROM pg_database WHERE datname = current_database()
)
SELECT c.oid::regclass::text AS name, c.relkind <> 'p' AS has_rows, must_be_named,
       (pg_has_role(c.relowner, 'USAGE') OR pg_has_role(datdba, 'USAGE')
        OR CASE WHEN version >= 170000 THEN has_table_privilege(c.oid, 'MAINTAIN') ELSE false END)
       AND (NOT must_be_named OR has_schema_privilege(c.relnamespace, 'USAGE')) AS may_vacuum
FROM family JOIN pg_class c USING (oid), server,
     LATERAL (SELECT c.oid = %(table)s::oid OR (version < 180000 AND NOT c.relispartition) AS must_be_named) AS naming
WHERE c.relkind <> 'f' AND c.relpersistence <> 't'
ORDER BY c.oid <> %(table)s::oid, 1;

-- name: is_direct
-- A pooler gives its clients a process id of its own making.
SELECT pg_backend_pid() = %(pid)s;

-- name: timeouts
-- The timeouts that apply outside a transaction. transaction_timeout is new in PostgreSQL 17.
SELECT name, reset_val::float8 / 1000 AS seconds, quote_ident(session_user) AS role FROM pg_settings
WHERE name IN ('statement_timeout', 'transaction_timeout') AND reset_val <> '0' ORDER BY name;

-- name: set_timeouts
-- Sets them for the session, so it is only for a direct connection. NULL restores the role's own values.
SELECT set_config(name, %(value)s, false) FROM unnest(ARRAY['statement_timeout', 'transaction_timeout']) AS name
WHERE current_setting(name, true) IS NOT NULL;

-- name: next_xid
SELECT pg_snapshot_xmax(pg_current_snapshot())::xid::text;

-- name: oldest_snapshot
-- Finds what has kept vacuum from removing row versions since `xid`. Among holders with the same horizon, the
-- writer is the cause. Another VACUUM has a snapshot too, which does not count.
SELECT holder FROM (
    SELECT format('backend %s (%s)', pid, concat_ws(', ', usename, nullif(application_name, ''))) AS holder,
           greatest(age(backend_xmin), age(backend_xid)) AS horizon, age(backend_xid) AS own
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL AND coalesce(datname = current_database(), true)
      AND application_name NOT LIKE 'bgops%' AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL
    SELECT format('the replication slot %s', slot_name), age(xmin), NULL FROM pg_replication_slots
    UNION ALL
    SELECT format('the prepared transaction %s', gid), age(transaction), age(transaction) FROM pg_prepared_xacts
    WHERE database = current_database()
) AS holders
WHERE horizon >= age(%(xid)s::xid) AND age(%(xid)s::xid) >= 0 ORDER BY horizon DESC, own DESC NULLS LAST LIMIT 1;

-- name: wal_inserted
SELECT (pg_current_wal_insert_lsn() - '0/0')::float8 AS bytes;

-- name: physical_slots
SELECT slot_name::text AS name, active_pid AS pid FROM pg_replication_slots WHERE slot_type = 'physical';

-- name: slots
-- A physical slot has no lag here, as --max-lag covers its standby.
-- A consumer may confirm nothing while its own tables are quiet, so its sender's position counts, where the role may
-- see that. A lost slot is past helping.
SELECT slot_name::text AS name, safe_wal_size AS room, pg_size_bytes(current_setting('max_slot_wal_keep_size')) AS keeps,
       CASE slot_type WHEN 'physical' THEN 0 ELSE coalesce(pg_current_wal_flush_lsn() - greatest(confirmed_flush_lsn, (
           SELECT sent_lsn FROM pg_stat_replication WHERE pid = active_pid)), 0) END::bigint AS lag
FROM pg_replication_slots
WHERE wal_status IS DISTINCT FROM 'lost' AND NOT pg_is_in_recovery() ORDER BY slot_name;

-- name: crowding
-- Reads the clock without pause for a few milliseconds. A gap means that the backend had to wait for a CPU.
SELECT (coalesce(sum(gap) FILTER (WHERE gap > 0.0002), 0) / nullif(sum(gap), 0))::float8
FROM (SELECT date_part('epoch', moment - lag(moment) OVER ()) AS gap
      FROM (SELECT clock_timestamp() AS moment FROM generate_series(1, 6000) OFFSET 0) AS moments) AS gaps;
