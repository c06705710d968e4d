-- What bgops asks of PostgreSQL's catalog about the user's tables.

-- name: settings
-- The search path is resolved, because "$user" would mean another schema to another role.
SELECT name, current_setting(name) AS value FROM unnest(%(names)s::text[]) AS name
UNION ALL
SELECT 'search_path', coalesce(string_agg(quote_ident(schema), ', ' ORDER BY place), '')
FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (schema, place)
WHERE schema !~ '^pg_temp_';

-- name: setting
SELECT coalesce((SELECT reset_val FROM pg_settings WHERE name = %(name)s AND %(is_overridden)s), current_setting(%(name)s, true));

-- name: exists
SELECT to_regclass(%(name)s) IS NOT NULL;

-- name: legacy_strings
-- Whether psql, connected like this, would take a backslash in a plain string for an escape.
SELECT reset_val = 'off' FROM pg_settings WHERE name = 'standard_conforming_strings';

-- name: table
-- The relation that a name means on the search path.
SELECT c.oid::bigint, n.nspname::text AS schema, c.relname::text AS name, c.oid::regclass::text AS label,
       c.relkind::text AS kind, c.relpersistence = 't' AS temporary,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = to_regclass(%(name)s);

-- name: reach
-- The relations whose rows a name stands for: itself, its partitions and children, and what views read.
WITH RECURSIVE reached (oid, with_children) AS (
    SELECT %(table)s::oid, NOT %(only)s
    UNION
    SELECT next.oid, true
    FROM reached, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = reached.oid AND reached.with_children
        UNION ALL
        SELECT d.refobjid
        FROM pg_rewrite r
        JOIN pg_class v ON v.oid = r.ev_class AND v.relkind = 'v'
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
        WHERE r.ev_class = reached.oid AND d.refclassid = 'pg_class'::regclass
    ) AS next (oid)
)
SELECT array_agg(DISTINCT oid::bigint) FROM reached;

-- name: indexes
-- The valid B-tree indexes of a table, cut off at the first expression. A partial index counts only if it
-- leaves out nothing but NULL keys. An inheritance child may repeat a key, or allow NULL in it.
WITH RECURSIVE family (oid) AS (
    SELECT %(table)s::oid
    UNION
    SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid WHERE NOT %(only)s
), nullable AS (
    SELECT DISTINCT a.attname
    FROM family JOIN pg_attribute a ON a.attrelid = family.oid AND a.attnum > 0
    WHERE NOT a.attnotnull OR EXISTS (
        SELECT FROM pg_constraint
        WHERE conrelid = a.attrelid AND contype = 'n' AND NOT convalidated AND conkey = ARRAY[a.attnum]
    )
), base_types (attnum, type, is_domain) AS (
    SELECT attnum, atttypid, false FROM pg_attribute WHERE attrelid = %(table)s AND attnum > 0
    UNION ALL
    SELECT attnum, typbasetype, true FROM base_types JOIN pg_type t ON t.oid = type AND typtype = 'd'
)
SELECT i.indexrelid::regclass::text AS name, i.indisprimary AS primary,
       i.indisunique AND count(*) = i.indnkeyatts AS unique,
       jsonb_agg(jsonb_build_object(
           'name', a.attname,
           -- Bounds are bigints so that they still fit when the column is widened.
           'type', CASE WHEN t.typname IN ('int2', 'int4') AND t.typnamespace = 'pg_catalog'::regnamespace
                        THEN 'int8'
                        WHEN t.typnamespace = 'pg_catalog'::regnamespace
                        THEN regexp_replace(quote_ident(t.typname), '^"(timestamp|numeric|varchar)"$', '\1')
                        ELSE format('%s.%I', t.typnamespace::regnamespace, t.typname) END,
           'is_domain', b.is_domain AND t.typtype = 'e',
           'nullable', a.attname IN (SELECT attname FROM nullable),
           'collation', (SELECT format('%s.%I', collnamespace::regnamespace, collname)
                         FROM pg_collation WHERE oid = i.indcollation[place]),
           'own_collation', i.indcollation[place] IN (0, a.attcollation),
           'operators', ARRAY(
               SELECT CASE WHEN o.oprnamespace = 'pg_catalog'::regnamespace THEN o.oprname::text
                           ELSE format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname) END
               FROM pg_amop JOIN pg_operator o ON o.oid = amopopr
               WHERE amopfamily = class.opcfamily
                 AND amoplefttype = class.opcintype AND amoprighttype = class.opcintype
               ORDER BY amopstrategy),
           'default_order', class.opcdefault,
           'descending', i.indoption[place] & 1 <> 0,
           'nulls_first', i.indoption[place] & 2 <> 0
       ) ORDER BY place) AS columns
