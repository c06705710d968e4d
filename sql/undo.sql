-- The rows that --keep-undo saves, and the conflicts that an undo meets. Undo goes through the chunks backward. A saved
-- row's number is 1,024 times its chunk's id, plus its position in the chunk.

-- name: record
SELECT state, coalesce(expires_at <= now(), false) AS is_overdue, undone_by
FROM bgops.undo_records WHERE operation_id = %(id)s %(locking)s;

-- name: discard
UPDATE bgops.undo_records SET state = 'discarded' WHERE operation_id = %(id)s AND state = 'kept';

-- name: set_undone_by
-- What was to run after it is paused, as if it had been cancelled.
UPDATE bgops.undo_records SET undone_by = %(undo)s WHERE operation_id = %(id)s;
UPDATE bgops.identities SET verified_at = NULL WHERE operation_id = %(id)s AND verified_at IS NOT NULL;
SELECT bgops.set_status(id, %(PAUSED)s, concat('operation ', %(id)s, ', ahead of it, was undone'), pauser => 'predecessor')
FROM (SELECT id FROM bgops.background_operation_workers
      WHERE status = %(QUEUED)s AND started_at IS NULL AND %(id)s = ANY (after_ids) ORDER BY id FOR UPDATE) AS followers;

-- name: amend
UPDATE bgops.steps SET definition = definition || jsonb_build_object('force', %(force)s) WHERE operation_id = %(id)s;
UPDATE bgops.background_operation_workers
SET request = request || jsonb_build_object('allow', coalesce(request -> 'allow', '[]') || to_jsonb(%(allow)s::text[]))
WHERE id = %(id)s AND partition = %(partition)s;

-- name: take_over
-- A new undo goes on from where a cancelled one stopped.
INSERT INTO bgops.background_operation_jobs (partition, operation_id, after_key, cursor_key, last_key)
SELECT %(partition)s, %(id)s, cursor_key, cursor_key, last_key FROM bgops.background_operation_jobs
WHERE operation_id = %(cancelled)s AND status <> %(SUCCEEDED)s ORDER BY id;
UPDATE bgops.conflicts SET operation_id = %(id)s, is_due = true WHERE operation_id = %(cancelled)s;
UPDATE bgops.background_operation_workers w
SET (bounded, first_key, estimated_rows, staging_rounds) = (c.bounded, c.first_key, c.estimated_rows, c.staging_rounds)
FROM bgops.background_operation_workers c WHERE w.id = %(id)s AND w.partition = %(partition)s AND c.id = %(cancelled)s
RETURNING true;

-- name: layouts
SELECT layout, sum(rows)::bigint AS rows, min(id) AS example, count(DISTINCT step) AS steps
FROM bgops.saved_chunks WHERE operation_id = %(id)s GROUP BY layout ORDER BY min(id);

-- name: layouts_by_step
SELECT DISTINCT step, layout FROM bgops.saved_chunks WHERE operation_id = %(id)s;

-- name: other_copies
-- The operations that still keep saved rows of these tables. With `columns`, only where those are among the saved.
SELECT DISTINCT operation_id AS id, layout ->> 'label' AS label
FROM bgops.undo_records JOIN bgops.saved_chunks USING (operation_id)
WHERE state = 'kept' AND coalesce(expires_at > now(), true) AND layout ->> 'name' = ANY (%(tables)s::text[])
  AND (%(columns)s::text[] IS NULL OR jsonb_path_query_array(layout, '$.columns[*].name') ?| %(columns)s::text[])
ORDER BY 1, 2;

-- name: is_readable
SET LOCAL row_security = on;
SELECT EXISTS (SELECT FROM bgops.saved_rows WHERE chunk_id = %(chunk)s);

-- name: ends
SELECT (SELECT ARRAY[statement, id, rows] FROM bgops.saved_chunks WHERE operation_id = %(id)s
        ORDER BY statement DESC, id DESC LIMIT 1) AS last,
       (SELECT ARRAY[statement, id, 1] FROM bgops.saved_chunks WHERE operation_id = %(id)s
        ORDER BY statement, id LIMIT 1) AS first;

