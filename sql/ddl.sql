-- The steps of a migration file.

-- name: save_progress
-- It counts only while the operation runs at this step in this slot, and only if the step is not done yet.
UPDATE bgops.steps SET progress = progress || %(progress)s::jsonb
WHERE operation_id = %(id)s AND number = %(step)s AND NOT progress ? 'is_done'
  AND EXISTS (SELECT FROM bgops.background_operation_workers
              WHERE id = %(id)s AND partition = %(partition)s AND step = %(step)s AND status IN (%(ACTIVE)s, %(HELD)s) FOR SHARE)
  AND EXISTS (SELECT FROM bgops.slots WHERE id = %(slot)s)
RETURNING progress;

-- name: count_rows
INSERT INTO bgops.background_operation_jobs (partition, operation_id, status, after_key, cursor_key, last_key, rows_changed, batches)
VALUES (%(partition)s, %(id)s, %(SUCCEEDED)s, '{}', '{}', '{}', %(rows)s, 1);

-- name: lockable
-- Those of the names that are tables which this role may lock, and how long to wait for a vacuum to give way.
SELECT string_agg(oid::regclass::text, ', ' ORDER BY oid) AS tables,
       (1000 * extract(epoch FROM current_setting('deadlock_timeout')::interval))::int + 1000 AS wait
FROM pg_class WHERE relkind IN ('r', 'p') AND has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE') AND oid = ANY (ARRAY(
    SELECT coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = to_regclass(name)), to_regclass(name))
    FROM unnest(%(names)s::text[]) AS name));

-- name: may_lock
-- Those of the names that are tables which this role may lock, in the order given.
SELECT oid::regclass::text AS name FROM unnest(%(names)s::text[]) WITH ORDINALITY AS given (name, place) JOIN pg_class ON oid = to_regclass(name)
WHERE relkind IN ('r', 'p') AND has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE') GROUP BY oid ORDER BY min(place);

-- name: blocker
-- The oldest other transaction that has a lock on one of these tables. A role sees little of another role's session.
SELECT pid, relation::regclass::text AS table, backend_type = 'autovacuum worker' AS is_vacuum, nullif(application_name, '') AS application
FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
WHERE granted AND pid <> pg_backend_pid() AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND relation = ANY (ARRAY(SELECT coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = to_regclass(name)), to_regclass(name))
                            FROM unnest(%(names)s::text[]) AS name))
ORDER BY virtualtransaction = ANY (%(earlier)s::text[]) DESC, xact_start, pid LIMIT 1;

-- name: transactions
SELECT ARRAY(SELECT virtualtransaction FROM pg_locks WHERE locktype = 'virtualxid' AND granted);

-- name: present_settings
SELECT name, current_setting(name, true) AS value FROM unnest(%(names)s::text[]) AS name
WHERE current_setting(name, true) IS NOT NULL OR name LIKE '%.%';

-- name: meaning_of_names
-- What decides the meaning of a statement that has no transaction in which to set it.
SELECT concat_ws(', ', current_schemas(false), current_setting('timezone'), current_setting('datestyle'));

-- name: leaves
SELECT format('%s.%I', relnamespace::regnamespace, relname) AS name FROM pg_class c
WHERE relkind IN ('r', 'm') AND (oid = %(table)s OR oid IN (SELECT relid FROM pg_partition_tree(%(table)s::oid))) ORDER BY oid;

-- name: index_state
SELECT indisvalid AS is_valid, relispartition AS is_attached
FROM pg_class c LEFT JOIN pg_index ON indexrelid = c.oid WHERE c.oid = to_regclass(%(name)s);

-- name: constraint_state
SELECT convalidated AS is_valid FROM pg_constraint WHERE conrelid = %(table)s AND conname = %(name)s;

-- name: is_not_null
SELECT attnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND NOT convalidated
                                  AND conkey = ARRAY[attnum])
FROM pg_attribute WHERE attrelid = %(table)s AND attname = %(column)s;