FROM pg_index i
CROSS JOIN generate_series(0, i.indnkeyatts - 1) AS place
JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[place]
JOIN base_types b ON b.attnum = a.attnum
JOIN pg_type t ON t.oid = b.type AND t.typtype <> 'd'
JOIN pg_opclass class ON class.oid = i.indclass[place]
JOIN pg_am ON pg_am.oid = class.opcmethod AND amname = 'btree'
WHERE i.indrelid = %(table)s AND i.indisvalid
  AND 0 <> ALL ((i.indkey::int2[])[0:place])
  AND (i.indpred IS NULL OR pg_get_expr(i.indpred, i.indrelid) = (
      SELECT format('(%I IS NOT NULL)', attname) FROM pg_attribute
      WHERE attrelid = i.indrelid AND attnum = i.indkey[0]))
GROUP BY i.indexrelid, i.indisprimary, i.indisunique, i.indnkeyatts
ORDER BY 1;

-- name: column_names
-- The query's columns, without running it.
SELECT ARRAY(SELECT json_object_keys(row_to_json(padded)))
FROM (SELECT q.* FROM (SELECT) AS one LEFT JOIN (SELECT * FROM (%(query)s) AS q LIMIT 0) AS q ON true) AS padded;

-- name: column_types
SELECT attname::text AS name, format_type(atttypid, -1) AS type
FROM pg_attribute WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped;

-- name: types
-- The names have no length, as a cast must never cut a value.
SELECT format_type(t.oid, -1) AS name, typcollation <> 0 AS is_collatable, typtype = 'p' AS is_pseudo
FROM unnest(%(types)s::oid[]) WITH ORDINALITY AS given (oid, place) JOIN pg_type t USING (oid) ORDER BY place;

-- name: columns_alike
-- The columns of other tables that have the same type and collation as this one.
SELECT other.attrelid::bigint AS table, other.attname::text AS name
FROM pg_attribute own JOIN pg_attribute other USING (atttypid, attcollation)
WHERE own.attrelid = %(table)s AND own.attname = %(name)s AND other.attrelid = ANY (%(others)s::oid[]);

-- name: indexed_columns
SELECT ARRAY(SELECT DISTINCT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
             WHERE indrelid = ANY (%(tables)s::oid[]));

-- name: partition_columns
-- The columns that decide which partition a row is in, at any level. Each depends on its own table.
SELECT attname::text AS name, min(format_type(atttypid, -1)) AS type,
       NOT bool_and(attnotnull AND NOT EXISTS (
           SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND NOT convalidated AND conkey[1] = attnum)) AS nullable
FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (objid, objsubid)
WHERE classid = 'pg_class'::regclass AND refclassid = classid AND objid = ANY (%(tables)s::oid[]) AND refobjid = objid
  AND refobjsubid = 0 AND deptype = 'i'
GROUP BY attname ORDER BY attname;

-- name: keys_of_every_partition
-- The lists of columns that are unique and not NULL in every partition, each with one such partition.
WITH leaves AS (SELECT oid FROM pg_class WHERE oid = ANY (%(tables)s::oid[]) AND relkind <> 'p')
SELECT names, min(indrelid)::regclass::text AS example
FROM pg_index, LATERAL (
    SELECT array_agg(attname::text ORDER BY place) AS names, bool_and(attnotnull) AS not_null
    FROM generate_series(0, indnkeyatts - 1) AS place JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[place]
) AS key
WHERE indrelid IN (TABLE leaves) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL AND not_null
  AND NOT EXISTS (SELECT FROM pg_constraint
                  WHERE conrelid = indrelid AND contype = 'n' AND NOT convalidated AND conkey[1] = ANY (indkey))
GROUP BY names HAVING count(DISTINCT indrelid) = (SELECT count(*) FROM leaves) ORDER BY cardinality(names), names;