-- name: chunks_between
-- With `only_due`, those that have a conflict to try again.
SELECT statement, id, step, layout, rows, bytes FROM bgops.saved_chunks
WHERE operation_id = %(id)s AND (statement, id) <= (%(from_statement)s, %(from_id)s)
  AND (statement, id) >= (%(to_statement)s, %(to_id)s)
  AND (NOT %(only_due)s OR EXISTS (SELECT FROM bgops.conflicts WHERE operation_id = %(undo)s AND is_due
                                   AND number BETWEEN id * 1024 AND id * 1024 + 1023))
ORDER BY statement DESC, id DESC LIMIT %(limit)s;

-- name: chunks_after
SET LOCAL row_security = on;
SELECT statement, id, layout, (SELECT cells FROM bgops.saved_rows WHERE chunk_id = id) FROM bgops.saved_chunks
WHERE operation_id = %(id)s AND (statement, id) > (%(statement)s, %(chunk)s) AND layout ->> 'name' = coalesce(%(table)s, layout ->> 'name')
ORDER BY statement, id LIMIT 1;

-- name: load
-- Each column's values go into a setting that ends with the transaction, so they never leave the server.
SET LOCAL row_security = on;
WITH found AS MATERIALIZED (
    SELECT place, cells[:][low:high] AS cells
    FROM unnest(%(chunks)s::bigint[], %(lows)s::int[], %(highs)s::int[]) WITH ORDINALITY AS wanted (chunk, low, high, place),
         LATERAL (SELECT cells FROM bgops.saved_rows WHERE chunk_id = chunk OFFSET 0) AS saved
)
SELECT (SELECT count(*) FROM found) AS chunks, count(set_config(%(prefix)s || n, ARRAY(
    SELECT unnest(cells[n:n]) FROM (SELECT cells FROM found ORDER BY place) AS in_order)::text, true))
FROM generate_series(1, %(width)s) AS n;

-- name: cells
SET LOCAL row_security = on;
SELECT ARRAY(SELECT cells[n][%(position)s] FROM unnest(%(places)s::int[]) AS n) FROM bgops.saved_rows WHERE chunk_id = %(chunk)s;

-- name: take_due
WITH taken AS (
    DELETE FROM bgops.conflicts WHERE operation_id = %(id)s AND is_due AND number = ANY (%(numbers)s::bigint[]) RETURNING number
)
SELECT ARRAY(SELECT number FROM taken);

-- name: due
SELECT ARRAY(SELECT number FROM bgops.conflicts WHERE operation_id = %(id)s AND is_due AND number = ANY (%(numbers)s::bigint[]));

-- name: add_conflicts
-- A row that was found to be edited before its turn came is there already.
WITH added AS (
    INSERT INTO bgops.conflicts (operation_id, number, key, table_name, sqlstate, reason, blocks, is_consequence)
    SELECT %(id)s, number, key, %(table)s, %(sqlstate)s, reason, blocks, is_consequence
    FROM (%(found)s OFFSET 0) AS found (number, key, blocks, reason, is_consequence) WHERE reason IS NOT NULL
    ON CONFLICT (operation_id, number) DO UPDATE SET is_due = false
    RETURNING number
)
SELECT ARRAY(SELECT number FROM added);

-- name: blocked
-- The first test spares the hashing while there is no conflict. IS TRUE keeps the second on the index of the hashes.
(EXISTS (SELECT FROM bgops.conflicts WHERE operation_id = %(id)s AND blocks IS NOT NULL)
 AND EXISTS (SELECT FROM bgops.conflicts WHERE blocks @> ARRAY[%(hash)s]
             AND (operation_id = %(id)s AND (number > %(after)s OR NOT is_due)) IS TRUE));

-- name: first_conflict
SELECT table_name, key, reason, count(*) FILTER (WHERE is_consequence) OVER () AS consequences
FROM bgops.conflicts WHERE operation_id = %(id)s AND NOT is_due ORDER BY is_consequence, number LIMIT 1;

-- name: begin_retry
UPDATE bgops.background_operation_workers
SET staging_rounds = staging_rounds + 1,
    estimated_rows = estimated_rows + (SELECT count(*) FROM bgops.conflicts WHERE operation_id = %(id)s AND is_due)
WHERE id = %(id)s AND partition = %(partition)s;
INSERT INTO bgops.background_operation_jobs (partition, operation_id, last_key) VALUES (%(partition)s, %(id)s, %(last)s::text[]);

