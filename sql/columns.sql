-- Changing a column's type. `tables` and `columns` are lists of the same length, which name one column in each place.

-- name: obstacles
-- What a spare column cannot take over. Each has the names under which a file could drop it first.
SELECT CASE WHEN r.rulename = '_RETURN' THEN pg_describe_object('pg_class'::regclass, r.ev_class, 0)
            ELSE pg_describe_object(classid, objid, objsubid) END AS description,
       array_remove((pg_identify_object_as_address(classid, objid, objsubid)).object_names, t.relname::text) AS names,
       format('%s.%I', attrelid::regclass, attname) AS column
FROM unnest(%(tables)s::text[], %(columns)s::text[]) WITH ORDINALITY AS given (table_name, column_name, place)
JOIN pg_attribute a ON (attrelid, attname) = (to_regclass(table_name), column_name::name) JOIN pg_class t ON t.oid = attrelid
JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
LEFT JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
WHERE NOT CASE classid
    WHEN 'pg_class'::regclass THEN EXISTS (SELECT FROM pg_sequence WHERE seqrelid = objid)
                                   OR EXISTS (SELECT FROM pg_index WHERE indexrelid = objid AND NOT indisexclusion)
    WHEN 'pg_constraint'::regclass THEN EXISTS (
        SELECT FROM pg_constraint k LEFT JOIN pg_index ON indexrelid = conindid
        WHERE k.oid = objid AND (contype IN ('c', 'f', 'n') OR indimmediate AND NOT indisexclusion))
    WHEN 'pg_attrdef'::regclass THEN EXISTS (SELECT FROM pg_attrdef WHERE oid = objid AND adnum = attnum)
    ELSE classid = 'pg_statistic_ext'::regclass END
UNION
SELECT pg_describe_object('pg_rewrite'::regclass, oid, 0), ARRAY[rulename::text], ev_class::regclass::text
FROM pg_rewrite JOIN unnest(%(tables)s::text[]) AS name ON ev_class = to_regclass(name) WHERE ev_type = '2'
ORDER BY 1;

-- name: unsupported
-- Why this column can have no spare, if it cannot.
SELECT CASE WHEN relkind = 'p' OR relispartition THEN 'its table is partitioned'
            WHEN EXISTS (SELECT FROM pg_inherits WHERE t.oid IN (inhrelid, inhparent)) THEN 'its table uses inheritance'
            WHEN attgenerated <> '' THEN 'it is a generated column' END
FROM pg_class t LEFT JOIN pg_attribute ON attrelid = t.oid AND attname = %(column)s WHERE t.oid = %(table)s;

-- name: for_a_new_column
-- What decides how a column's default can be filled in.
SELECT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = %(table)s AND ev_type = '2') AS has_update_rule,
       current_setting('server_version_num')::int >= 180000 AS has_named_not_nulls,
       coalesce((SELECT relowner::regrole::text FROM pg_class WHERE oid = %(table)s), 'CURRENT_USER') AS owner;

-- name: referrers
-- The tables whose rows PostgreSQL would check again if this column were rewritten.
SELECT ARRAY(SELECT conrelid::bigint FROM pg_constraint JOIN pg_attribute ON attrelid = confrelid AND attnum = ANY (confkey)
             WHERE confrelid = %(table)s AND attname = %(column)s AND convalidated AND conparentid = 0);