-- name: family_extent
-- Where a table was never analyzed, its rows are guessed from its size.
SELECT coalesce(sum(CASE WHEN reltuples > 0 THEN reltuples ELSE pg_relation_size(oid) / 100 END), 0)::bigint AS rows,
       coalesce(sum(pg_relation_size(oid)), 0)::bigint AS bytes,
       coalesce(sum(pg_relation_size(oid) + pg_indexes_size(oid)), 0)::bigint AS total_bytes,
       pg_size_bytes(current_setting('shared_buffers')) AS cache_bytes
FROM pg_class WHERE oid = ANY (%(tables)s::oid[]) AND relkind IN ('r', 'm');

-- name: correlation
-- How closely the order of a column follows the order in which the rows are stored, from -1 to 1.
SELECT min(correlation)::float8 FROM pg_stats WHERE schemaname = %(schema)s AND tablename = %(table)s AND attname = %(name)s;

-- name: foreign_table
SELECT min(oid::regclass::text) FROM pg_class WHERE oid = ANY (%(tables)s::oid[]) AND relkind = 'f';

-- name: writers
-- The other transactions that have written to a table, or to its partitions and children, and are still open.
SELECT DISTINCT coalesce('process ' || pid, 'a prepared transaction') AS name,
       CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END AS transaction
FROM pg_locks
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND relation = ANY (%(tables)s::oid[])
  AND mode = 'RowExclusiveLock' AND granted AND pid IS DISTINCT FROM pg_backend_pid();

-- name: generates_values
-- Whether a row that is inserted without these columns gets a value that depends on the order of insertion.
SELECT EXISTS (
    SELECT FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
    WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped AND attname <> ALL (%(given)s::name[])
      AND (attidentity <> '' OR pg_get_expr(adbin, adrelid) ~ '\m(nextval|clock_timestamp|uuidv7)\('));

-- name: has_heirs
-- Whether a table has inheritance children. No index is unique across them.
SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhparent
               WHERE inhparent = %(table)s AND c.relkind = 'r');

-- name: functions
-- Functions are looked up by name alone. If any overload is an aggregate or volatile, the name is treated as
-- such.
SELECT proname::text AS name, bool_or(prokind IN ('a', 'w')) AS aggregate, bool_or(provolatile = 'v') AS volatile,
       bool_or(proretset) AS returns_set, bool_and(pronamespace = 'pg_catalog'::regnamespace) AS built_in
FROM pg_proc WHERE proname = ANY (%(functions)s::name[]) GROUP BY proname
UNION ALL
SELECT DISTINCT oprname::text, false, true, false, false
FROM pg_operator JOIN pg_proc p ON p.oid = oprcode
WHERE oprname = ANY (%(operators)s::name[]) AND provolatile = 'v';

-- name: generated_columns
-- Each generated column of a table, with the columns that it is computed from.
SELECT a.attname::text AS name, array_agg(source.attname::text) AS sources
FROM pg_attribute a
JOIN pg_attrdef def ON def.adrelid = a.attrelid AND def.adnum = a.attnum
JOIN pg_depend d ON d.refclassid = 'pg_class'::regclass AND d.refobjid = a.attrelid
    AND (d.classid, d.objid, d.objsubid) IN (('pg_attrdef'::regclass, def.oid, 0),
                                             ('pg_class'::regclass, a.attrelid, a.attnum))
JOIN pg_attribute source ON source.attrelid = a.attrelid AND source.attnum = d.refobjsubid
WHERE a.attrelid = %(table)s AND a.attgenerated <> '' AND source.attnum <> a.attnum
GROUP BY a.attname;

-- name: references
-- The foreign keys that refer to any of these tables. A partition's copy of a key has its root's name.
SELECT c.conname::text AS name, c.confrelid::bigint AS parent, c.conrelid::bigint AS child, c.conrelid::regclass::text AS child_label,
       c.conparentid <> 0 AS inherited, c.confdeltype::text AS on_delete, c.confupdtype::text AS on_update,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.conrelid AND attnum = ANY (c.conkey)) AS columns,
       -- From PostgreSQL 15, ON DELETE SET NULL can name the columns that it clears.
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.conrelid AND to_jsonb(attnum) <@ coalesce(
                 nullif(to_jsonb(c) -> 'confdelsetcols', 'null'), to_jsonb(c.conkey))) AS cleared,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.confrelid AND attnum = ANY (c.confkey)) AS referenced,
       EXISTS (SELECT FROM pg_index
               WHERE indrelid = c.conrelid AND indisvalid AND indkey[0] = ANY (c.conkey)) AS indexed
