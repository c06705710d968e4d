-- Every operation as `bgops show` reports it.
CREATE VIEW bgops.operations AS
SELECT w.id, w.name, w.table_name AS "table", s.name AS status,
       done.rows_examined, done.rows_changed, done.batches,
       -- The total is the planner's estimate, so only the end is sure to be the end.
       CASE WHEN w.status = 3 THEN 1
            WHEN w.estimated_rows > 0 THEN least(done.rows_examined::float8 / w.estimated_rows, 0.99)
       END AS progress,
       pace.rows_per_second,
       CASE WHEN w.estimated_rows > done.rows_examined
            THEN (w.estimated_rows - done.rows_examined) / nullif(pace.rows_per_second, 0) END AS seconds_left,
       CASE
           WHEN w.finished_at IS NOT NULL THEN NULL
           WHEN w.status = 4 THEN format('bgops retry %s', w.id)
           WHEN w.paused_by = 'interrupt' THEN format('the same bgops run, or bgops resume %s (paused by Ctrl-C)', w.id)
           WHEN w.status = 5 THEN format('bgops resume %s (%s)', w.id, coalesce(w.waiting_for, 'paused'))
           WHEN control.paused_at IS NOT NULL THEN 'bgops resume --all (the whole database is paused)'
           WHEN w.blocked_by IS NOT NULL THEN (
               SELECT format('operation %s%s to finish; it is %s', w.blocked_by, ' (' || max(ahead.name) || ')',
                             coalesce(max(statuses.name), 'gone'))
               FROM bgops.background_operation_workers ahead JOIN bgops.statuses USING (status)
               WHERE ahead.id = w.blocked_by)
           WHEN w.status = 2 THEN w.waiting_for || coalesce('; ' || runner.lack, '')
           WHEN busy.slots > 0 THEN CASE
               WHEN w.vacuum_slot_id IN (SELECT id FROM bgops.slots) THEN 'its vacuum'
               WHEN w.paced_until > now() + interval '1 second' THEN 'its next batch (--sleep or --rate)'
               ELSE done.trouble END
           WHEN runner.lack IS NOT NULL THEN runner.lack || coalesce('; ' || w.waiting_for, '')
           WHEN w.waiting_for IS NOT NULL THEN w.waiting_for
           WHEN (SELECT count(*) FROM bgops.slots WHERE pool = 'operations')
                >= (SELECT capacity FROM bgops.pools WHERE name = 'operations') THEN 'a free slot'
           ELSE 'a runner to take it'
       END AS waiting_for,
       w.error,
       coalesce((SELECT jsonb_agg(jsonb_build_object('key', last_key, 'sqlstate', sqlstate, 'error', error) ORDER BY id)
                 FROM bgops.background_operation_jobs
                 WHERE partition = w.partition AND operation_id = w.id AND status = 4), '[]') AS bad_rows,
       w.definition ->> 'text' AS statement, w.options, w.created_at, w.started_at, w.finished_at
FROM bgops.background_operation_workers w
JOIN bgops.statuses s USING (status)
CROSS JOIN bgops.control
CROSS JOIN LATERAL (
    SELECT coalesce(sum(rows_examined), 0)::bigint AS rows_examined,
           coalesce(sum(rows_changed), 0)::bigint AS rows_changed,
           coalesce(sum(batches), 0)::bigint AS batches,
           min(error) FILTER (WHERE status = 2) AS trouble
    FROM bgops.background_operation_jobs WHERE partition = w.partition AND operation_id = w.id
) AS done
CROSS JOIN LATERAL (
    SELECT count(*) AS slots FROM bgops.slots WHERE operation_id = w.id AND expires_at > now()
) AS busy
CROSS JOIN LATERAL (
    SELECT CASE WHEN w.status = 1 AND busy.slots > 0 THEN w.rows_per_second * busy.slots END AS rows_per_second
) AS pace
CROSS JOIN LATERAL (
    SELECT CASE WHEN count(*) = 0 THEN 'no runner; start bgops schedule'
                    || coalesce(', importing the module that has ' || w.handler, '')
                WHEN NOT bool_or(w.handler IS NULL OR w.handler = ANY (handlers))
                THEN format('no runner has imported %s', w.handler) END AS lack
    FROM bgops.runners WHERE expires_at > now() AND (operation_ids IS NULL OR w.id = ANY (operation_ids))
) AS runner;