-- name: of_copy
-- The index that a statement has made on a copy of a table, from USING on, and the name that it or a constraint has got.
SELECT coalesce((SELECT conname FROM pg_constraint WHERE conrelid = copy AND contype IN ('c', 'f') LIMIT 1), i.relname)::text AS name,
       substring(substr(pg_get_indexdef(indexrelid), length('CREATE INDEX ' || quote_ident(i.relname) || ' ON ' || quote_ident(t.relname))) FROM ' USING .*') AS definition,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = copy AND attnum = ANY (indkey[0:indnkeyatts - 1])) AS columns,
       (SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = copy AND contype = 'c') AS check,
       (SELECT concat(CASE WHEN condeferrable THEN ' DEFERRABLE' END, CASE WHEN condeferred THEN ' INITIALLY DEFERRED' END)
        FROM pg_constraint WHERE conrelid = copy AND contype IN ('p', 'u')) AS timing
FROM to_regclass(%(copy)s) AS copy JOIN pg_class t ON t.oid = copy
LEFT JOIN pg_index ON indrelid = copy LEFT JOIN pg_class i ON i.oid = indexrelid;

-- name: is_name_taken
SELECT %(is_index)s AND EXISTS (SELECT FROM pg_class WHERE relname = %(name)s AND relnamespace = t.relnamespace)
       OR %(is_constraint)s AND EXISTS (SELECT FROM pg_constraint WHERE conname = %(name)s AND connamespace = t.relnamespace)
FROM pg_class t WHERE oid = %(table)s;

-- name: copies_of_constraint
-- From PostgreSQL 18, a key that refers to a partitioned table has copies that are named after it.
SELECT conname::text AS name FROM pg_constraint WHERE conrelid = %(table)s AND starts_with(conname, %(name)s || '_');

-- name: violation
-- The condition that a row `t` breaks a check or a foreign key.
SELECT CASE contype WHEN 'c' THEN format('NOT (%s)', pg_get_expr(conbin, conrelid))
                    WHEN 'n' THEN format('num_nulls(%s) > 0', own)
                    ELSE format('num_nulls(%s) %s AND NOT EXISTS (SELECT FROM %s p WHERE (%s) = (%1$s))', own,
                                CASE confmatchtype WHEN 'f' THEN '< ' || cardinality(conkey) ELSE '= 0' END, confrelid::regclass, other) END,
       coalesce(names, '{}') AS columns,
       CASE WHEN connoinherit AND conparentid = 0 AND (SELECT relkind FROM pg_class WHERE oid = conrelid) = 'r' THEN 'ONLY' ELSE '' END AS only
FROM pg_constraint k, LATERAL (
    SELECT string_agg('t.' || quote_ident(c.attname), ', ' ORDER BY place) AS own, array_agg(c.attname::text ORDER BY place) AS names,
           string_agg('p.' || quote_ident(p.attname), ', ' ORDER BY place) AS other
    FROM unnest(conkey, confkey) WITH ORDINALITY AS pairs (own, other, place)
    JOIN pg_attribute c ON (c.attrelid, c.attnum) = (conrelid, own) LEFT JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, other)
) AS columns
WHERE conrelid = %(table)s AND conname = %(name)s;

-- name: index_keys
SELECT ARRAY(SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, indnkeyatts) AS n) AS keys,
       coalesce(pg_get_expr(indpred, indrelid), 'true') AS predicate,
       coalesce((to_jsonb(i) ->> 'indnullsnotdistinct')::boolean, false) AS nulls_are_equal
FROM pg_index i WHERE indexrelid = to_regclass(%(name)s);

-- name: columns
SELECT attname::text AS name, format_type(atttypid, atttypmod) AS type, attgenerated <> '' AS is_generated,
       coalesce(pg_get_expr(adbin, adrelid), pg_get_expr(typdefaultbin, 0), 'NULL') AS expression,
       ARRAY(SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint WHERE conrelid = attrelid AND contype = 'c' AND attnum = ANY (conkey)
             UNION ALL SELECT format('num_nulls(%I) = 0', attname) WHERE attnotnull) AS conditions
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped ORDER BY attnum;

-- name: with_heirs
-- A table and its inheritance children, which unlike partitions get no copy of its triggers.
WITH RECURSIVE family (oid) AS (SELECT %(table)s::oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = oid)
SELECT format('%s.%I', relnamespace::regnamespace, relname) AS name FROM family JOIN pg_class USING (oid)
WHERE oid = %(table)s OR NOT relispartition;

