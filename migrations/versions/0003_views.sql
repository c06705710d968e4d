CREATE OR REPLACE VIEW bgops.schema_version AS SELECT '0003'::text AS revision;

-- Every operation as `bgops show` reports it. It calls none of bgops's functions, so SELECT is the only right it needs.
CREATE OR REPLACE VIEW bgops.operations AS
SELECT w.id, w.name, nullif(w.table_name, '') AS "table", s.name AS status,
       done.rows_examined, done.rows_changed, done.batches,
       -- The total is the planner's estimate, so only a finished operation is shown as complete.
       CASE WHEN w.status = 3 THEN 1
            WHEN w.estimated_rows > 0 THEN least(done.rows_examined::float8 / w.estimated_rows, 0.99)
       END AS progress,
       pace.rows_per_second,
       CASE WHEN w.estimated_rows > done.rows_examined
            THEN (w.estimated_rows - done.rows_examined) / nullif(pace.rows_per_second, 0) END AS seconds_left,
       wait.kind_and_text[2] AS waiting_for,
       w.error,
       coalesce((SELECT jsonb_agg(jsonb_build_object(
                     'table', coalesce(bad_row ->> 'table', step.table_name),
                     'key', bad_row -> 'key', 'sqlstate', sqlstate, 'error', error) ORDER BY id)
                 FROM bgops.background_operation_jobs
                 WHERE partition = w.partition AND operation_id = w.id AND status = 4), '[]')
       || coalesce((SELECT jsonb_agg(jsonb_build_object(
                        'table', table_name, 'key', key, 'sqlstate', sqlstate, 'error', reason) ORDER BY is_consequence, number)
                    FROM (SELECT is_consequence, number, table_name, key, sqlstate, reason FROM bgops.conflicts
                          WHERE operation_id = w.id AND NOT is_due
                          UNION ALL
                          SELECT false, number, step.table_name, key, '40001', CASE key
                              WHEN '{}' THEN rows || ' of the staged rows changed or went before their batch, and cannot be found again'
                              ELSE CASE step.kind WHEN 'cascade' THEN 'the row went, or got another key, when it was partly deleted'
                                   ELSE 'the row changed after the snapshot, so it was left alone' END END
                          FROM bgops.changed_rows WHERE operation_id = w.id AND NOT is_due
                          ORDER BY is_consequence, number LIMIT 100000) AS left_alone), '[]') AS bad_rows,
       coalesce((SELECT statement FROM bgops.steps WHERE operation_id = w.id AND number = 1), '') AS statement,
       w.options, w.created_at, w.started_at, w.finished_at,
       wait.kind_and_text[1] AS waiting_kind,
       CASE WHEN w.step_count = 1 OR NOT EXISTS (SELECT FROM bgops.steps WHERE operation_id = w.id AND method IS DISTINCT FROM step.method)
            THEN step.method END AS method,
       w.snapshot_at,
       (SELECT coalesce(jsonb_agg(jsonb_build_object(
                   'statement', statement, 'table', nullif(table_name, ''), 'line', line, 'method', method,
                   'kind', coalesce(substring(kind FROM '^(transaction|index|validate)'), 'batches'),
                   'status', CASE WHEN number < w.step THEN 'finished' WHEN number = w.step OR w.status = 6 THEN s.name ELSE 'queued' END,
                   'rows_changed', CASE WHEN number = w.step THEN done.rows_changed - changed_before
                                        ELSE coalesce(steps.rows_changed, 0) END) ORDER BY number), '[]')
        FROM bgops.steps WHERE (w.step_count > 1 OR step.kind IN ('transaction', 'index', 'validate')) AND operation_id = w.id) AS steps,
       (SELECT coalesce(jsonb_agg(to_jsonb(totals) ORDER BY "table" COLLATE "C"), '[]') FROM (
            SELECT key AS "table", sum((value ->> 0)::bigint) AS inserted, sum((value ->> 1)::bigint) AS updated,
                   sum((value ->> 2)::bigint) AS deleted
            FROM (SELECT written FROM bgops.background_operation_jobs WHERE partition = w.partition AND operation_id = w.id
                  UNION ALL
                  SELECT written FROM bgops.steps WHERE w.step_count > 1 AND operation_id = w.id) AS parts, jsonb_each(written)
            GROUP BY key) AS totals) AS tables,
       (SELECT actor FROM bgops.events WHERE partition = w.partition AND operation_id = w.id AND event = 'enqueued'
        ORDER BY id LIMIT 1) AS queued_by,
       undo.undo_until, undo.undo_bytes, undo.undone_by,
       CASE WHEN w.status = 1 THEN coalesce(w.duty_cycle, 1) END AS duty_cycle
