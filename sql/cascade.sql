-- Deleting through foreign keys: what is asked of the catalog, and what is recorded while it runs.

-- name: links
-- The foreign keys that act when a row of these tables is deleted, without the copies that partitions have of them.
WITH found AS (
    SELECT * FROM pg_constraint c
    WHERE contype = 'f' AND confrelid = ANY (%(tables)s::oid[]) AND to_jsonb(c) ->> 'conenforced' IS DISTINCT FROM 'false'
)
SELECT (WITH RECURSIVE copies AS (  -- a partition's copy goes by the name of the key that was declared
            SELECT c.conname, c.conparentid
            UNION ALL
            SELECT k.conname, k.conparentid FROM copies JOIN pg_constraint k ON k.oid = copies.conparentid)
        SELECT conname::text FROM copies WHERE conparentid = 0) AS name,
       c.conrelid::regclass::text AS child, c.confrelid::bigint AS parent,
       c.confdeltype::text AS on_delete, c.confupdtype IN ('c', 'n', 'd') AS follows_updates, pairs.*,
       coalesce((to_jsonb(c) ->> 'conperiod')::boolean, false) AS is_period,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.conrelid AND to_jsonb(attnum) <@ coalesce(
                 nullif(to_jsonb(c) -> 'confdelsetcols', 'null'), to_jsonb(c.conkey))) AS cleared,
       (SELECT CASE WHEN oprnamespace = 'pg_catalog'::regnamespace OR cardinality(c.conkey) > 1 THEN '='
                    ELSE format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) END
        FROM pg_operator WHERE oid = c.conpfeqop[1]) AS equals
FROM found c, LATERAL (
    SELECT array_agg(child.attname::text ORDER BY place) AS columns,
           array_agg(parent.attname::text ORDER BY place) AS referenced,
           array_agg(CASE WHEN child.attcollation <> parent.attcollation
                          THEN (SELECT format('%s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                                WHERE oid = parent.attcollation) END ORDER BY place) AS collations,
           bool_and((SELECT typcategory <> 'A' AND typarray <> 0 FROM pg_type WHERE oid = parent.atttypid)) AS is_scalar,
           coalesce(array_agg(child.attname::text) FILTER (WHERE child.attnotnull), '{}') AS not_null
    FROM unnest(c.conkey, c.confkey) WITH ORDINALITY AS numbers (own, other, place)
    JOIN pg_attribute child ON (child.attrelid, child.attnum) = (c.conrelid, own)
    JOIN pg_attribute parent ON (parent.attrelid, parent.attnum) = (c.confrelid, other)
) AS pairs
WHERE c.conparentid NOT IN (SELECT oid FROM found)
  AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = c.oid AND tgrelid = c.confrelid AND tgtype & 8 <> 0
                  AND tgenabled = 'D')
ORDER BY 2, 1;

-- name: foreign_keys_named
-- The foreign keys with that name, or on that column of that table.
-- One that is NOT ENFORCED is only a link, so it also has its columns.
SELECT conname::text AS name, conrelid::regclass::text AS child, to_jsonb(k) ->> 'conenforced' = 'false' AS is_unenforced,
       ARRAY(SELECT format('%s.%I', attrelid::regclass, attname) FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey))
       || ARRAY(SELECT format('%s.%I', attrelid::regclass, attname) FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY (confkey)) AS ends
FROM pg_constraint k
WHERE contype = 'f' AND conparentid = 0 AND (
    conname = %(name)s AND connamespace IN (SELECT oid FROM pg_namespace WHERE %(schema)s::text IS NULL OR nspname = %(schema)s)
    OR conrelid = %(table)s AND (conname = %(column)s OR EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey) AND attname = %(column)s)))
ORDER BY 2, 1;

-- name: is_indexed
-- Whether every table that has rows has an index that begins with one of the columns, or has one after a `leading` one.
SELECT NOT EXISTS (
    SELECT FROM pg_class c WHERE oid = ANY (%(tables)s::oid[]) AND relkind = 'r' AND NOT EXISTS (
        SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[
            (SELECT count(*)::int FROM pg_attribute WHERE attrelid = indrelid AND attnum = indkey[0]
             AND attname = ANY (%(leading)s::name[]) AND attname <> ALL (%(columns)s::name[]))]
        WHERE indrelid = c.oid AND indisvalid AND attname = ANY (%(columns)s::name[])
          AND (indpred IS NULL OR pg_get_expr(indpred, indrelid) = format('(%I IS NOT NULL)', attname))));

