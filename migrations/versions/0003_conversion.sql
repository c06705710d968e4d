-- Converts what the first two releases stored. A step keeps its statement, what `verify` needs, and all that its cursors
-- and staged rows depend on. The SQL of its batches is left out, because it is compiled again before its next batch.

-- SQL with a hole was the two texts around that.
CREATE FUNCTION bgops.as_template(parts jsonb) RETURNS jsonb LANGUAGE sql AS $$
    SELECT CASE jsonb_typeof(parts) WHEN 'array' THEN jsonb_build_object('pieces', jsonb_build_array(parts -> 0, 1, parts -> 1)) END
$$;
CREATE FUNCTION bgops.only_fields(fields jsonb, VARIADIC names text[]) RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_object_agg(key, value) FROM jsonb_each(nullif(fields, 'null')) WHERE key = ANY (names)
$$;
CREATE FUNCTION bgops.as_key_walker(walker jsonb) RETURNS jsonb LANGUAGE sql AS $$
    SELECT bgops.only_fields(walker, 'table', 'only', 'alias', 'columns', 'index', 'unique', 'bounding', 'skipping', 'alternatives')
    WHERE walker ->> 'kind' IS DISTINCT FROM 'whole table'
$$;

-- Which tables and columns a statement names was not stored. So it is taken to name each one whose name is a word of it.
CREATE FUNCTION bgops.guess_dependencies(statement text, search_path text, own jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog AS $$
    -- Types are named as the step's own search path shows them.
    SELECT set_config('search_path', search_path, true);
    WITH words AS (
        SELECT ARRAY(SELECT DISTINCT coalesce(replace(found[1], '""', '"'), lower(found[2]))::name
                     FROM regexp_matches(regexp_replace(statement, '''[^'']*''', '', 'g'), '"((?:[^"]|"")+)"|([[:alpha:]_][\w$]*)', 'g') AS found) AS words
    ), others AS (
        SELECT DISTINCT ON (name) name, c.oid::bigint, nspname AS schema, relname
        FROM words, pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
             LATERAL (SELECT strpos(', ' || search_path || ',', ', ' || quote_ident(nspname) || ','),
                             '"' || replace(relname, '"', '""') || '"') AS bare (place, quoted),
             LATERAL (SELECT quoted WHERE place > 0
                      UNION ALL SELECT '"' || replace(nspname, '"', '""') || '".' || quoted WHERE nspname = ANY (words)) AS spelled (name)
        WHERE relname = ANY (words) AND relkind IN ('r', 'p', 'v', 'm', 'f') AND name <> own ->> 'name'
        ORDER BY name, place
    ), mentions AS (
        SELECT own AS mention, (own ->> 'oid')::oid, 0 AS place UNION ALL SELECT to_jsonb(others), oid, 1 FROM others
    ), described AS (
        SELECT c.oid::bigint, format('%I.%I', nspname, relname) AS name, relkind = 'v' AS is_view,
               (SELECT coalesce(jsonb_object_agg(attname, jsonb_build_object(
                           'number', attnum,
                           'type', concat_ws(' COLLATE ', CASE WHEN atttypid IN ('int2'::regtype, 'int4'::regtype) THEN 'bigint'
                                                               WHEN atttypid = 'varchar'::regtype THEN 'text'
                                                               ELSE format_type(atttypid, NULL) END,
                                             nullif(nullif(attcollation, 0), 100)::regcollation),
                           'details', concat_ws(' ', atttypid, atttypmod, attnotnull, attgenerated, attidentity))), '{}')
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid IN (SELECT oid FROM mentions)
    )
    SELECT jsonb_build_object('tables', ARRAY(SELECT described FROM described), 'mentions', ARRAY(
        SELECT mention || jsonb_build_object('columns', ARRAY(
            SELECT attname FROM pg_attribute, words WHERE attrelid = oid AND attnum > 0 AND attname = ANY (words)))
        FROM mentions ORDER BY place, mention))
$$;

CREATE UNLOGGED TABLE bgops.converted_steps AS
SELECT e.operation_id, number, is_new, schema_name, table_name, full_name, family, kind, work ->> 'text' AS statement,
       own.method, own.is_ordered, CASE WHEN kind = 'undo' THEN 1 ELSE 0 END AS compilation,
       ARRAY(SELECT (mention ->> 'oid')::oid FROM jsonb_array_elements(dependencies -> 'mentions') AS mention
             WHERE is_open AND kind <> 'undo')::regclass[] AS relations,
       -- Most options were not stored, so it is given those that lead to the same method and key.
       jsonb_strip_nulls(jsonb_build_object(
           'method', CASE
               WHEN kind = 'range' OR kind = 'staged' AND work ->> 'fresh_batch' IS NULL THEN e.method
               -- Unless --method snapshot was given, a cascade checks subqueries and functions again in each batch.
               WHEN kind = 'cascade' AND e.method = 'snapshot' AND work #>> '{matching, 1}' !~* '\mselect\M' AND NOT EXISTS (
                   SELECT FROM pg_proc WHERE pronamespace <> 'pg_catalog'::regnamespace
                   AND strpos(lower(work #>> '{matching, 1}'), lower(proname) || '(') > 0) THEN e.method END,
           'table', CASE WHEN kind = 'range' OR kind = 'staged' AND e.method = 'list' THEN walker -> 'table' END,
           'key', (SELECT jsonb_agg('"' || replace(name, '"', '""') || '"') FROM jsonb_array_elements_text(CASE
               WHEN kind IN ('range', 'handler') THEN jsonb_path_query_array(walker, '$.columns[*].name')
               ELSE walker -> 'given_key' END) AS name))) AS options,
       coalesce(bgops.only_fields(work, 'tables', 'verb', 'side_effects', 'if_too_slow', 'arguments', 'filter', 'rounds',
                                  'has_checksum', 'force'), '{}')
       || jsonb_build_object('method', own.method, 'requires', requires, 'is_ordered', own.is_ordered)
       || CASE WHEN kind = 'undo' THEN jsonb_build_object('undoes', walker -> 'operation', 'saved_rows', walker -> 'rows')
               ELSE jsonb_build_object('recheck', bgops.as_template(work -> 'recheck'), 'dependencies', dependencies) END
       || CASE WHEN kind IN ('range', 'handler', 'sweep') THEN jsonb_build_object('walker', bgops.as_key_walker(walker))
               WHEN kind = 'undo' THEN '{}'
               ELSE jsonb_build_object('rows', jsonb_build_object('range_key', bgops.as_key_walker(walker -> 'key'))
                   || bgops.only_fields(walker, 'table', 'only', 'alias', 'columns', 'staged', 'named_by', 'is_keyless', 'inserts')) END
       || CASE WHEN kind <> 'cascade' THEN '{}' ELSE jsonb_build_object('graph', walker -> 'graph', 'orphans', (
              SELECT coalesce(jsonb_agg(jsonb_build_object(
                  'target', bgops.only_fields(found -> 'walker', 'table', 'only', 'alias'), 'finding', found -> 'finding',
                  'walker', bgops.as_key_walker(found -> 'walker'), 'matching', bgops.as_template(found -> 'query'))), '[]')
              FROM jsonb_array_elements(work -> 'further_checks') AS checks (found))) END AS definition
FROM bgops.earlier_steps e, LATERAL (
    SELECT CASE work ->> 'kind' WHEN 'statement' THEN 'range' WHEN 'restore' THEN 'undo' ELSE work ->> 'kind' END AS kind,
           CASE WHEN work ->> 'kind' <> 'restore' THEN e.method END AS method,
           coalesce((walker ->> 'is_ordered')::boolean, false) AS is_ordered
) AS own, LATERAL (
    -- The first release did not record the schema of a table that was named without one.
    SELECT CASE WHEN full_name IS NOT NULL THEN parse_ident(full_name) WHEN cardinality(written) > 1 THEN written ELSE (
        SELECT nspname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relname = written[1]
        ORDER BY nullif(strpos(', ' || (settings ->> 'search_path') || ',', ', ' || quote_ident(nspname) || ','), 0) LIMIT 1
    ) || written END AS parts
    FROM parse_ident(walker ->> 'table', false) AS written
) AS named, LATERAL (
    SELECT coalesce(relation, (
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relname = parts[2] AND (nspname = parts[1] OR c.oid::bigint = ANY (family)) ORDER BY nspname <> parts[1] LIMIT 1), 0) AS oid
) AS found, bgops.guess_dependencies(
    CASE WHEN is_open AND kind <> 'sweep' THEN coalesce(work ->> 'filter', work ->> 'text') ELSE '' END, settings ->> 'search_path',
    jsonb_build_object('name', walker -> 'table', 'oid', found.oid::bigint, 'schema', named.parts[1], 'relname', named.parts[2])
) AS dependencies;

DELETE FROM bgops.steps s WHERE NOT EXISTS (SELECT FROM bgops.converted_steps WHERE operation_id = s.operation_id);
UPDATE bgops.steps s
SET (kind, is_ordered, options, relations, definition) = (c.kind, c.is_ordered, c.options, c.relations, c.definition)
FROM bgops.converted_steps c WHERE (c.operation_id, c.number) = (s.operation_id, s.number);
INSERT INTO bgops.steps (operation_id, number, schema_name, table_name, full_name, family, kind, statement, method, is_ordered,
                         options, relations, compilation, definition, settings, later_rows)
SELECT operation_id, number, schema_name, table_name, full_name, family, kind, statement, method, is_ordered,
       options, relations, compilation, definition, '{}', 0
FROM bgops.converted_steps
WHERE is_new AND NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = 'bgops.steps'::regclass);

-- Which guards were waived was not stored either. The work has passed them all, so they stay off where they may have been.
UPDATE bgops.background_operation_workers w
SET handler = e.requires, writes = w.family || w.writes,
    request = request || jsonb_build_object('allow', array_remove(ARRAY[
        'no-where', 'foreign-table', 'undo-trigger', 'late-writes', CASE WHEN NOT steps.was_moved THEN 'self-read' END,
        CASE WHEN steps.has_triggers THEN 'delete-trigger' END,
        CASE w.settings ->> 'row_security' WHEN 'on' THEN 'row-security' END], NULL))
        || CASE WHEN schema_name IS NULL THEN '{}' ELSE '{"schemas": "*"}' END::jsonb,
    key_order = CASE WHEN key_order IS NULL AND bounded AND is_open THEN bgops.key_order(w.relation, walker -> 'columns')
                     ELSE key_order END,
    key_bounds = coalesce(key_bounds, (
        SELECT jsonb_build_object('low', w.first_key, 'high', last_key) FROM bgops.background_operation_jobs job
        WHERE is_open AND e.method = 'range' AND (job.partition, job.operation_id) = (w.partition, w.id) AND last_key <> '{}'
          AND NOT EXISTS (SELECT FROM bgops.background_operation_jobs
                          WHERE (partition, operation_id, after_key) = (w.partition, w.id, job.last_key)) LIMIT 1)),
    waiting_for = CASE status WHEN 2 THEN regexp_replace(waiting_for, '^(.*[^.])$', 'It is waiting for \1.') ELSE waiting_for END
FROM bgops.earlier_steps e, (
    SELECT operation_id, bool_or(work ->> 'fresh_batch' IS NOT NULL) AS was_moved, bool_or(work @> '{"has_triggers": true}') AS has_triggers
    FROM bgops.earlier_steps GROUP BY operation_id
) AS steps
WHERE (e.operation_id, e.number, steps.operation_id) = (w.id, w.step, w.id);

UPDATE bgops.background_operation_jobs SET rows_written = rows_changed WHERE rows_written < rows_changed;
UPDATE bgops.background_operation_jobs job
SET bad_row = jsonb_build_object('columns', jsonb_path_query_array(walker, '$.columns[*].name'), 'key', last_key)
FROM bgops.earlier_steps e WHERE status = 4 AND bad_row IS NULL AND e.operation_id = job.operation_id;

INSERT INTO bgops.due_roots
SELECT c.operation_id, key[1] FROM bgops.changed_rows c
JOIN bgops.background_operation_workers w ON w.id = c.operation_id
JOIN bgops.converted_steps s ON (s.operation_id, s.number, s.kind) = (w.id, w.step, 'cascade')
WHERE NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = 'bgops.steps'::regclass);
DELETE FROM bgops.changed_rows c WHERE NOT EXISTS (
    SELECT FROM bgops.background_operation_workers w JOIN bgops.converted_steps s ON (s.operation_id, s.number) = (w.id, w.step)
    WHERE w.id = c.operation_id AND kind = 'staged');

UPDATE bgops.saved_chunks SET layout = layout || jsonb_build_object('oid', coalesce((
    SELECT c.oid::bigint FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = (parse_ident(layout ->> 'name'))[2] AND nspname = (parse_ident(layout ->> 'name'))[1]), 0));

-- The writes of one statement are undone together.
UPDATE bgops.saved_chunks SET layout = layout || '{"paired_by": []}' WHERE (operation_id, statement) IN (
    SELECT operation_id, statement FROM bgops.saved_chunks GROUP BY 1, 2
    HAVING bool_or(layout ->> 'verb' = 'INSERT') AND count(DISTINCT layout) > 1);

-- An archived operation gets the fields that came after it.
UPDATE bgops.identities
SET outcome = '{"waiting_kind": null, "method": "range", "snapshot_at": null, "steps": [], "tables": [], "queued_by": null,
                "undo_until": null, "undo_bytes": null, "undone_by": null, "duty_cycle": null}' || outcome
              || CASE WHEN operation -> 'request' ? 'undoes' THEN '{"method": null}' ELSE '{}' END::jsonb,
    operation = '{"step": 1, "step_count": 1, "request": {}, "staging_rounds": 0, "staged_rows": 0, "other_rows": 0,
                  "lagging_slots": []}' || (operation - '{definition, walk, method}'::text[])
                || '{"relation": 0, "family": [], "writes": [], "reads": [], "handler": null}'
WHERE operation IS NOT NULL;

SELECT bgops.forget_keys(partition, id) FROM bgops.background_operation_workers WHERE status = 3;

-- The runners that hold these are too old to go on, and nothing is to wait for their leases.
DELETE FROM bgops.slots WHERE operation_id IS NOT NULL;
DELETE FROM bgops.runners;

DROP TABLE bgops.earlier_steps, bgops.converted_steps;
DROP FUNCTION bgops.guess_dependencies, bgops.as_template, bgops.as_key_walker, bgops.only_fields;
