-- Changing a column's type.

-- name: obstacles
-- What a spare column cannot take over. Each has the names under which a file could drop it first.
SELECT CASE WHEN r.rulename = '_RETURN' THEN pg_describe_object('pg_class'::regclass, r.ev_class, 0)
            ELSE pg_describe_object(classid, objid, objsubid) END AS description,
       array_remove((pg_identify_object_as_address(classid, objid, objsubid)).object_names, t.relname::text) AS names
FROM pg_class t JOIN pg_attribute a ON attrelid = t.oid AND attname = %(column)s
JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
LEFT JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
WHERE t.oid = %(table)s AND NOT CASE classid
    WHEN 'pg_class'::regclass THEN EXISTS (SELECT FROM pg_sequence WHERE seqrelid = objid)
                                   OR EXISTS (SELECT FROM pg_index WHERE indexrelid = objid AND NOT indisexclusion)
    WHEN 'pg_constraint'::regclass THEN EXISTS (
        SELECT FROM pg_constraint k LEFT JOIN pg_index ON indexrelid = conindid
        WHERE k.oid = objid AND (contype IN ('c', 'f', 'n') OR indimmediate AND NOT indisexclusion))
    WHEN 'pg_attrdef'::regclass THEN EXISTS (SELECT FROM pg_attrdef WHERE oid = objid AND adnum = attnum)
    ELSE classid = 'pg_statistic_ext'::regclass END
UNION
SELECT pg_describe_object('pg_rewrite'::regclass, oid, 0), ARRAY[rulename::text]
FROM pg_rewrite WHERE ev_class = %(table)s AND ev_type = '2'
ORDER BY 1;

-- name: unsupported
-- Why this column can have no spare, if it cannot.
SELECT CASE WHEN relkind = 'p' OR relispartition THEN 'its table is partitioned'
            WHEN EXISTS (SELECT FROM pg_inherits WHERE t.oid IN (inhrelid, inhparent)) THEN 'its table uses inheritance'
            WHEN attgenerated <> '' THEN 'it is a generated column' END
FROM pg_class t LEFT JOIN pg_attribute ON attrelid = t.oid AND attname = %(column)s WHERE t.oid = %(table)s;

-- name: has_update_rule
SELECT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = %(table)s AND ev_type = '2');

-- name: names_not_nulls
SELECT current_setting('server_version_num')::int >= 180000;

-- name: referrers
SELECT ARRAY(SELECT conrelid::bigint FROM pg_constraint JOIN pg_attribute ON attrelid = confrelid AND attnum = ANY (confkey)
             WHERE confrelid = %(table)s AND attname = %(column)s AND convalidated AND conparentid = 0);

-- name: dependents
-- The constraints, indexes and statistics that involve a column, in an order in which they can be made. Each has the
-- statement that makes it, what must follow that, and the names of what would take it along if it were dropped.
WITH own AS (
    SELECT attrelid, attnum, attname, attnotnull, format('%s.%I', relnamespace::regnamespace, relname) AS full_name,
           format('%s.%s NOT NULL', relname, attname) AS not_null
    FROM pg_attribute JOIN pg_class t ON t.oid = attrelid WHERE attrelid = %(table)s AND attname = %(column)s
), used AS (
    SELECT DISTINCT classid, objid FROM own JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
), indexes AS (
    SELECT indexrelid, i.relname::text AS name, (SELECT spcname::text FROM pg_tablespace WHERE oid = reltablespace) AS tablespace,
           ' WITH (' || array_to_string(reloptions, ', ') || ')' AS options,
           concat_ws('; ', format('COMMENT ON INDEX %s IS ', indexrelid::regclass) || quote_literal(obj_description(indexrelid, 'pg_class')),
                     CASE WHEN indisreplident THEN format('ALTER TABLE %s REPLICA IDENTITY USING INDEX %I', full_name, relname) END,
                     CASE WHEN indisclustered THEN format('ALTER TABLE %s CLUSTER ON %I', full_name, relname) END) AS afterwards
    FROM own JOIN pg_index ON indrelid = attrelid JOIN pg_class i ON i.oid = indexrelid
)
SELECT * FROM (
    SELECT 'n' AS type, NULL AS name, full_name AS table, NULL AS referred, NULL AS tablespace, 0::oid AS oid,
           format('ALTER TABLE %s ALTER %I SET NOT NULL', full_name, attname) AS statement, '' AS afterwards, ARRAY[not_null] AS goes_with
    FROM own WHERE attnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND conkey = ARRAY[attnum])
    UNION ALL
    SELECT 'i', name, full_name, NULL, tablespace, objid, pg_get_indexdef(objid), afterwards, ARRAY[name]
    FROM own, used JOIN indexes ON (classid, objid) = ('pg_class'::regclass, indexrelid)
    UNION ALL
    SELECT contype::text, conname::text, holder, nullif(confrelid, 0)::regclass::text, tablespace, objid,
           format('ALTER TABLE %s ADD CONSTRAINT %I %s%s', holder, conname, pg_get_constraintdef(objid), options),
           concat_ws('; ', afterwards, format('COMMENT ON CONSTRAINT %I ON %s IS ', conname, holder)
                                       || quote_literal(obj_description(objid, 'pg_constraint'))),
           ARRAY[format('%s.%s', t.relname, conname), t.relname::text, CASE contype WHEN 'n' THEN not_null END] || ARRAY(
               SELECT unnest(ARRAY[i.relname::text, p.relname::text, format('%s.%s', p.relname, i.relname)])
               FROM pg_class i, pg_class p WHERE i.oid = conindid AND p.oid = confrelid)
    FROM own, used JOIN pg_constraint k ON (classid, objid) = ('pg_constraint'::regclass, k.oid) JOIN pg_class t ON t.oid = conrelid
    LEFT JOIN indexes ON indexrelid = conindid AND contype <> 'f', format('%s.%I', t.relnamespace::regnamespace, t.relname) AS holder
    WHERE conparentid = 0
    UNION ALL
    SELECT 's', stxname::text, full_name, NULL, NULL, objid, pg_get_statisticsobjdef(objid),
           concat_ws('; ', format('COMMENT ON STATISTICS %s IS ', name) || quote_literal(obj_description(objid, 'pg_statistic_ext')),
                     format('ALTER STATISTICS %s SET STATISTICS ', name) || nullif(stxstattarget, -1)),
           ARRAY[stxname::text]
    FROM own, used JOIN pg_statistic_ext s ON (classid, objid) = ('pg_statistic_ext'::regclass, s.oid),
         format('%s.%I', stxnamespace::regnamespace, stxname) AS name
) AS found ORDER BY strpos('npuicfs', type), oid;

