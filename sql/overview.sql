-- What the dashboard and the metrics read. The dashboard's queries cost the same however many operations there
-- are. `status BETWEEN n AND n ORDER BY status, id` keeps the planner on that index: given `status = n`, it may
-- walk the primary key past every operation of another status.

-- name: vitals
SELECT extract(epoch FROM now())::float8 AS now, paused_by,
       extract(epoch FROM greatest(now(), runner_seen_at) - runner_seen_at)::float8 AS runner_seen_age,
       (SELECT count(*) FROM bgops.runners WHERE expires_at > now()) AS runners,
       ARRAY(SELECT id FROM bgops.background_operation_workers w
             WHERE status = %(ACTIVE)s AND due_at IS NULL
               AND NOT EXISTS (SELECT FROM bgops.slots WHERE operation_id = w.id AND expires_at > now())) AS abandoned,
       (SELECT jsonb_object_agg(name, jsonb_build_object('capacity', capacity, 'used', (
            SELECT count(*) FROM bgops.slots WHERE pool = name AND expires_at > now())))
        FROM bgops.pools) AS pools
FROM bgops.control;

-- name: counts
SELECT name, (
    SELECT count(*) FROM (
        SELECT FROM bgops.background_operation_workers w WHERE w.status BETWEEN s.status AND s.status AND %(matches)s
        ORDER BY w.status, w.id LIMIT %(most)s) AS counted)
FROM bgops.statuses s;

-- name: matches
-- A condition on an operation `w`. The text is not a pattern, and any run of spaces or line breaks counts as one space.
-- Replacing spaces is slow, so it is done only in statements that have the text's longest word.
(w.id::text = %(id)s OR strpos(lower(concat_ws(E'\n', w.name, w.table_name, w.full_name)), lower(%(text)s)) > 0 OR EXISTS (
    SELECT FROM bgops.steps s
    WHERE s.operation_id = w.id AND (
        strpos(lower(replace(s.full_name, '"', '')), lower(%(text)s)) > 0
        OR CASE WHEN strpos(lower(s.statement), lower(%(longest_word)s)) > 0
                THEN strpos(lower(regexp_replace(s.statement, '\s+', ' ', 'g')), lower(%(text)s)) > 0 END
        OR CASE WHEN jsonb_typeof(s.definition -> 'tables') = 'object'
                THEN EXISTS (SELECT FROM jsonb_object_keys(s.definition -> 'tables') AS name
                             WHERE strpos(lower(name), lower(%(text)s)) > 0) END)));

-- name: archived
-- The reports of matching operations whose retention has ended.
SELECT outcome AS report FROM bgops.identities
WHERE outcome IS NOT NULL AND (operation_id::text = %(id)s OR strpos(lower(concat_ws(E'\n', outcome ->> 'name', outcome ->> 'table')), lower(%(text)s)) > 0)
ORDER BY operation_id DESC LIMIT %(limit)s;

-- name: oldest_first
(SELECT id, %(place)s AS place, id AS position FROM bgops.background_operation_workers w
 WHERE status BETWEEN %(status)s AND %(status)s AND id > coalesce(%(after)s::bigint, 0) AND %(matches)s
 ORDER BY status, id LIMIT %(limit)s);

-- name: newest_first
(SELECT id, %(place)s AS place, -id AS position FROM bgops.background_operation_workers w
 WHERE status BETWEEN %(status)s AND %(status)s AND id < coalesce(%(after)s::bigint, 9223372036854775807) AND %(matches)s
 ORDER BY status DESC, id DESC LIMIT %(limit)s);

-- name: page
SELECT ARRAY(SELECT id FROM (%(statuses)s) AS listed ORDER BY place, position LIMIT %(limit)s);

-- name: latest_ended
SELECT ARRAY(SELECT id FROM bgops.background_operation_workers w WHERE finished_at IS NOT NULL AND %(matches)s
             ORDER BY finished_at DESC, id DESC LIMIT %(limit)s);

-- name: reports
-- Every operation that matches and has not ended, and the `ended` that ended last.
WITH matching AS NOT MATERIALIZED (
    SELECT id, finished_at FROM bgops.background_operation_workers w
    WHERE status = ANY (%(statuses)s::smallint[]) AND %(matches)s
)
SELECT report
FROM (SELECT id FROM matching WHERE finished_at IS NULL
      UNION ALL
      (SELECT id FROM matching WHERE finished_at IS NOT NULL ORDER BY finished_at DESC LIMIT %(ended)s)) AS listed,
     LATERAL (SELECT to_jsonb(o) AS report FROM bgops.operations o WHERE o.id = listed.id LIMIT 1) AS o
ORDER BY id;

-- name: summaries
-- The LIMIT makes the server evaluate the view only for these operations.
SELECT o.*
FROM unnest(%(ids)s::bigint[]) WITH ORDINALITY AS page (id, place), LATERAL (
    SELECT id, name, "table", status, rows_changed, rows_examined, progress, rows_per_second, seconds_left, waiting_for,
           waiting_kind, method, undone_by, tables,
           -- In SQL_ASCII, left() counts bytes, so the last character may be incomplete. An error ends in its advice.
           CASE WHEN length(error) > 700 THEN regexp_replace(left(error, 400), cut.tail, '') || '...' || substring(right(error, 200) FROM ' .*')
                ELSE error END AS error,
           regexp_replace(left(statement, 500), cut.tail, '') AS statement,
           extract(epoch FROM now() - finished_at)::float8 AS ended_age
    FROM bgops.operations, (SELECT CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN '[^\x01-\x7f]+$' ELSE '$' END) AS cut (tail)
    WHERE id = page.id LIMIT 1) AS o
ORDER BY place;