FROM pg_constraint c
WHERE c.contype = 'f' AND to_jsonb(c) ->> 'conenforced' IS DISTINCT FROM 'false' AND c.confrelid = ANY (%(tables)s::oid[])
ORDER BY c.conparentid, c.conname;

-- name: surprises
-- What can make a write to these tables fail.
SELECT 'not valid' AS kind, conname::text AS name FROM pg_constraint
WHERE conrelid = ANY (%(tables)s::oid[]) AND contype IN ('c', 'n') AND NOT convalidated AND %(verb)s <> 'DELETE'
  AND to_jsonb(pg_constraint) ->> 'conenforced' IS DISTINCT FROM 'false'
UNION
SELECT 'no replica identity', p.pubname::text
FROM pg_publication p
JOIN pg_publication_tables t USING (pubname)
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
WHERE c.oid = ANY (%(tables)s::oid[]) AND c.relreplident <> 'f'
  AND CASE %(verb)s WHEN 'INSERT' THEN false WHEN 'DELETE' THEN p.pubdelete ELSE p.pubupdate END
  AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid
                  AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
ORDER BY 1, 2;

-- name: size
-- The rows in these tables, by their statistics.
SELECT coalesce(sum(greatest(reltuples, pg_stat_get_live_tuples(oid))), 0)::bigint
FROM pg_class WHERE oid = ANY (%(tables)s::oid[]) AND relkind IN ('r', 'm');

-- name: rows_fetched
-- This backend's running count of the rows that it has read from these tables through an index.
SELECT sum(pg_stat_get_xact_tuples_fetched(oid))::bigint AS rows
FROM (SELECT unnest(%(tables)s::oid[])
      UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = ANY (%(tables)s::oid[])) AS relations (oid);

-- name: page_reads
-- This backend's running count of the pages that it did not find in shared_buffers, and the most such reads that
-- the same relations can need. There is no limit if they do not fit.
SELECT coalesce(sum(pg_stat_get_xact_blocks_fetched(oid) - pg_stat_get_xact_blocks_hit(oid)), 0)::float8 AS pages,
       CASE WHEN sum(relpages) * 8192 < pg_size_bytes(current_setting('shared_buffers')) THEN sum(relpages)::float8
            ELSE 'Infinity' END AS most
FROM pg_class WHERE oid >= 16384 AND pg_stat_get_xact_blocks_fetched(oid) > 0;

-- name: rows_written
-- This backend's running counts of the rows that it has written to each table, with its partitions and children.
WITH RECURSIVE family (label, oid) AS (
    SELECT key, to_regclass(value)::oid FROM jsonb_each_text(%(tables)s::jsonb)
    UNION ALL
    SELECT label, inhrelid FROM family, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = family.oid OFFSET 0) AS i
)
SELECT label, ARRAY[coalesce(sum(pg_stat_get_xact_tuples_inserted(oid)), 0), coalesce(sum(pg_stat_get_xact_tuples_updated(oid)), 0),
                    coalesce(sum(pg_stat_get_xact_tuples_deleted(oid)), 0)]::bigint[] AS counts
FROM family GROUP BY label;

-- name: schemas
SELECT ARRAY(SELECT nspname::text FROM pg_namespace
             WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'bgops') ORDER BY nspname);

-- name: extent
-- How large one table is. Its pages are known even if it was never analyzed.
SELECT oid::regclass::text AS label, reltuples::bigint AS rows,
       pg_relation_size(oid) / current_setting('block_size')::int AS pages
FROM pg_class WHERE oid = format('%I.%I', %(schema)s::text, %(name)s::text)::regclass;

-- name: label
SELECT %(table)s::oid::regclass::text;

-- name: begin_session
-- Sets the session's name and role only on a direct connection. Behind a pooler, the next client would inherit them.
SELECT true, CASE WHEN current_setting('application_name') = '' THEN set_config('application_name', 'bgops', false) END AS name,
       CASE WHEN %(role)s::text IS NOT NULL THEN set_config('role', %(role)s, false) END AS role