-- name: last_trigger
-- The greatest name among the user's triggers that fire before a row of these tables is written, or else a tilde.
SELECT greatest('~', max(tgname::text COLLATE "C")) FROM pg_trigger
WHERE tgrelid = ANY (%(tables)s::oid[]) AND tgtype & 3 = 3 AND tgname !~ '~bgops_';

-- name: fillers_that_failed
SELECT ARRAY(SELECT DISTINCT filler FROM bgops.unfilled WHERE operation_id = %(id)s);

-- name: silenced_by_another
SELECT min(operation_id) FROM bgops.leftovers
WHERE relation = ANY (%(tables)s::oid[]) AND operation_id <> %(id)s AND strpos(removal, 'bgops.silent') > 0;

-- name: take_unfilled
WITH taken AS (DELETE FROM bgops.unfilled WHERE operation_id = %(id)s AND filler = %(filler)s RETURNING key)
SELECT DISTINCT key FROM taken;

-- name: triggers_to_silence
-- The user's triggers on a table and its partitions that are not silenced yet, and SQL that gives each its comment and state.
SELECT tgname::text AS name, tgrelid::bigint AS table, tgrelid::regclass::text AS label, pg_get_triggerdef(t.oid) AS definition,
       concat_ws('; ', format('COMMENT ON TRIGGER %I ON %s IS %L', tgname, tgrelid::regclass, obj_description(t.oid, 'pg_trigger')), (
           SELECT string_agg(format('ALTER TABLE ONLY %s %s TRIGGER %I', tgrelid::regclass, CASE tgenabled
               WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE REPLICA' END, tgname), '; ')
           FROM pg_trigger copy WHERE tgname = t.tgname AND tgrelid = ANY (%(tables)s::oid[]) AND tgenabled <> 'O'
           AND (oid = t.oid OR tgparentid <> 0))) AS state
FROM pg_trigger t
WHERE tgrelid = ANY (%(tables)s::oid[]) AND NOT tgisinternal AND tgparentid = 0 AND tgname = coalesce(%(name)s, tgname)
  AND tgname !~ '~bgops_' AND strpos(pg_get_triggerdef(t.oid), %(marker)s) = 0
ORDER BY t.oid;

-- name: add_leftover
INSERT INTO bgops.leftovers (operation_id, tag, name, relation, removal)
VALUES (%(id)s, %(tag)s, %(name)s, %(table)s::oid, %(removal)s) ON CONFLICT DO NOTHING;

-- name: leftovers
-- The latest first. One whose table is gone has gone with it, unless its removal does not name the table.
SELECT relation::text AS table,
       CASE WHEN strpos(removal, '%1$s') = 0 OR EXISTS (SELECT FROM pg_class WHERE oid = relation) THEN format(removal, relation) END AS removal
FROM bgops.leftovers WHERE operation_id = %(id)s AND starts_with(tag || ' ', coalesce(%(tag)s || ' ', '')) ORDER BY added_at DESC;

-- name: forget_leftovers
DELETE FROM bgops.leftovers WHERE operation_id = %(id)s AND starts_with(tag || ' ', coalesce(%(tag)s || ' ', ''));
DELETE FROM bgops.unfilled WHERE operation_id = %(id)s AND %(tag)s::text IS NULL;

-- name: with_leftovers
SELECT ARRAY(SELECT DISTINCT operation_id FROM bgops.leftovers);

-- name: abandoned
-- The operations that have ended, and that no slot is still working for.
SELECT ARRAY(SELECT DISTINCT operation_id FROM bgops.leftovers l
             WHERE NOT EXISTS (SELECT FROM bgops.background_operation_workers WHERE id = l.operation_id AND finished_at IS NULL)
               AND NOT EXISTS (SELECT FROM bgops.slots WHERE operation_id = l.operation_id AND expires_at > now()));

-- name: search_path
SELECT current_schemas(false)::text[];

-- name: is_in_a_family
SELECT EXISTS (SELECT FROM pg_inherits WHERE %(table)s::oid IN (inhrelid, inhparent));

-- name: scans
SELECT pg_stat_get_xact_numscans(to_regclass(%(name)s));

-- name: twin_on_copy
-- The copy's index that stands for this one of the table.
SELECT indexrelid::regclass::text AS index, (SELECT quote_ident(conname) FROM pg_constraint WHERE conindid = indexrelid) AS constraint
FROM pg_index WHERE indrelid = to_regclass(%(copy)s)
  AND substring(pg_get_indexdef(indexrelid) FROM ' USING .*') = substring(pg_get_indexdef(%(index)s) FROM ' USING .*');

-- name: dropped
-- What a statement is about to drop: the tables that it involves, and whether it acts on their writes. A function does if
-- another of its name would then be called instead.
SELECT contype::text AS type, ARRAY[conrelid, confrelid]::bigint[] AS tables, true AS acts,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)) AS columns,
       CASE WHEN contype <> 'f' THEN nullif(conindid, 0)::bigint END AS index,
       concat(pg_get_constraintdef(oid), ' ', nullif(conindid, 0)::regclass) AS definition