-- name: circumstances
-- What the pages show of operations beyond their reports.
SELECT id, step_count, estimated_rows, extract(epoch FROM on_hold_until)::float8 AS held_until, full_name,
       EXISTS (SELECT FROM bgops.steps WHERE operation_id = w.id AND method = 'snapshot') AS has_staged_values,
       step.method IS NOT DISTINCT FROM 'snapshot' AS is_at_staged_values, step.progress ->> 'discreet_error' AS discreet_error,
       undo.state AS saved_rows, (SELECT s.name FROM bgops.background_operation_workers JOIN bgops.statuses s USING (status)
                                  WHERE id = undo.undone_by) AS undo_status
FROM bgops.background_operation_workers w
LEFT JOIN LATERAL (SELECT method, progress FROM bgops.steps WHERE operation_id = w.id AND number = w.step LIMIT 1) AS step ON true
LEFT JOIN LATERAL (SELECT state, undone_by FROM bgops.undo_records WHERE operation_id = w.id LIMIT 1) AS undo ON true
WHERE id = ANY (%(ids)s::bigint[]);

-- name: step_tables
-- Each step's table, and the same with its schema, quoted only where that makes a difference.
SELECT table_name, (SELECT string_agg(quote_ident(part), '.') FROM unnest(parse_ident(full_name)) AS part) AS full_name
FROM bgops.steps WHERE operation_id = %(id)s ORDER BY number;

-- name: lock_holders
-- The oldest transactions whose lock on an operation's tables fits its wait. The server does not list row locks, so
-- for those it is every transaction that has written or locked some row. Their queries may hold values, and are left out.
WITH locks AS MATERIALIZED (
    SELECT DISTINCT relation, pid, mode IN ('RowShareLock', 'RowExclusiveLock') AS is_for_rows FROM pg_locks
    WHERE granted AND locktype = 'relation' AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)
SELECT w.id, holder.*
FROM bgops.background_operation_workers w, LATERAL (
    SELECT pid, usename::text AS role, application_name AS application, extract(epoch FROM now() - xact_start)::float8 AS age
    FROM pg_stat_activity
    WHERE application_name NOT LIKE 'bgops%' AND pid IN (
        SELECT pid FROM locks
        WHERE relation = ANY ((w.family || w.writes)::oid[]) AND is_for_rows = (w.waiting_kind IS DISTINCT FROM 'table_lock'))
    ORDER BY age(backend_xid) DESC, pid LIMIT 3) AS holder
WHERE w.id = ANY (%(ids)s::bigint[]);

-- name: samples
-- Each operation's totals over time, starting from zero.
SELECT id, extract(epoch FROM taken_at)::float8 AS at, rows_examined, rows_changed, application_load
FROM (
    SELECT id, started_at AS taken_at, 0 AS batches, 0 AS rows_examined, 0 AS rows_changed,
           NULL::float8 AS application_load
    FROM bgops.background_operation_workers WHERE id = ANY (%(ids)s::bigint[]) AND started_at IS NOT NULL
    UNION ALL
    SELECT operation_id, taken_at, batches, rows_examined, rows_changed, application_load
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
    UNION SELECT handler FROM bgops.background_operation_workers WHERE status = %(FINISHED)s AND handler LIKE 'reconciler:%'
)
SELECT target, split_part(target, ':', 1) AS kind, substr(target, strpos(target, ':') + 1) AS name,
       backlog.marks, coalesce(backlog.age, 0) AS mark_age, backlog.error,
       registries.relation::oid::bigint AS relation,
       coalesce(refreshes, 0) AS refreshes, coalesce(rows_written, 0) AS rows_written, sweep.id AS sweep,
       (SELECT rows_changed FROM bgops.operations WHERE id = sweep.id) AS drift,
       latest.id AS latest_sweep, latest.status AS latest_sweep_status
FROM known
CROSS JOIN LATERAL (
    SELECT count(*) AS marks, extract(epoch FROM now() - min(created_at))::float8 AS age, min(error) AS error
    FROM (SELECT created_at, error FROM bgops.marks WHERE target BETWEEN known.target AND known.target
          ORDER BY target, is_background, id LIMIT %(most)s) AS oldest
) AS backlog
CROSS JOIN LATERAL (
    SELECT max(id) AS id FROM bgops.background_operation_workers
    WHERE status = %(FINISHED)s AND handler LIKE 'reconciler:%' AND handler = target
) AS sweep
LEFT JOIN LATERAL (
    SELECT id, (SELECT name FROM bgops.statuses WHERE status = w.status) AS status FROM bgops.background_operation_workers w
    WHERE handler LIKE 'reconciler:%' AND handler = target
    ORDER BY id DESC LIMIT 1
) AS latest ON true
LEFT JOIN bgops.registries ON target = 'registry:' || registries.name
LEFT JOIN bgops.reconcilers ON target = 'reconciler:' || reconcilers.name
ORDER BY target;

-- name: registry_table
SELECT relation::text FROM bgops.registries WHERE name = %(name)s;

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
        WHERE status <= %(HELD)s AND started_at IS NOT NULL
          AND waiting_kind IS DISTINCT FROM 'window') AS progress_age,
       (SELECT coalesce(min(duty_cycle), 1) FROM bgops.background_operation_workers WHERE status = %(ACTIVE)s) AS duty_cycle
FROM bgops.dropped_totals AS dropped, (
    SELECT coalesce(sum(batches), 0) AS batches, coalesce(sum(rows_examined), 0) AS rows_examined,
           coalesce(sum(rows_changed), 0) AS rows_changed
    FROM bgops.background_operation_jobs) AS live;

-- name: holds
SELECT waiting_kind, count(*) FROM bgops.background_operation_workers WHERE status = %(HELD)s GROUP BY 1;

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
