-- Staged rows. Each row of bgops.staged_rows holds one column of up to `chunk` consecutive staged rows, as text.

-- name: take_turn
-- Only one slot stages at a time.
SELECT pg_advisory_xact_lock(hashtextextended('bgops.staging ' || %(id)s, 0));

-- name: rounds
SELECT staging_rounds FROM bgops.background_operation_workers
WHERE id = %(id)s AND partition = %(partition)s AND step = %(step)s;

-- name: raise_work_mem
-- Staging sorts all its rows, and is only one statement at a time.
SELECT set_config('work_mem', '64MB', true) WHERE pg_size_bytes(current_setting('work_mem')) < pg_size_bytes('64MB');

-- name: lift_limits
-- For a statement that takes as long as it takes, and must end if its runner dies. Windows cannot watch for that.
SELECT set_config('statement_timeout', '0', true),
       CASE WHEN current_setting('transaction_timeout', true) <> '0' THEN set_config('transaction_timeout', '0', true) END,
       CASE WHEN version() !~* 'windows|mingw|visual' THEN set_config('client_connection_check_interval', '1s', true) END;

-- name: found
(%(listing)s) AS bgops_found;

-- name: found_then_set
-- The listing is evaluated in full under the statement's own settings. Only then do those for printing change.
(WITH bgops_listed AS MATERIALIZED (%(listing)s)
 SELECT * FROM bgops_listed
 WHERE (SELECT count(changed) FROM (%(settings)s FROM (SELECT count(*) FROM bgops_listed) AS done OFFSET 0) AS changed) = 1
) AS bgops_found;

-- name: stage
-- A chunk also ends after about 4 MB. The last ORDER BY keeps the rows of a chunk in order while they are grouped.
SELECT coalesce(max(bgops.stage(%(id)s, first, last, place, items, %(sources)s::text[], current_user)) - %(before)s, 0)
FROM (
    SELECT min(number) AS first, max(number) AS last, %(arrays)s
    FROM (
        SELECT *, (number - 1) / %(chunk)s + bytes::bigint / 4000000 AS chunk
        FROM (SELECT row_number() OVER (ROWS UNBOUNDED PRECEDING) + %(before)s AS number, %(bytes)s AS bytes, *
              FROM %(found)s) AS numbered
        ORDER BY chunk, number
    ) AS ordered
    GROUP BY chunk
) AS chunks, LATERAL (VALUES %(places)s) AS columns (place, items);

-- name: finish_round
UPDATE bgops.background_operation_workers
SET bounded = true, first_key = '{1}', staging_rounds = staging_rounds + 1, staged_rows = staged_rows + %(rows)s,
    estimated_rows = CASE WHEN bounded THEN estimated_rows ELSE other_rows END + %(weight)s,
    snapshot_at = coalesce(snapshot_at, now()),
    key_order = coalesce(key_order, bgops.key_order(relation, %(columns)s::jsonb))
WHERE id = %(id)s AND partition = %(partition)s AND step = %(step)s AND staging_rounds = %(rounds)s
  AND finished_at IS NULL
  AND EXISTS (SELECT FROM bgops.slots WHERE id = %(slot)s)
RETURNING true;

-- name: read
-- The values stay on the server, in settings that end with the transaction. That keeps them out of its log too.
SELECT cardinality(items) AS count, set_config('bgops.staged' || place, items::text, true) = '' AS is_empty,
       CASE WHEN place = ANY (%(distinct)s::int[]) THEN ARRAY(SELECT DISTINCT unnest(items))::text END AS distinct_items
FROM (
    SELECT place, bgops.concatenated(items[%(first)s - first_number + 1:%(last)s - first_number + 1] ORDER BY last_number) AS items
    FROM bgops.staged_rows
    WHERE operation_id = %(id)s AND last_number BETWEEN %(first)s AND %(last)s::bigint + %(chunk)s AND first_number <= %(last)s
    GROUP BY place
) AS columns
ORDER BY place;

-- name: texts
SELECT place, to_json(bgops.concatenated(items[%(first)s - first_number + 1:%(last)s - first_number + 1] ORDER BY last_number)) AS items
FROM bgops.staged_rows
WHERE operation_id = %(id)s AND place = ANY (%(places)s::int[]) AND first_number <= %(last)s
  AND last_number BETWEEN %(first)s AND %(last)s::bigint + %(chunk)s
GROUP BY place;

-- name: total
SELECT coalesce(sum(item::int), 0) AS result
FROM bgops.staged_rows, unnest(items[%(first)s - first_number + 1:%(last)s - first_number + 1]) AS item
WHERE operation_id = %(id)s AND place = %(place)s AND first_number <= %(last)s
  AND last_number BETWEEN %(first)s AND %(last)s::bigint + %(chunk)s;

-- name: names
SELECT ARRAY(
    SELECT items[number - first_number + 1]
    FROM unnest(%(places)s::int[]) WITH ORDINALITY AS wanted (place, position) JOIN bgops.staged_rows USING (place)
    WHERE operation_id = %(id)s AND last_number BETWEEN number AND number + %(chunk)s AND first_number <= number
    ORDER BY position) AS key
FROM unnest(%(numbers)s::bigint[]) WITH ORDINALITY AS numbers (number, position) ORDER BY position;

-- name: add_changed
INSERT INTO bgops.changed_rows (operation_id, number, key, rows, is_due)
SELECT %(id)s, number, key, rows, %(is_due)s
FROM jsonb_to_recordset(%(rows)s::jsonb) AS given (number bigint, key text[], rows bigint);

-- name: changed
SELECT coalesce(sum(rows) FILTER (WHERE is_due), 0)::bigint AS due, coalesce(sum(rows) FILTER (WHERE NOT is_due), 0)::bigint AS bad,
       min(key) AS example
FROM bgops.changed_rows WHERE operation_id = %(id)s;

-- name: due_keys
-- OFFSET keeps the casts away from other operations' keys.
SELECT %(columns)s FROM (SELECT key FROM bgops.changed_rows WHERE operation_id = %(id)s AND is_due OFFSET 0) AS due;

-- name: forget_due
DELETE FROM bgops.changed_rows WHERE operation_id = %(id)s AND is_due;
