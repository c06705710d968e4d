-- A registry's table. `state`: 0 pending, 1 started, 2 synced, 3 failed. `verification_state`: 0 pending,
-- 1 started, 2 succeeded, 3 failed, 4 disabled. The lease is apart from both, so a mark or a bulk marking
-- during a run neither starts a second run nor is overwritten by the first one's result.
-- Nothing here waits for a row: one that is locked is left for a later round.

-- name: shape
SELECT attname::text AS name, format_type(atttypid, NULL) AS type,
       EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND indnkeyatts = 1
                                      AND indkey[0] = attnum) AS is_key
FROM pg_attribute WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped;

-- name: pick
SELECT %(key)s::text AS key FROM %(table)s
WHERE %(lane)s AND lease_id IS NULL AND %(key)s <> ALL (%(busy)s)
ORDER BY %(order)s LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED;

-- name: pick_periodic
-- An item becomes due at 81 to 100 percent of the period after its last run, depending on its `spread`. One
-- short index scan for each value of `spread` finds the due items, however many are nearly due.
SELECT %(key)s::text AS key FROM %(table)s
WHERE %(lane)s AND lease_id IS NULL
  AND now() - %(last)s >= make_interval(secs => %(every)s::float8 * (1 - spread / 80.0))
  AND %(key)s = ANY (ARRAY(
    SELECT due.key FROM generate_series(0, 15) AS step, LATERAL (
        SELECT %(key)s AS key, %(last)s AS last FROM %(table)s
        WHERE %(lane)s AND spread = step AND lease_id IS NULL AND %(key)s <> ALL (%(busy)s)
          AND %(last)s <= now() - make_interval(secs => %(every)s::float8 * (1 - step / 80.0))
        ORDER BY %(last)s LIMIT %(limit)s) AS due
    ORDER BY due.last LIMIT %(limit)s))
FOR NO KEY UPDATE SKIP LOCKED;

-- name: lease
UPDATE %(table)s item SET lease_id = (%(slots)s::uuid[])[array_position(%(keys)s, item.%(key)s)], %(change)s
WHERE item.%(key)s = ANY (%(keys)s);