WHERE pg_backend_pid() = %(pid)s;

-- name: topmost
-- Those of the tables that are no partition or child of another among them.
SELECT format('%s.%I', relnamespace::regnamespace, relname) AS full_name, c.oid::regclass::text AS label, c.oid::bigint
FROM pg_class c
WHERE oid = ANY (%(tables)s::oid[])
  AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid AND inhparent = ANY (%(tables)s::oid[]));

-- name: prints_exactly
SELECT current_setting('datestyle') ~ '^ISO' AND current_setting('extra_float_digits')::int > 0;

-- name: is_schema_dropped
SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = %(schema)s) AND NOT EXISTS (
    SELECT FROM pg_class JOIN unnest(%(oids)s::oid[], %(names)s::name[]) AS earlier (oid, name) USING (oid)
    WHERE name IN (relname, ''));

-- name: are_related
-- Whether two lists have a table in common, or a foreign key leads from one to the other.
SELECT %(tables)s::oid[] && %(others)s::oid[] OR EXISTS (
    SELECT FROM pg_constraint
    WHERE contype = 'f' AND ARRAY[conrelid, confrelid] && %(tables)s::oid[] AND ARRAY[conrelid, confrelid] && %(others)s::oid[]);

-- name: filter_time
-- The time that an operation's filters have, which is this transaction's until one is stored. JSON prints it in ISO form.
SELECT to_json(moment) #>> '{}' AS now, to_json(moment::date) #>> '{}' AS today,
       to_json(moment::date + 1) #>> '{}' AS tomorrow, to_json(moment::date - 1) #>> '{}' AS yesterday
FROM coalesce(nullif(current_setting('bgops.filter_time', true), '')::timestamptz, now()) AS moment;

-- name: has_time_column
SELECT EXISTS (SELECT FROM unnest(%(tables)s::text[]) AS name JOIN pg_attribute ON attrelid = to_regclass(name)
               JOIN pg_type t ON t.oid = atttypid WHERE attname = ANY (%(names)s::name[]) AND typcategory = 'D');

-- name: triggers
-- The user's triggers and rules on these tables. In tgtype, 1 is for each row and 2 is BEFORE. A function in C has only
-- its arguments to show.
SELECT DISTINCT ON (name, root) kind, name, "table", is_before_row, is_deferred, verbs, language, arguments, source FROM (
    SELECT 'trigger' AS kind, tgname::text AS name, coalesce(pg_partition_root(tgrelid), tgrelid)::oid::bigint AS root,
           tgrelid::regclass::text AS table, tgtype & 3 = 3 AS is_before_row, tgdeferrable AND tginitdeferred AS is_deferred,
           array_remove(ARRAY[CASE WHEN tgtype & 4 <> 0 THEN 'INSERT' END, CASE WHEN tgtype & 16 <> 0 THEN 'UPDATE' END,
                              CASE WHEN tgtype & 8 <> 0 THEN 'DELETE' END], NULL) AS verbs,
           lanname::text AS language, replace(encode(tgargs, 'escape'), '\000', ' ') AS arguments,
           CASE WHEN lanname IN ('c', 'internal') THEN '' ELSE prosrc END AS source
    FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid JOIN pg_language l ON l.oid = prolang
    WHERE tgrelid = ANY (%(tables)s::oid[]) AND NOT tgisinternal AND tgenabled <> 'D' AND tgname !~ '~bgops_'
      AND NOT (current_setting('bgops.silent', true) IS NOT DISTINCT FROM 'on' AND strpos(pg_get_triggerdef(t.oid), '''bgops.silent''') > 0)
    UNION ALL
    SELECT 'rule', rulename, coalesce(pg_partition_root(ev_class), ev_class)::oid::bigint, ev_class::regclass::text, false, false,
           ARRAY[CASE ev_type WHEN '2' THEN 'UPDATE' WHEN '3' THEN 'INSERT' ELSE 'DELETE' END], 'sql', '', pg_get_ruledef(oid)
    FROM pg_rewrite WHERE ev_class = ANY (%(tables)s::oid[]) AND ev_type <> '1' AND ev_enabled <> 'D'
) AS found ORDER BY name, root, length("table");

