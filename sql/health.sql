-- What pacing asks about the server's health. An ordinary role may run all of it.

-- name: standbys
-- Physical standbys only: a logical walsender has a database, and a backup or pg_receivewal replays nothing.
-- Without pg_monitor every column but the name is NULL. A frozen standby's replay_lag stands still, so the
-- time since its last reply is added. A plan may be made on a standby, which has no position of its own.
SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint AS position, coalesce((
    SELECT jsonb_agg(jsonb_build_object(
        'name', r.application_name,
        'replayed', (r.replay_lsn - '0/0')::bigint,
        'lag', extract(epoch FROM coalesce(r.replay_lag, '0') + (clock_timestamp() - r.reply_time)),
        'catching_up', r.state = 'catchup'))
    FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
    WHERE a.datid IS NULL AND (r.replay_lsn IS NOT NULL OR r.state IS NULL)), '[]') AS standbys
WHERE NOT pg_is_in_recovery();

-- name: archive
-- A segment's name is its timeline and then its position, in hexadecimal. A backup's label is named after the
-- segment in which the backup began, so it says nothing about how far archiving has come.
SELECT (pg_current_wal_lsn() - '0/0')::bigint AS position,
       pg_size_bytes(current_setting('wal_segment_size')) AS segment_size,
       substring(last_archived_wal FROM '^[0-9A-F]{24}$') AS archived,
       substring(last_failed_wal FROM '^[0-9A-F]{24}') AS failed,
       coalesce(last_failed_time > coalesce(last_archived_time, '-infinity'), false) AS is_failing
FROM pg_stat_archiver;

-- name: deadlock_timeout
SELECT extract(epoch FROM current_setting('deadlock_timeout')::interval)::float8;

-- name: next_xid
SELECT pg_snapshot_xmax(pg_current_snapshot())::xid::text;

-- name: oldest_snapshot
-- Finds what has kept vacuum from removing row versions since `xid`. Among holders with the same horizon, the
-- writer is the cause.
SELECT holder FROM (
    SELECT format('backend %s (%s)', pid, concat_ws(', ', usename, nullif(application_name, ''))) AS holder,
           greatest(age(backend_xmin), age(backend_xid)) AS horizon, age(backend_xid) AS own
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL AND coalesce(datname = current_database(), true)
      AND application_name NOT LIKE 'bgops operation %'
    UNION ALL
    SELECT format('the replication slot %s', slot_name), age(xmin), NULL FROM pg_replication_slots
    UNION ALL
    SELECT format('the prepared transaction %s', gid), age(transaction), age(transaction) FROM pg_prepared_xacts
    WHERE database = current_database()
) AS holders
WHERE horizon >= age(%(xid)s::xid) ORDER BY horizon DESC, own DESC NULLS LAST LIMIT 1;