-- name: dependents
-- The constraints, indexes and statistics that involve these columns. Each has the statement that makes it, what must
-- follow that, and the names of what would take it along if it were dropped. They come in an order in which they can be
-- made: NOT NULL, primary and unique keys, other indexes, checks, foreign keys and statistics.
WITH own AS (
    SELECT place, attrelid, attnum, attname, attnotnull, table_name, format('%s.%s NOT NULL', relname, attname) AS not_null
    FROM unnest(%(tables)s::text[], %(columns)s::text[]) WITH ORDINALITY AS given (table_name, column_name, place)
    JOIN pg_attribute a ON (attrelid, attname) = (to_regclass(table_name), column_name::name) JOIN pg_class t ON t.oid = attrelid
), used AS (
    SELECT DISTINCT own.*, classid, objid, ARRAY(
        SELECT format('%s.%s', relname, other.attname) FROM pg_depend o JOIN pg_class t ON t.oid = o.refobjid
        JOIN pg_attribute other ON (other.attrelid, other.attnum) = (o.refobjid, o.refobjsubid)
        WHERE (o.classid, o.objid, o.refclassid) = (d.classid, d.objid, 'pg_class'::regclass)) AS columns
    FROM own JOIN pg_depend d ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
), indexes AS (
    SELECT indexrelid, i.relname::text AS name, (SELECT spcname::text FROM pg_tablespace WHERE oid = reltablespace) AS tablespace,
           ' WITH (' || array_to_string(reloptions, ', ') || ')' AS options,
           concat_ws('; ', format('COMMENT ON INDEX %s IS ', indexrelid::regclass) || quote_literal(obj_description(indexrelid, 'pg_class')),
                     CASE WHEN indisreplident THEN format('ALTER TABLE %s REPLICA IDENTITY USING INDEX %I', indrelid::regclass, relname) END,
                     CASE WHEN indisclustered THEN format('ALTER TABLE %s CLUSTER ON %I', indrelid::regclass, relname) END) AS afterwards
    FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = ANY (ARRAY(SELECT attrelid FROM own))
)
SELECT * FROM (
    SELECT place, 'n' AS type, NULL AS name, table_name AS table, NULL AS tablespace, 0::oid AS oid,
           format('ALTER TABLE %s ALTER %I SET NOT NULL', table_name, attname) AS statement, '' AS afterwards, ARRAY[not_null] AS goes_with
    FROM own WHERE attnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND conkey = ARRAY[attnum])
    UNION ALL
    SELECT place, 'i', name, table_name, tablespace, objid, pg_get_indexdef(objid), afterwards, columns || name
    FROM used JOIN indexes ON (classid, objid) = ('pg_class'::regclass, indexrelid)
    UNION ALL
    SELECT place, contype::text, conname::text, holder, tablespace, objid,
           format('ALTER TABLE %s ADD CONSTRAINT %I %s%s', holder, conname, pg_get_constraintdef(objid), options),
           concat_ws('; ', afterwards, format('COMMENT ON CONSTRAINT %I ON %s IS ', conname, holder)
                                       || quote_literal(obj_description(objid, 'pg_constraint'))),
           columns || ARRAY[format('%s.%s', t.relname, conname), t.relname::text, CASE contype WHEN 'n' THEN not_null END] || ARRAY(
               SELECT unnest(ARRAY[i.relname::text, p.relname::text, format('%s.%s', p.relname, i.relname)])
               FROM pg_class i, pg_class p WHERE i.oid = conindid AND p.oid = confrelid)
    FROM used JOIN pg_constraint k ON (classid, objid) = ('pg_constraint'::regclass, k.oid) JOIN pg_class t ON t.oid = conrelid
    LEFT JOIN indexes ON indexrelid = conindid AND contype <> 'f', format('%s.%I', t.relnamespace::regnamespace, t.relname) AS holder
    WHERE conparentid = 0
    UNION ALL
    SELECT place, 's', stxname::text, table_name, NULL, objid, pg_get_statisticsobjdef(objid),
           concat_ws('; ', format('ALTER STATISTICS %s OWNER TO %s', name, stxowner::regrole),
                     format('COMMENT ON STATISTICS %s IS ', name) || quote_literal(obj_description(objid, 'pg_statistic_ext')),
                     format('ALTER STATISTICS %s SET STATISTICS ', name) || nullif(stxstattarget, -1)),
           ARRAY[stxname::text]
    FROM used JOIN pg_statistic_ext s ON (classid, objid) = ('pg_statistic_ext'::regclass, s.oid),
         format('%s.%I', stxnamespace::regnamespace, stxname) AS name
) AS found ORDER BY strpos('npuicfs', type), oid, place;

