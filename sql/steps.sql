-- The steps of an operation that has several.

-- name: insert
INSERT INTO bgops.steps (operation_id, number, schema_name, table_name, full_name, family, statement, method, definition,
                         walk, settings, later_rows)
VALUES (%(id)s, %(number)s, %(schema)s, %(table_name)s, %(full_name)s, %(family)s::bigint[], %(statement)s, %(method)s,
        %(definition)s::jsonb, %(walk)s::jsonb, %(settings)s::jsonb, %(later_rows)s)
ON CONFLICT (operation_id, number) DO UPDATE
SET (method, definition, walk, settings, later_rows)
  = (excluded.method, excluded.definition, excluded.walk, excluded.settings, excluded.later_rows);

-- name: tables
SELECT ARRAY(SELECT full_name FROM bgops.steps WHERE operation_id = %(id)s ORDER BY number);

-- name: is_dropped
SELECT schema_name IS NOT NULL AND to_regnamespace(quote_ident(schema_name)) IS NULL
FROM bgops.steps WHERE operation_id = %(id)s AND number = %(step)s;

-- name: schemas
-- An operation with one step has no row in bgops.steps. Its schema is the first in its search path.
SELECT ARRAY(SELECT schema_name FROM bgops.steps WHERE operation_id = %(id)s
             UNION
             SELECT (parse_ident(settings ->> 'search_path', false))[1] FROM bgops.background_operation_workers
             WHERE id = %(id)s AND step_count = 1);

-- name: skip
SELECT FROM bgops.reopen(%(partition)s, %(id)s, %(later_rows)s);
UPDATE bgops.background_operation_workers SET bounded = true WHERE id = %(id)s AND partition = %(partition)s;
SELECT bgops.note(%(id)s, 'step skipped', 'the schema ' || schema_name || ' no longer exists', NULL)
FROM bgops.steps WHERE operation_id = %(id)s AND number = %(step)s;

-- name: next
SELECT bgops.next_step(%(partition)s, %(id)s, %(step)s);

-- name: amend_request
UPDATE bgops.background_operation_workers
SET request = request || %(request)s::jsonb, writes = ARRAY(SELECT DISTINCT unnest(writes || %(writes)s::oid[]::regclass[]))
WHERE id = %(id)s AND partition = %(partition)s;

-- name: replace_only
-- A runner of the first release may have just picked the operation, so it is not due for a moment.
UPDATE bgops.background_operation_workers
SET handler = %(handler)s, definition = %(definition)s::jsonb, walk = %(walk)s::jsonb, settings = settings || %(settings)s::jsonb,
    due_at = CASE WHEN due_at IS NOT NULL THEN now() + interval '0.5 seconds' END
WHERE id = %(id)s AND partition = %(partition)s;

-- name: reopen
-- The slots are taken away, so that none goes on with the earlier work.
DELETE FROM bgops.slots WHERE operation_id = %(id)s;
SELECT FROM bgops.reopen(%(partition)s, %(id)s, %(later_rows)s);
UPDATE bgops.background_operation_workers SET method = %(method)s, setbacks = 0 WHERE id = %(id)s AND partition = %(partition)s;

-- name: free
SELECT bgops.free_steps();
