-- An operation's steps, and the tables that they depend on.

-- name: store
-- Adds a step, or replaces what was compiled of it. `compilation` stays 0 for a step that is compiled when it starts.
INSERT INTO bgops.steps AS s (operation_id, number, schema_name, settings, later_rows, kind, table_name, full_name, family,
                              statement, method, is_ordered, definition, relations, compilation)
VALUES (%(id)s, %(number)s, %(schema)s, %(settings)s::jsonb, %(later_rows)s, %(kind)s, %(table_name)s, %(full_name)s,
        %(family)s::bigint[], %(statement)s, %(method)s, %(is_ordered)s, %(definition)s::jsonb,
        %(relations)s::oid[]::regclass[], %(is_compiled)s::int)
ON CONFLICT (operation_id, number) DO UPDATE
SET (kind, table_name, full_name, family, method, is_ordered, definition, relations, compilation, options)
  = (excluded.kind, excluded.table_name, excluded.full_name, excluded.family, excluded.method, excluded.is_ordered,
     excluded.definition, excluded.relations, s.compilation + excluded.compilation,
     CASE WHEN s.kind = excluded.kind THEN s.options ELSE '{}' END);

-- name: tables
SELECT ARRAY(SELECT full_name FROM bgops.steps WHERE operation_id = %(id)s ORDER BY number);

-- name: schemas
SELECT ARRAY(SELECT DISTINCT schema_name FROM bgops.steps WHERE operation_id = %(id)s AND schema_name IS NOT NULL);

-- name: skip
SELECT FROM bgops.reopen(%(partition)s, %(id)s, %(later_rows)s);
UPDATE bgops.background_operation_workers SET bounded = true WHERE id = %(id)s AND partition = %(partition)s;
SELECT bgops.note(%(id)s, 'step skipped', concat('the schema ', %(schema)s, ' no longer exists'), NULL);

-- name: next
SELECT bgops.next_step(%(partition)s, %(id)s, %(step)s);

-- name: amend
UPDATE bgops.background_operation_workers
SET request = request || %(request)s::jsonb, relation = %(relation)s::oid,
    writes = ARRAY(SELECT DISTINCT unnest(writes || %(writes)s::oid[]::regclass[]))
WHERE id = %(id)s AND partition = %(partition)s;

-- name: restart
DELETE FROM bgops.slots WHERE operation_id = %(id)s AND id IS DISTINCT FROM %(slot)s;
SELECT FROM bgops.reopen(%(partition)s, %(id)s, %(later_rows)s);
UPDATE bgops.background_operation_workers SET key_bounds = %(bounds)s::jsonb, setbacks = 0
WHERE id = %(id)s AND partition = %(partition)s;

-- name: signature
SELECT bgops.signature(%(names)s, %(tables)s) AS value,
       ARRAY(SELECT to_regclass(name)::oid::bigint FROM unnest(%(names)s::text[]) AS name) AS named;

-- name: require_signature
SELECT bgops.require_signature(%(names)s, %(tables)s, %(value)s);

-- name: describe
-- A foreign key has a trigger on each of its two tables. A partition's copies of triggers and keys are left out, so a new
-- partition changes nothing here, unless it has other unique keys than the rest.
-- bgops.signature must notice every change to what this returns.
WITH RECURSIVE family (root, oid) AS (
    SELECT oid, oid FROM unnest(%(tables)s::oid[]) AS oid
    UNION
    SELECT root, inhrelid FROM family, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = family.oid OFFSET 0) AS i
), attached (root, name, version) AS (
    SELECT root, coalesce('foreign key ' || conname, 'trigger ' || tgname), concat_ws(' ', k.oid, t.oid, tgenabled, tgfoid, tgtype)
    FROM family, LATERAL (SELECT * FROM pg_trigger WHERE tgrelid = family.oid OFFSET 0) AS t
    LEFT JOIN LATERAL (SELECT * FROM pg_constraint WHERE oid = tgconstraint AND contype = 'f' OFFSET 0) AS k ON true
    WHERE CASE WHEN k.oid IS NULL THEN NOT tgisinternal AND tgparentid = 0 ELSE conparentid = 0 END
       OR family.oid = root AND (SELECT relispartition FROM pg_class WHERE oid = root)
    UNION ALL
    SELECT ev_class, 'rule ' || rulename, xmin::text FROM pg_rewrite WHERE ev_class = ANY (%(tables)s::oid[])
    UNION ALL
    SELECT DISTINCT root, 'set of unique keys', ARRAY(
        SELECT ARRAY(SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, indnkeyatts) AS n)::text
               || (indpred IS NULL)
        FROM pg_index WHERE indrelid = family.oid AND indisunique AND indisvalid ORDER BY 1)::text
    FROM family WHERE (SELECT relkind <> 'p' FROM pg_class WHERE oid = family.oid)
    UNION ALL
    SELECT root, 'child table ' || relname, '' FROM family JOIN pg_class USING (oid) WHERE oid <> root AND NOT relispartition
)
SELECT c.oid::bigint, format('%I.%I', nspname, relname) AS name, relkind = 'v' AS is_view,
       (SELECT coalesce(jsonb_object_agg(attname, jsonb_build_object(
                   'number', attnum,
                   'type', concat_ws(' COLLATE ', CASE WHEN atttypid IN ('int2'::regtype, 'int4'::regtype) THEN 'bigint'
                                                       WHEN atttypid = 'varchar'::regtype THEN 'text'
                                                       ELSE format_type(atttypid, NULL) END,
                                     nullif(nullif(attcollation, 0), 100)::regcollation),
                   'details', concat_ws(' ', atttypid, atttypmod, attnotnull, attgenerated, attidentity))), '{}')
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns,
       (SELECT coalesce(jsonb_object_agg(name, versions), '{}')
        FROM (SELECT name, string_agg(version, ', ' ORDER BY version) AS versions FROM attached WHERE root = c.oid
              GROUP BY name) AS named) AS attached
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY (%(tables)s::oid[]) ORDER BY c.oid;

-- name: lacking_schemas
-- The names of tables and functions that some of these schemas have and others lack, each with one that lacks it.
WITH present (kind, name, schema) AS (
    SELECT 'table', relname, nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = ANY (%(tables)s::name[]) AND nspname = ANY (%(schemas)s::name[])
    UNION
    SELECT 'function', proname, nspname FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proname = ANY (%(functions)s::name[]) AND nspname = ANY (%(schemas)s::name[])
)
SELECT kind, name::text, min(schema::text) AS has_it,
       (SELECT min(wanted) FROM unnest(%(schemas)s::text[]) AS wanted WHERE wanted <> ALL (array_agg(schema::text))) AS lacks_it
FROM present GROUP BY kind, name HAVING count(*) < cardinality(%(schemas)s::name[]) ORDER BY kind DESC, name;
