-- What the dashboard and the metrics read. The dashboard's queries cost the same however many operations there
-- are. `status BETWEEN n AND n ORDER BY status, id` keeps the planner on that index: given `status = n`, it may
-- walk the primary key past every operation of another status.

-- name: vitals
SELECT extract(epoch FROM now())::float8 AS now, paused_by,
       extract(epoch FROM greatest(now(), runner_seen_at) - runner_seen_at)::float8 AS runner_seen_age,
       (SELECT count(*) FROM bgops.runners WHERE expires_at > now()) AS runners,
       (SELECT jsonb_object_agg(name, jsonb_build_object('capacity', capacity, 'used', (
            SELECT count(*) FROM bgops.slots WHERE pool = name AND expires_at > now())))
        FROM bgops.pools) AS pools
FROM bgops.control;

-- name: counts
SELECT name, (
    SELECT count(*) FROM (
        SELECT FROM bgops.background_operation_workers w WHERE w.status BETWEEN s.status AND s.status
        ORDER BY w.status, w.id LIMIT %(most)s) AS counted)
FROM bgops.statuses s;

-- name: oldest_first
(SELECT id, %(place)s AS place, id AS position FROM bgops.background_operation_workers
 WHERE status BETWEEN %(status)s AND %(status)s AND id > coalesce(%(after)s::bigint, 0)
 ORDER BY status, id LIMIT %(limit)s);

-- name: newest_first
(SELECT id, %(place)s AS place, -id AS position FROM bgops.background_operation_workers
 WHERE status BETWEEN %(status)s AND %(status)s AND id < coalesce(%(after)s::bigint, 9223372036854775807)
 ORDER BY status DESC, id DESC LIMIT %(limit)s);

-- name: page
-- The LIMIT in the last subquery makes the server evaluate the view only for this page's operations.
SELECT o.*
FROM (SELECT * FROM (%(statuses)s) AS listed ORDER BY place, position LIMIT %(limit)s) AS page, LATERAL (
    SELECT id, name, "table", status, rows_changed, progress, rows_per_second, seconds_left, waiting_for,
           -- In SQL_ASCII, left() counts bytes, so the last character may be incomplete.
           regexp_replace(left(error, 500), cut.tail, '') AS error,
           regexp_replace(left(statement, 500), cut.tail, '') AS statement,
           extract(epoch FROM now() - finished_at)::float8 AS ended_age
    FROM bgops.operations, (SELECT CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN '[^\x01-\x7f]+$' ELSE '$' END) AS cut (tail)
    WHERE id = page.id LIMIT 1) AS o
ORDER BY place, position;

-- name: samples
-- Each operation's totals over time, starting from zero.
SELECT id, extract(epoch FROM taken_at)::float8 AS at, rows_examined, rows_changed
FROM (
    SELECT id, started_at AS taken_at, 0 AS batches, 0 AS rows_examined, 0 AS rows_changed
    FROM bgops.background_operation_workers WHERE id = ANY (%(ids)s::bigint[]) AND started_at IS NOT NULL
    UNION ALL
    SELECT operation_id, taken_at, batches, rows_examined, rows_changed
    FROM bgops.samples WHERE operation_id = ANY (%(ids)s::bigint[])
) AS samples
ORDER BY id, batches;

-- name: recurring
SELECT name, cron, timezone, extract(epoch FROM ticked_at)::float8 AS ticked_at, operation_id, error,
       (SELECT s.name FROM bgops.background_operation_workers JOIN bgops.statuses s USING (status)
        WHERE id = operation_id) AS status
FROM bgops.recurring ORDER BY name;

-- name: targets
-- Every registry and reconciler that a runner has loaded or an application has marked. The recursion skips
-- from one target to the next in the index, so it does not scan a backlog.
WITH RECURSIVE marked (target) AS (
    SELECT min(target) FROM bgops.marks
    UNION ALL
    SELECT (SELECT min(target) FROM bgops.marks WHERE target > marked.target) FROM marked WHERE target IS NOT NULL
), known (target) AS (
    SELECT target FROM marked WHERE target IS NOT NULL
    UNION SELECT 'registry:' || name FROM bgops.registries
    UNION SELECT 'reconciler:' || name FROM bgops.reconcilers
    UNION SELECT handler FROM bgops.background_operation_workers WHERE status = 3 AND handler LIKE 'reconciler:%'
)
SELECT target, split_part(target, ':', 1) AS kind, substr(target, strpos(target, ':') + 1) AS name,
       backlog.marks, coalesce(backlog.age, 0) AS mark_age, backlog.error,
       registries.relation::oid::bigint AS relation,
       coalesce(refreshes, 0) AS refreshes, coalesce(rows_written, 0) AS rows_written, sweep.id AS sweep,
       (SELECT rows_changed FROM bgops.operations WHERE id = sweep.id) AS drift