-- name: sources
-- The text of the user's functions and views that have these names, in any schema, and of the triggers on such tables.
SELECT DISTINCT CASE WHEN lanname IN ('c', 'internal') OR pronamespace = 'pg_catalog'::regnamespace THEN ''
                     ELSE concat(prosrc, pg_get_function_sqlbody(p.oid)) END AS source, provolatile = 'v' AS is_volatile
FROM pg_proc p JOIN pg_language l ON l.oid = prolang
WHERE proname = ANY (%(called)s::name[]) OR p.oid = ANY (ARRAY(
    SELECT tgfoid FROM pg_class c JOIN pg_trigger ON tgrelid = c.oid
    WHERE relname = ANY (%(written)s::name[]) AND NOT tgisinternal))
UNION
SELECT pg_get_viewdef(oid), false FROM pg_class WHERE relname = ANY (%(words)s::name[]) AND relkind = 'v'
  AND relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace);

-- name: lineage
-- Each table with the one that it is a partition of, or else itself, and with its own name and those of its parents.
SELECT oid::bigint, coalesce(pg_partition_root(oid), oid)::oid::bigint AS root,
       ARRAY(WITH RECURSIVE up (id) AS (SELECT c.oid UNION SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = id)
             SELECT (SELECT relname::text FROM pg_class WHERE oid = id) FROM up) AS names
FROM pg_class c WHERE oid = ANY (%(tables)s::oid[]);

-- name: exclusive_indexes
-- The unique and exclusion indexes of a table. Each has its expressions as SQL, and the operators by which two rows clash.
SELECT indexrelid::regclass::text AS name, (SELECT relname::text FROM pg_class WHERE oid = indexrelid) AS relname,
       NOT indimmediate AS is_deferrable, coalesce(pg_get_expr(indpred, indrelid), 'true') AS predicate,
       coalesce((to_jsonb(i) ->> 'indnullsnotdistinct')::boolean, false) AS nulls_are_equal,
       ARRAY(SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, indnkeyatts) AS n) AS expressions,
       ARRAY(SELECT coalesce((SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                              FROM pg_constraint JOIN pg_operator o ON o.oid = conexclop[n]
                              WHERE conrelid = indrelid AND conindid = indexrelid), '=')
             FROM generate_series(1, indnkeyatts) AS n) AS operators,
       ARRAY(SELECT (SELECT attname::text FROM pg_attribute WHERE (attrelid, attnum) = (indrelid, indkey[n - 1]))
             FROM generate_series(1, indnkeyatts) AS n) AS columns
FROM pg_index i WHERE indrelid = %(table)s AND (indisunique OR indisexclusion) AND indisready ORDER BY 1;

-- name: list_partition_columns
SELECT ARRAY(SELECT DISTINCT attname::text FROM pg_partitioned_table JOIN pg_attribute ON (attrelid, attnum) = (partrelid, partattrs[0])
             WHERE partrelid = ANY (%(tables)s::oid[]) AND partstrat = 'l');

-- name: tables_named
-- The tables that source text with these words may name.
SELECT ARRAY(SELECT c.oid::bigint FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             WHERE relname = ANY (%(words)s::name[]) AND relkind IN ('r', 'p') AND nspname NOT IN ('pg_catalog', 'bgops')
               AND (pg_table_is_visible(c.oid) OR nspname = ANY (%(words)s::name[])));

-- name: functions_like_columns
-- Those of the names that are no column of a table, but a function of its row.
SELECT alias, proname::text AS name FROM unnest(%(tables)s::text[], %(aliases)s::text[]) AS given (name, alias)
JOIN pg_class c ON c.oid = to_regclass(name) JOIN pg_proc p ON proname = ANY (%(names)s::name[]) AND proargtypes[0] = reltype
WHERE pg_function_is_visible(p.oid) AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = proname);

-- name: stable_defaults
-- The columns whose default calls a STABLE function of the user's.
SELECT DISTINCT attname::text AS name, pg_get_expr(adbin, adrelid) AS expression
FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
JOIN pg_depend ON (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_proc'::regclass)
JOIN pg_proc p ON p.oid = refobjid WHERE adrelid = %(table)s AND provolatile = 's';