FROM pg_constraint WHERE %(kind)s = 'constraint' AND conrelid = %(table)s AND conname = %(name)s
UNION ALL
SELECT 'i', ARRAY[indrelid::bigint], indisunique,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey)),
       indexrelid::bigint, pg_get_indexdef(indexrelid)
FROM pg_index WHERE %(kind)s = 'index' AND indexrelid = to_regclass(%(full_name)s)
UNION ALL
SELECT '', ARRAY(SELECT DISTINCT refobjid::bigint FROM pg_depend
                 WHERE (classid, objid, refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)),
       false, '{}', NULL, pg_get_viewdef(ev_class)
FROM pg_rewrite r WHERE %(kind)s = 'view' AND ev_class = to_regclass(%(full_name)s) AND rulename = '_RETURN'
UNION ALL
SELECT '', '{}', count(*) > 1, '{}', NULL, string_agg(concat(pg_get_function_arguments(oid), ' ', pg_get_function_result(oid)), ' ')
FROM pg_proc WHERE %(kind)s = 'function' AND proname = %(name)s AND pronamespace = coalesce(
    to_regnamespace(quote_ident(%(schema)s)), CASE WHEN pg_function_is_visible(oid) THEN pronamespace END) HAVING count(*) > 0
UNION ALL
SELECT '', ARRAY[%(table)s::bigint], true, '{}', NULL, definition FROM (
    SELECT 'trigger', tgrelid, tgname, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = %(table)s
    UNION ALL
    SELECT 'policy', polrelid, polname, concat(pg_get_expr(polqual, polrelid), ' ', pg_get_expr(polwithcheck, polrelid))
    FROM pg_policy WHERE polrelid = %(table)s
    UNION ALL
    SELECT 'rule', ev_class, rulename, pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = %(table)s
) AS found (kind, relation, name, definition) WHERE kind = %(kind)s AND name = %(name)s;

-- name: written_with
-- These tables, their parents and children, and those that deleting from them changes.
WITH RECURSIVE reached (oid) AS (
    SELECT unnest(%(tables)s::oid[])
    UNION
    SELECT next.oid FROM reached, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = reached.oid
        UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = reached.oid
        UNION ALL SELECT conrelid FROM pg_constraint WHERE %(deletes)s AND confrelid = reached.oid AND confdeltype IN ('c', 'n', 'd')
    ) AS next (oid)
)
SELECT oid::bigint, relname::text AS name FROM reached JOIN pg_class USING (oid);

-- name: type_default
SELECT (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = to_regtype(%(name)s));

-- name: unfinished_file
-- An operation that has yet to change the schema, so that a later file may need what it makes.
SELECT min(id) FROM bgops.background_operation_workers
WHERE finished_at IS NULL AND id <> %(own)s AND to_regclass('bgops.steps') = ANY (writes);

-- name: make_room
-- For so many more steps after this one. Numbers are unique at every moment, so they go by way of negative ones.
UPDATE bgops.steps SET number = -number - %(more)s WHERE operation_id = %(id)s AND number > %(step)s;
UPDATE bgops.steps SET number = -number WHERE operation_id = %(id)s AND number < 0;
DELETE FROM bgops.steps WHERE operation_id = %(id)s AND number = %(step)s;
UPDATE bgops.background_operation_workers SET step_count = step_count + %(more)s WHERE id = %(id)s AND partition = %(partition)s;