-- name: columns
-- `filler` is what a row that was there when the column was added has in it.
SELECT attname::text AS name, attnum AS number, format_type(atttypid, atttypmod) AS type, attgenerated <> '' AS is_generated,
       attgenerated = 'v' AS is_virtual, attnotnull AND NOT atthasdef AND attidentity = '' AS needs_value,
       attidentity = 'a' AS is_always_identity,
       has_column_privilege(attrelid, attnum, 'SELECT') AND has_column_privilege(attrelid, attnum, 'UPDATE') AS is_granted,
       CASE WHEN atthasmissing THEN format('(%L::text[])[1]', attmissingval)
            WHEN attidentity = '' THEN coalesce((SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)),
                                                (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = atttypid), 'NULL') END AS filler
FROM pg_attribute WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped ORDER BY attnum;

-- name: foreign_keys
-- Those from and to a table. A copy that a partition has counts only if its original is not about this table too.
WITH found AS (
    SELECT * FROM pg_constraint c
    WHERE contype = 'f' AND (conrelid = ANY (%(tables)s::oid[]) OR confrelid = ANY (%(tables)s::oid[]))
      AND to_jsonb(c) ->> 'conenforced' IS DISTINCT FROM 'false'
)
SELECT conname::text AS name, conrelid = %(table)s AS is_outgoing, confrelid = ANY (%(tables)s::oid[]) AS is_incoming,
       conrelid = ANY (%(tables)s::oid[]) AS is_from_family,
       EXISTS (SELECT FROM unnest(conkey, confkey) AS k (own, other), pg_attribute c, pg_attribute p
               WHERE (c.attrelid, c.attnum, p.attrelid, p.attnum) = (conrelid, own, confrelid, other)
                 AND c.attcollation <> p.attcollation) AS mixes_collations,
       confupdtype IN ('c', 'n', 'd') AS acts_on_update, coalesce((to_jsonb(found) ->> 'conperiod')::boolean, false) AS is_period,
       (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = conrelid) AS child,
       (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = confrelid) AS parent,
       ARRAY(SELECT attname::text FROM unnest(conkey) WITH ORDINALITY AS k (attnum, place)
             JOIN pg_attribute a USING (attnum) WHERE attrelid = conrelid ORDER BY place) AS columns,
       ARRAY(SELECT attname::text FROM unnest(confkey) WITH ORDINALITY AS k (attnum, place)
             JOIN pg_attribute a USING (attnum) WHERE attrelid = confrelid ORDER BY place) AS referenced,
       ARRAY(SELECT format_type(atttypid, atttypmod) FROM unnest(confkey) WITH ORDINALITY AS k (attnum, place)
             JOIN pg_attribute a USING (attnum) WHERE attrelid = confrelid ORDER BY place) AS types,
       has_table_privilege(conrelid, 'SELECT') AND NOT row_security_active(conrelid) AS can_read_child,
       has_table_privilege(confrelid, 'SELECT') AND NOT row_security_active(confrelid) AS can_read_parent
FROM found WHERE conparentid NOT IN (SELECT oid FROM found) ORDER BY conname;

-- name: catalog
-- Says in which catalog an OID is valid. A restore gives every table another one, bgops's own included.
SELECT concat((SELECT system_identifier FROM pg_control_system()), ' ', to_regclass('bgops.saved_chunks')::oid);

-- name: describe
SELECT format('%s.%I', relnamespace::regnamespace, relname) AS name, current_setting('search_path') AS search_path
FROM pg_class WHERE oid = %(table)s;

-- name: count_conflicts
SELECT count(*) FROM bgops.conflicts WHERE operation_id = %(id)s AND is_due = %(is_due)s;

-- name: signature
-- Of a table and those that a foreign key links it with.
SELECT bgops.signature(ARRAY[%(name)s], tables::oid[]) AS value, tables
FROM (SELECT to_regclass(%(name)s)::oid::bigint || ARRAY(
    SELECT DISTINCT unnest(ARRAY[conrelid, confrelid])::bigint FROM pg_constraint
    WHERE contype = 'f' AND to_regclass(%(name)s) IN (conrelid, confrelid)) AS tables) AS linked;