-- name: not_null_constraint
SELECT conname::text FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND conkey = ARRAY[attnum]
WHERE conrelid = %(table)s AND contype = 'n' AND attname = %(column)s;

-- name: properties
-- The statements that give another column of this name what this one has. ALTER TYPE resets storage and compression.
SELECT concat_ws('; ', altering || coalesce('SET DEFAULT ' || pg_get_expr(adbin, adrelid), 'DROP DEFAULT'),
                 altering || 'SET STATISTICS ' || nullif(attstattarget, -1),
                 altering || 'SET (' || array_to_string(attoptions, ', ') || ')',
                 format('COMMENT ON COLUMN %s.%I IS ', attrelid::regclass, attname) || quote_literal(col_description(attrelid, attnum)),
                 (SELECT string_agg(format('GRANT %s (%I) ON %s TO %s%s', privilege_type, attname, attrelid::regclass,
                                           coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                                           CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '; ') FROM aclexplode(attacl)))
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum),
     format('ALTER TABLE %s ALTER %I ', attrelid::regclass, attname) AS altering
WHERE attrelid = %(table)s AND attname = %(column)s;

-- name: sequences
-- Those that a column owns.
SELECT format('%s.%I', relnamespace::regnamespace, relname) AS name, deptype = 'i' AS is_identity,
       (SELECT format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = %(table)s AND attname = %(spare)s) AS new_type
FROM pg_attribute JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
JOIN pg_class s ON (classid, objid) = ('pg_class'::regclass, s.oid) AND relkind = 'S'
WHERE attrelid = %(table)s AND attname = %(column)s;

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

-- name: indexes_with
-- An index keeps the names that its columns had when it was built.
SELECT indexrelid::regclass::text AS name FROM pg_index JOIN pg_attribute ON attrelid = indexrelid
WHERE indrelid = %(table)s AND attname = %(column)s;

-- name: has_trigger
-- Disabling a trigger and enabling it again loses its ALWAYS.
SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = %(table)s AND right(tgname, length(%(name)s)) = %(name)s AND tgenabled = 'A');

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

-- name: keys
-- The integer columns that a sequence fills, the other integer primary keys that refer to nothing, and the sequences that
-- fill no column. A sequence that this role may not read has no `drawn`.
WITH filled AS (
    SELECT adrelid AS attrelid, adnum AS attnum, refobjid AS seqrelid
    FROM pg_attrdef d JOIN pg_depend ON (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_class'::regclass)
    WHERE refobjid IN (SELECT seqrelid FROM pg_sequence)
    UNION
    SELECT refobjid, refobjsubid, objid FROM pg_depend
    WHERE classid = 'pg_class'::regclass AND deptype = 'i' AND objid IN (SELECT seqrelid FROM pg_sequence)
), columns AS (
    SELECT attrelid, attname, seqrelid, k.oid IS NOT NULL AS is_primary
    FROM pg_attribute JOIN pg_class t ON t.oid = attrelid AND relkind IN ('r', 'p') AND NOT relispartition
    LEFT JOIN filled USING (attrelid, attnum) LEFT JOIN pg_constraint k ON (conrelid, contype, conkey) = (attrelid, 'p', ARRAY[attnum::int2])
    WHERE atttypid IN ('smallint'::regtype, 'integer'::regtype, 'bigint'::regtype) AND (seqrelid IS NOT NULL OR k.oid IS NOT NULL
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, contype, conkey) = (attrelid, 'f', ARRAY[attnum::int2])))
)
SELECT attrelid::bigint AS table, attname::text AS column, c.oid::regclass::text AS label, is_primary, seqrelid::regclass::text AS sequence,
       CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN abs(pg_sequence_last_value(seqrelid)::numeric) END AS drawn,
       abs(CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END::numeric) AS most, seqincrement > 0 AS rises,
       CASE WHEN seqincrement > 0 THEN seqmax ELSE -1 - seqmin END NOT IN (32767, 2147483647, 9223372036854775807) AS has_own_limit
FROM columns FULL JOIN pg_sequence USING (seqrelid) JOIN pg_class c ON c.oid = coalesce(attrelid, seqrelid)
WHERE relpersistence <> 't' AND relnamespace::regnamespace::text !~ '^(pg_catalog|information_schema|bgops)$' AND seqcycle IS NOT TRUE
  AND (attrelid IS NOT NULL OR seqrelid NOT IN (SELECT seqrelid FROM filled))
ORDER BY 3, 2;