-- name: properties
-- For each column: the statements that give another of its name what it has, and the sequences that it owns. ALTER TYPE
-- resets storage and compression. An index on the spare keeps the name that its column had, and from PostgreSQL 18 so
-- does a NOT NULL constraint.
SELECT concat_ws('; ', altering || coalesce('SET DEFAULT ' || pg_get_expr(adbin, adrelid), 'DROP DEFAULT'),
                 altering || 'SET STATISTICS ' || nullif(a.attstattarget, -1),
                 altering || 'SET (' || array_to_string(a.attoptions, ', ') || ')',
                 format('COMMENT ON COLUMN %s.%I IS ', table_name, a.attname) || quote_literal(col_description(a.attrelid, a.attnum)),
                 (SELECT string_agg(format('GRANT %s (%I) ON %s TO %s%s', privilege_type, a.attname, table_name,
                                           coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                                           CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '; ') FROM aclexplode(a.attacl)),
                 (SELECT string_agg(format('ALTER TABLE %s RENAME %I TO %I', indexrelid::regclass, spare.attname, a.attname), '; ')
                  FROM pg_index JOIN pg_attribute i ON (i.attrelid, i.attname) = (indexrelid, spare.attname) WHERE indrelid = a.attrelid)
       ) AS statements,
       a.attrelid::bigint AS table, format_type(spare.atttypid, NULL) AS new_type,
       (SELECT conname::text FROM pg_constraint WHERE (conrelid, contype, conkey) = (a.attrelid, 'n', ARRAY[spare.attnum])) AS not_null,
       ARRAY(SELECT jsonb_build_object('name', format('%s.%I', relnamespace::regnamespace, relname), 'is_identity', deptype = 'i')
             FROM pg_depend JOIN pg_class s ON (classid, objid) = ('pg_class'::regclass, s.oid) AND relkind = 'S'
             WHERE (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)) AS sequences
FROM unnest(%(tables)s::text[], %(columns)s::text[]) WITH ORDINALITY AS given (table_name, column_name, place)
JOIN pg_attribute a ON (attrelid, attname) = (to_regclass(table_name), column_name::name)
JOIN pg_attribute spare ON (spare.attrelid, spare.attname) = (a.attrelid, (%(spares)s::name[])[place])
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (a.attrelid, a.attnum), format('ALTER TABLE %s ALTER %I ', table_name, a.attname) AS altering
ORDER BY place;

-- name: identity
-- The statements that make a column of this name such an identity, with a sequence of the same name.
SELECT concat_ws('; ', format(
           'ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s START %s INCREMENT %s MINVALUE %s MAXVALUE %s CACHE %s %s)',
           attrelid::regclass, attname, CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, %(sequence)s::text,
           seqstart, seqincrement, seqmin, seqmax, seqcache, CASE WHEN seqcycle THEN 'CYCLE' END),
       format('COMMENT ON SEQUENCE %s IS ', seqrelid::regclass) || quote_literal(obj_description(seqrelid, 'pg_class')),
       (SELECT string_agg(format('GRANT %s ON SEQUENCE %s TO %s%s', privilege_type, seqrelid::regclass,
                                 coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                                 CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '; ') FROM aclexplode(relacl)))
FROM pg_attribute, pg_sequence JOIN pg_class s ON s.oid = seqrelid
WHERE attrelid = %(table)s AND attname = %(column)s AND seqrelid = %(sequence)s::regclass;

-- name: without_trigger
-- Those of the tables that lack the trigger with this function. One that was disabled and enabled again has lost its ALWAYS.
SELECT to_regclass(name)::text FROM unnest(%(tables)s::text[], %(functions)s::name[]) AS given (name, function)
WHERE NOT EXISTS (SELECT FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
                  WHERE tgrelid = to_regclass(name) AND proname = function AND tgenabled = 'A');

-- name: narrow
-- What would have to be widened with this column: itself, the columns that refer to it, and the sequences that fill them.
WITH RECURSIVE linked (attrelid, attnum, is_key) AS (
    SELECT attrelid, attnum, true FROM pg_attribute WHERE attrelid = %(table)s AND attname = %(column)s
    UNION
    SELECT conrelid, conkey[array_position(confkey, attnum)], false
    FROM linked JOIN pg_constraint ON confrelid = attrelid AND attnum = ANY (confkey) AND conparentid = 0
), found AS (
    SELECT is_key, relname::text AS relation, attname::text AS column, (2 ^ (8 * attlen - 1) - 1)::bigint AS most,
           format('ALTER TABLE %s ALTER %I TYPE bigint;', attrelid::regclass, attname) AS line
    FROM linked JOIN pg_attribute USING (attrelid, attnum) JOIN pg_class t ON t.oid = attrelid
    WHERE atttypid IN ('smallint'::regtype, 'integer'::regtype)
    UNION
    SELECT false, relname, NULL, seqmax, format('ALTER SEQUENCE %s AS bigint;', seqrelid::regclass)
    FROM linked JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
    JOIN pg_depend ON (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_class'::regclass)
    JOIN pg_sequence ON seqrelid = refobjid AND seqtypid <> 'bigint'::regtype JOIN pg_class s ON s.oid = seqrelid
)
SELECT relation, "column", most, line FROM found GROUP BY relation, "column", most, line ORDER BY bool_or(is_key) DESC, line DESC;