-- name: settle
-- Ends the leases that are still held, where `condition` is true. `result.error` is the item's error message.
WITH result AS MATERIALIZED (
    SELECT item.%(key)s AS key, (%(errors)s::text[])[array_position(%(keys)s, item.%(key)s)] AS error
    FROM %(table)s item
    WHERE item.%(key)s = ANY (%(keys)s) AND %(condition)s
      AND lease_id::text = (%(slots)s::text[])[array_position(%(keys)s, item.%(key)s)]
    FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE %(table)s item SET lease_id = NULL, %(change)s
FROM result WHERE item.%(key)s = result.key
RETURNING item.%(key)s::text AS key;

-- name: leases
SELECT %(key)s::text AS key, lease_id::text AS slot, state = 1 AS is_sync,
       EXISTS (SELECT FROM bgops.slots WHERE slots.id = lease_id) AS is_live
FROM %(table)s WHERE lease_id IS NOT NULL;

-- name: backoff
-- Starts at five seconds and doubles up to an hour. Jitter takes off up to a quarter, to spread out the
-- retries.
make_interval(secs => least(5 * 2 ^ least(%(failures)s, 20), 3600) * (1 - random() / 4));

-- name: synced
state = 2, last_synced_at = now(), retry_count = 0, retry_at = NULL, last_sync_failure = NULL,
verification_state = 0, spread = floor(random() * 16);

-- name: sync_failed
state = 3, retry_count = retry_count + 1, retry_at = now() + %(sync_backoff)s, last_sync_failure = result.error;

-- name: sync_orphaned
-- The item's runner died. That is rarely the item's fault, so the first retry is immediate.
state = 3, retry_count = retry_count + 1, last_sync_failure = result.error,
retry_at = now() + sign(retry_count) * %(sync_backoff)s;

-- name: verified
verification_state = 2, verified_at = now(), verification_retry_count = 0, verification_retry_at = NULL,
verification_failure = NULL, spread = floor(random() * 16);

-- name: verification_failed
verification_state = 3, verification_retry_count = verification_retry_count + 1,
verification_retry_at = now() + %(verification_backoff)s, verification_failure = result.error;

-- name: verification_orphaned
verification_state = 3, verification_retry_count = verification_retry_count + 1, verification_failure = result.error,
verification_retry_at = now() + sign(verification_retry_count) * %(verification_backoff)s;

-- name: mismatch
-- After the first mismatch, the item is synced again immediately. After later ones, it backs off like a
-- failed sync.
verification_state = 3, verification_retry_count = verification_retry_count + 1, verification_failure = result.error,
state = CASE WHEN verification_retry_count = 0 THEN 0 ELSE 3 END, priority = 0, queued_at = now(),
retry_at = CASE WHEN verification_retry_count > 0 THEN now() + %(verification_backoff)s END,
last_sync_failure = CASE WHEN verification_retry_count > 0 THEN result.error END;

-- name: returned
state = CASE state WHEN 1 THEN 0 ELSE state END,
verification_state = CASE verification_state WHEN 1 THEN 0 ELSE verification_state END;

-- name: lock_marked
WITH locked AS MATERIALIZED (
    SELECT %(key)s AS key, lease_id FROM %(table)s WHERE %(key)s = ANY (%(keys)s) FOR NO KEY UPDATE SKIP LOCKED
)
SELECT ARRAY(SELECT key::text FROM locked WHERE lease_id IS NOT NULL) AS leased,
       ARRAY(SELECT %(key)s::text FROM %(table)s
             WHERE %(key)s = ANY (%(keys)s) AND %(key)s NOT IN (SELECT key FROM locked)) AS busy;

-- name: mark_changed
-- An item that is already pending as changed keeps its place in the queue.
INSERT INTO %(table)s AS item (%(key)s, priority) SELECT unnest(%(keys)s), 0
ON CONFLICT (%(key)s) DO UPDATE
SET state = 0, verification_state = 0, priority = 0, queued_at = now(), retry_at = NULL
WHERE (item.state, item.priority) <> (0, 0);

-- name: remove
DELETE FROM %(table)s WHERE %(key)s = ANY (%(keys)s);

-- name: is_registering
-- Whether an operation may still register items. A failed one can be retried, and a cancelled one may have a
-- batch under way for as long as it has a slot.
SELECT EXISTS (
    SELECT FROM bgops.background_operation_workers JOIN bgops.steps ON operation_id = id
    WHERE starts_with(statement, %(beginning)s)
      AND (status = ANY (ARRAY(SELECT status FROM bgops.statuses WHERE name NOT IN ('finished', 'cancelled')))
           OR id = ANY (ARRAY(SELECT operation_id FROM bgops.slots))));

-- name: counts
SELECT state::int, verification_state::int, count(*) FROM %(table)s GROUP BY 1, 2;

-- name: failures
(SELECT %(key)s::text AS key, 'sync' AS step, last_sync_failure AS error,
        CASE retry_count WHEN 0 THEN verification_retry_count ELSE retry_count END AS attempts, to_jsonb(retry_at) AS retry_at
 FROM %(table)s item WHERE state = 3 ORDER BY item.retry_at DESC NULLS LAST LIMIT %(limit)s)
UNION ALL
(SELECT %(key)s::text, 'verification', verification_failure, verification_retry_count, to_jsonb(verification_retry_at)
 FROM %(table)s WHERE state <> 3 AND verification_state = 3 ORDER BY verification_retry_at DESC NULLS LAST
 LIMIT %(limit)s);

-- name: event_source
-- The relations that a transaction keeps locked once it has allocated an event's id: the sequence, and the
-- table with its partitions.
WITH sequence AS (
    SELECT s.seqrelid AS oid, s.seqcache > 1 OR s.seqincrement < 0 AS is_out_of_order
    FROM pg_sequence s
    WHERE s.seqrelid = pg_get_serial_sequence(%(table)s::oid::regclass::text, %(id)s)::regclass OR s.seqrelid IN (
        SELECT d.refobjid
        FROM pg_attribute a
        JOIN pg_attrdef def ON (def.adrelid, def.adnum) = (a.attrelid, a.attnum)
        JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = def.oid
        WHERE a.attrelid = %(table)s AND a.attname = %(id)s)
)
SELECT ARRAY(SELECT oid::bigint FROM sequence) AS sequences,
       (SELECT min(oid::regclass::text) FROM sequence WHERE is_out_of_order) AS out_of_order;

-- name: writers
-- The transactions that may still commit an event. A prepared transaction cannot be matched to its earlier
-- id.
SELECT ARRAY(
    SELECT DISTINCT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END
    FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND (relation = ANY (%(sequences)s::oid[]) OR relation = %(table)s
           OR relation IN (SELECT relid FROM pg_partition_tree(%(table)s::oid::regclass))));

-- name: events
-- The events in each of several ranges of ids, in order, up to a limit for all.
SELECT event.id::bigint, event.key::text
FROM unnest(%(lows)s::bigint[], %(highs)s::bigint[]) WITH ORDINALITY AS span (low, high, place), LATERAL (
    SELECT e.%(id)s AS id, e.%(key)s AS key FROM %(table)s e
    WHERE e.%(id)s BETWEEN span.low AND span.high ORDER BY e.%(id)s LIMIT %(limit)s) AS event
ORDER BY event.id LIMIT %(limit)s;
