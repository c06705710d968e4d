-- An operation's steps, and the tables that they depend on.

-- name: store
-- Adds a step, or replaces what was compiled of it. `compilation` stays 0 for a step that is compiled when it starts.
INSERT INTO bgops.steps AS s (operation_id, number, schema_name, settings, later_rows, kind, table_name, full_name, family,
                              statement, method, is_ordered, definition, relations, compilation, line, changes)
VALUES (%(id)s, %(number)s, %(schema)s, %(settings)s::jsonb, %(later_rows)s, %(kind)s, %(table_name)s, %(full_name)s,
        %(family)s::bigint[], %(statement)s, %(method)s, %(is_ordered)s, %(definition)s::jsonb,
        %(relations)s::oid[]::regclass[], %(is_compiled)s::int, %(line)s, %(changes)s::text[])
ON CONFLICT (operation_id, number) DO UPDATE
SET (kind, table_name, full_name, family, method, is_ordered, definition, relations, compilation, options)
  = (excluded.kind, excluded.table_name, excluded.full_name, excluded.family, excluded.method, excluded.is_ordered,
     excluded.definition, excluded.relations, s.compilation + excluded.compilation,
     CASE WHEN s.kind = excluded.kind THEN s.options ELSE s.options - '{method, table, key}'::text[] END);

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
-- An array that gains nothing is kept as it is, as it can name thousands of tables and `writes` is indexed.
UPDATE bgops.background_operation_workers
SET request = request || %(request)s::jsonb, relation = %(relation)s::oid,
    writes = CASE WHEN writes @> new.written THEN writes ELSE ARRAY(SELECT DISTINCT unnest(writes || new.written)) END,
    reads = CASE WHEN reads @> new.read THEN reads ELSE ARRAY(SELECT DISTINCT unnest(reads || new.read)) END
FROM (SELECT %(writes)s::oid[]::regclass[], %(reads)s::oid[]::regclass[]) AS new (written, read)
WHERE id = %(id)s AND partition = %(partition)s;

-- name: note_progress
UPDATE bgops.steps SET progress = progress || %(progress)s::jsonb WHERE operation_id = %(id)s AND number = %(step)s;

-- name: fix_filter_time
-- In the transaction that compiled a step with it. Only the first call counts.
UPDATE bgops.background_operation_workers SET settings = jsonb_build_object('bgops.filter_time', now()) || settings
WHERE id = %(id)s;

-- name: fix_write_time
UPDATE bgops.background_operation_workers
SET settings = jsonb_build_object('bgops.write_time', CASE WHEN request ? 'writes_use_filter_time' THEN settings -> 'bgops.filter_time'
                                                           ELSE to_jsonb(now()) END) || settings
WHERE id = %(id)s AND partition = %(partition)s;

-- name: outdate
UPDATE bgops.steps
SET definition = definition || '{"is_outdated": true}',
    options = options || jsonb_build_object('trigger_writes', coalesce(options -> 'trigger_writes', '{}') || %(writes)s::jsonb)
WHERE operation_id = %(id)s AND number = %(step)s;

-- name: touched
-- This backend's running counts of rows inserted, updated and deleted, in the user's tables among those that `tables` gives.
-- Where the server keeps no counts, a table that is locked for writing is taken to have had each kind of write.
SELECT oid::bigint, coalesce(pg_partition_root(oid), oid)::oid::bigint AS root,
       CASE WHEN current_setting('track_counts')::boolean
            THEN ARRAY[pg_stat_get_xact_tuples_inserted(oid), pg_stat_get_xact_tuples_updated(oid), pg_stat_get_xact_tuples_deleted(oid)]
            ELSE array_fill(%(untracked)s::bigint, '{3}') END AS counts
FROM pg_class WHERE oid = ANY (%(tables)s) AND relkind = 'r' AND relpersistence <> 't'
  AND relnamespace NOT IN ('pg_catalog'::regnamespace, coalesce(to_regnamespace('bgops'), 0));

-- name: locked_for_writing
ARRAY(SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock');

-- name: scans
-- This backend's running counts of the scans of each table, with those of its indexes.
SELECT id::bigint AS oid, (pg_stat_get_xact_numscans(id) + coalesce((
    SELECT sum(pg_stat_get_xact_numscans(indexrelid)) FROM pg_index WHERE indrelid = id), 0))::bigint AS scans,
       pg_stat_get_xact_tuples_updated(id) AS updated
FROM unnest(%(tables)s::oid[]) AS id;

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

-- name: unfinished_scripts
-- The failed and cancelled scripts that began like this one and got past their first step, unless they were undone. A step
-- of an earlier release has no hashes.
SELECT w.id, ARRAY(
    SELECT jsonb_build_object('schema', schema_name, 'statement', statement, 'changes', changes, 'method', method, 'has_changed', CASE
        WHEN kind ~ '^(transaction|index|validate)' THEN progress ? 'is_done' AND changes <> '{}'
        WHEN number <> w.step THEN coalesce(s.rows_changed > 0 OR s.written IS NOT NULL, false)
        ELSE EXISTS (SELECT FROM bgops.background_operation_jobs job WHERE (partition, operation_id) = (w.partition, w.id)
                     AND last_key <> '{}' AND (job.rows_changed > 0 OR job.written IS NOT NULL)) END)
    FROM bgops.steps s WHERE operation_id = w.id ORDER BY number) AS steps
FROM bgops.background_operation_workers w
WHERE status IN (%(FAILED)s, %(CANCELLED)s) AND step > 1 AND handler IS NULL
  AND EXISTS (SELECT FROM bgops.steps WHERE operation_id = w.id AND coalesce(split_part(changes[1], '/', 1) = ANY (%(changes)s::text[]), changes IS NULL))
  AND EXISTS (SELECT FROM bgops.identities WHERE operation_id = w.id)
  AND NOT EXISTS (SELECT FROM bgops.undo_records WHERE operation_id = w.id AND undone_by IS NOT NULL)
ORDER BY id DESC;

-- name: cut
-- Removes the steps from that one on. If the operation has got so far, it goes back to there.
SELECT bgops.reopen(%(partition)s, %(id)s, %(later_rows)s) IS NULL WHERE %(first)s <= %(step)s;
DELETE FROM bgops.steps WHERE operation_id = %(id)s AND number >= %(first)s;
UPDATE bgops.background_operation_workers
SET step = least(step, %(first)s), step_count = %(count)s, relation = CASE WHEN step < %(first)s THEN relation ELSE 0 END
WHERE id = %(id)s AND partition = %(partition)s;

-- name: note_changed_before
UPDATE bgops.steps SET changed_before = (
    SELECT coalesce(sum(rows_changed), 0) FROM bgops.steps WHERE operation_id = %(id)s AND number < %(first)s)
WHERE operation_id = %(id)s AND number = %(first)s;