FROM known
CROSS JOIN LATERAL (
    SELECT count(*) AS marks, extract(epoch FROM now() - min(created_at))::float8 AS age, min(error) AS error
    FROM (SELECT created_at, error FROM bgops.marks WHERE target BETWEEN known.target AND known.target
          ORDER BY target, is_background, id LIMIT %(most)s) AS oldest
) AS backlog
CROSS JOIN LATERAL (
    SELECT max(id) AS id FROM bgops.background_operation_workers
    WHERE status = 3 AND handler LIKE 'reconciler:%' AND handler = target
) AS sweep
LEFT JOIN bgops.registries ON target = 'registry:' || registries.name
LEFT JOIN bgops.reconcilers ON target = 'reconciler:' || reconcilers.name
ORDER BY target;

-- name: totals
-- This is one statement, so that a partition is counted either in its jobs or as dropped. `progress_age`
-- counts from an operation's last sample, or from the last manual action on it. Waiting for a window does not
-- count.
SELECT (dropped.batches + live.batches)::bigint AS batches,
       (dropped.rows_examined + live.rows_examined)::bigint AS rows_examined,
       (dropped.rows_changed + live.rows_changed)::bigint AS rows_changed,
       (SELECT coalesce(extract(epoch FROM now() - min(due_at)), 0)::float8
        FROM bgops.background_operation_workers WHERE due_at <= now()) AS due_age,
       (SELECT greatest(extract(epoch FROM now() - min(greatest(
            started_at,
            (SELECT taken_at FROM bgops.samples WHERE partition = w.partition AND operation_id = w.id
             ORDER BY batches DESC LIMIT 1),
            (SELECT max(happened_at) FROM bgops.events
             WHERE partition = w.partition AND operation_id = w.id AND NOT routine)))), 0)::float8
        FROM bgops.background_operation_workers w
        WHERE status <= 2 AND started_at IS NOT NULL
          AND waiting_kind IS DISTINCT FROM 'window') AS progress_age
FROM bgops.dropped_totals AS dropped, (
    SELECT coalesce(sum(batches), 0) AS batches, coalesce(sum(rows_examined), 0) AS rows_examined,
           coalesce(sum(rows_changed), 0) AS rows_changed
    FROM bgops.background_operation_jobs) AS live;

-- name: holds
SELECT waiting_kind, count(*) FROM bgops.background_operation_workers WHERE status = 2 GROUP BY 1;

-- name: table_size
-- `longest` is the number of pages in its largest partition.
SELECT c.oid::regclass::text AS name, sum(pages)::bigint AS pages, max(pages) AS longest
FROM pg_class c, LATERAL (
    SELECT pg_relation_size(part) / current_setting('block_size')::int AS pages
    FROM (SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT c.oid) AS parts (part)) AS sizes
WHERE c.oid = %(table)s GROUP BY c.oid;

-- name: sample_items
-- Counts the items on every `step`th page. Items in one state are clustered, so TABLESAMPLE's random pages
-- would be less accurate.
SELECT state::int, verification_state::int, count(*)
FROM generate_series(0, %(longest)s - 1, %(step)s) AS page, LATERAL (
    SELECT state, verification_state FROM %(table)s
    WHERE ctid >= ('(' || page || ',0)')::tid AND ctid < ('(' || page + 1 || ',0)')::tid OFFSET 0) AS items
GROUP BY 1, 2;

-- name: count_items
-- Each condition that it is given implies that of one of the registry's partial indexes.
SELECT count(*) FROM (SELECT FROM %(table)s WHERE %(condition)s LIMIT %(most)s) AS counted;