FROM bgops.background_operation_workers w
-- Until these tables are analyzed, the planner takes each for a thousand rows, and would compile the query with JIT.
CROSS JOIN LATERAL (SELECT name FROM bgops.statuses WHERE status = w.status LIMIT 1) AS s
CROSS JOIN LATERAL (
    SELECT coalesce(min(table_name), w.table_name) AS table_name, min(method) AS method, min(kind) AS kind FROM bgops.steps
    WHERE operation_id = w.id AND number = w.step
) AS step
LEFT JOIN LATERAL (SELECT * FROM bgops.undo_states WHERE operation_id = w.id LIMIT 1) AS undo ON true
CROSS JOIN (SELECT paused_at FROM bgops.control LIMIT 1) AS control
CROSS JOIN LATERAL (
    SELECT coalesce(sum(rows_examined), 0)::bigint AS rows_examined,
           coalesce(sum(rows_changed), 0)::bigint AS rows_changed,
           coalesce(sum(batches), 0)::bigint AS batches,
           min(ARRAY[CASE sqlstate WHEN '55P03' THEN 'row_lock' ELSE 'deadline' END, error])
               FILTER (WHERE status = 2) AS waiting_key
    FROM bgops.background_operation_jobs WHERE partition = w.partition AND operation_id = w.id
) AS done
CROSS JOIN LATERAL (
    SELECT count(*) AS slots FROM bgops.slots WHERE operation_id = w.id AND expires_at > now()
) AS busy
CROSS JOIN LATERAL (
    SELECT CASE WHEN w.status = 1 AND busy.slots > 0 THEN w.rows_per_second * busy.slots END AS rows_per_second
) AS pace
CROSS JOIN LATERAL (
    SELECT regexp_replace(w.handler, '^reconciler:', '') AS code
) AS needs
CROSS JOIN LATERAL (
    SELECT CASE WHEN count(*) = 0 THEN 'There is no runner. Start bgops schedule'
                    || coalesce(' with --import for the module that defines ' || needs.code, '') || '.'
                WHEN bool_or(w.handler IS NULL OR w.handler = ANY (runners.code)) THEN NULL
                ELSE format('So far no runner has imported %s. Deploy it, and name its module in imports.', needs.code)
           END AS lack,
           min(standby_wait) AS standby_wait
    FROM bgops.runners WHERE expires_at > now() AND (operation_ids IS NULL OR w.id = ANY (operation_ids))
) AS runner
CROSS JOIN LATERAL (
    SELECT CASE
        WHEN w.finished_at IS NOT NULL THEN NULL
        WHEN w.status = 4 THEN ARRAY['failed', 'It failed, and its error says what to do.']
        WHEN w.paused_by = 'interrupt' THEN ARRAY['paused',
            format('It was paused by Ctrl-C. Repeat the same bgops run, or run: bgops resume %s', w.id)]
        WHEN w.status = 5 THEN ARRAY['paused',
            format('It is paused%s. To continue, run: bgops resume %s', ' because ' || w.waiting_for, w.id)]
        WHEN control.paused_at IS NOT NULL THEN ARRAY['paused',
            'The whole database is paused. To continue, run: bgops resume --all']
        WHEN w.blocked_by IS NOT NULL THEN ARRAY['predecessor', (
            SELECT format('It is waiting for operation %s%s to finish. That one is %s.',
                          w.blocked_by, ' (' || max(ahead.name) || ')', coalesce(max(statuses.name), 'gone'))
                   || CASE WHEN max(status) = 4 AND w.blocked_by <> ALL (w.after_ids)
                           THEN ' If their order does not matter, repeat the command with --unordered.' ELSE '' END
            FROM bgops.background_operation_workers ahead JOIN bgops.statuses USING (status)
            WHERE ahead.id = w.blocked_by)]
        WHEN runner.standby_wait IS NOT NULL THEN ARRAY['sync_standby', runner.standby_wait]
        WHEN w.status = 2 THEN ARRAY[w.waiting_kind, concat_ws(' ', w.waiting_for, runner.lack)]
        WHEN busy.slots > 0 THEN CASE
            WHEN step.kind ~ '^index' THEN ARRAY['index', concat('It is building an index', (
                SELECT concat(': ', phase, ', ' || coalesce(100 * blocks_done / nullif(blocks_total, 0),
                                                            100 * tuples_done / nullif(tuples_total, 0)) || '%',
                              ' (process ' || nullif(current_locker_pid, 0) || ')')
                FROM pg_stat_progress_create_index JOIN pg_class c ON c.oid = index_relid
                WHERE datname = current_database() AND starts_with(relname, 'bgops_' || w.id || '_') LIMIT 1), '.')]
            WHEN step.kind ~ '^validate' THEN ARRAY['validate', 'It is validating a constraint, which reads the whole table.']
            WHEN step.method <> 'range' AND NOT w.bounded THEN ARRAY['staging',
                'It is staging its rows, which takes about as long as selecting them.']
            WHEN w.vacuum_slot_id IN (SELECT id FROM bgops.slots) THEN ARRAY['vacuum',
                'It is waiting for its vacuum to finish (--vacuum-every).']
            WHEN w.paced_until > now() + interval '1 second' THEN ARRAY['pacing',
                'It is pausing before its next batch (--sleep or --rate).']
            WHEN done.waiting_key IS NULL AND w.duty_cycle < 1 THEN ARRAY['pacing', format(
                'It is yielding to the application, and works %s%% of the time (--yielding).', round(100 * w.duty_cycle))]
            ELSE done.waiting_key END
        -- A queued operation has a text of its own only when a runner has picked it and found that it cannot do it.
        WHEN coalesce(runner.lack, w.waiting_for) IS NOT NULL THEN ARRAY['no_runner',
            concat_ws(' ', runner.lack, w.waiting_for)]
        WHEN (SELECT count(*) FROM bgops.slots WHERE pool = 'operations')
             >= (SELECT capacity FROM bgops.pools WHERE name = 'operations') THEN ARRAY['slot',
            'It is waiting for a free slot.']
        ELSE ARRAY['slot', 'It is waiting for a runner to take it.']
    END AS kind_and_text
    -- OFFSET keeps this from being worked out twice.
    OFFSET 0
) AS wait;

-- Without these columns, a program of an earlier release can neither load an operation nor queue one.
ALTER TABLE bgops.background_operation_workers DROP definition, DROP walk, DROP method;
ALTER TABLE bgops.changed_rows DROP table_name, DROP sqlstate, DROP reason, DROP blocks;