-- name: obstacles
-- What keeps bgops from writing a table as a foreign key's action would.
SELECT row_security_active(%(table)s::oid) AS has_policy, quote_ident(current_user) AS role,
       ARRAY(SELECT wanted FROM unnest(%(rights)s::text[]) AS wanted
             WHERE NOT has_table_privilege(%(table)s::oid, wanted)) AS missing;

-- name: possible_links
-- The columns with no foreign key that are named after one of these tables, or that have a sibling which names a type.
SELECT c.oid::regclass::text AS child, quote_ident(a.attname) AS column, parent.oid::regclass::text AS parent,
       quote_ident(key.attname) AS referenced, quote_ident(sibling.attname) AS type_column
FROM pg_class parent
JOIN pg_index ON indrelid = parent.oid AND indisprimary AND indnkeyatts = 1
JOIN pg_attribute key ON (key.attrelid, key.attnum) = (parent.oid, indkey[0])
JOIN pg_class c ON c.relnamespace = parent.relnamespace AND c.relkind IN ('r', 'p') AND NOT c.relispartition
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname ~ '_id$' AND a.attnum > 0 AND (c.oid, a.attnum) <> (parent.oid, key.attnum)
LEFT JOIN pg_attribute sibling ON sibling.attrelid = c.oid AND sibling.attname = left(a.attname, -2) || 'type'
WHERE parent.oid = ANY (%(tables)s::oid[])
  AND (SELECT count(DISTINCT typcategory) = 1 FROM pg_type WHERE oid IN (a.atttypid, key.atttypid))
  AND CASE WHEN sibling.attname IS NOT NULL THEN parent.oid = (%(tables)s::oid[])[1]
           ELSE left(a.attname, -3) IN (parent.relname, regexp_replace(parent.relname, 's$', ''),
                                        regexp_replace(parent.relname, 'es$', ''), regexp_replace(parent.relname, 'ies$', 'y')) END
  AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f' AND a.attnum = ANY (conkey))
ORDER BY sibling.attname IS NOT NULL, 1, 2;

-- name: note_partly_deleted
DELETE FROM bgops.partly_deleted WHERE operation_id = %(id)s AND root = ANY (%(deleted)s::text[]);
INSERT INTO bgops.partly_deleted SELECT %(id)s, unnest(%(partly)s::text[]) ON CONFLICT DO NOTHING;

-- name: partly_deleted
SELECT ARRAY(SELECT root FROM bgops.partly_deleted WHERE operation_id = %(id)s AND root = ANY (%(roots)s::text[]));

-- name: stage_again
INSERT INTO bgops.due_roots SELECT %(id)s, unnest(%(roots)s::text[]) ON CONFLICT DO NOTHING;

-- name: stage_rest_again
-- The same for the roots of those staged rows.
WITH rest AS MATERIALIZED (
    SELECT unnest(items[%(first)s - first_number + 1:%(last)s - first_number + 1]) AS root FROM bgops.staged_rows
    WHERE operation_id = %(id)s AND place = %(place)s AND first_number <= %(last)s
      AND last_number BETWEEN %(first)s AND %(last)s::bigint + %(chunk)s
), added AS (
    INSERT INTO bgops.due_roots SELECT DISTINCT %(id)s, root FROM rest ON CONFLICT DO NOTHING
)
SELECT count(*) AS seen FROM rest;

-- name: end_jobs
-- Staging adds the weight of its rows to the estimate again.
UPDATE bgops.background_operation_jobs
SET status = %(SUCCEEDED)s, cursor_key = last_key, slot_id = NULL, retry_at = NULL, sqlstate = NULL, error = NULL
WHERE partition = %(partition)s AND operation_id = %(id)s AND status <> %(SUCCEEDED)s;
UPDATE bgops.background_operation_workers w
SET bad_rows = 0, estimated_rows = other_rows + (
    SELECT coalesce(sum(rows_examined), 0) FROM bgops.background_operation_jobs
    WHERE partition = w.partition AND operation_id = w.id AND last_key <> '{}')
WHERE id = %(id)s AND partition = %(partition)s;

-- name: due_roots
-- OFFSET keeps the casts away from other operations' roots.
SELECT root AS bgops_root FROM bgops.due_roots WHERE operation_id = %(id)s OFFSET 0;

-- name: count_due
SELECT count(*) FROM bgops.due_roots WHERE operation_id = %(id)s;

-- name: forget_due
DELETE FROM bgops.due_roots WHERE operation_id = %(id)s;
