-- What `bgops check` asks. None of it writes.

-- name: server
SELECT pg_is_in_recovery() AS is_standby, current_setting('transaction_read_only')::boolean AS is_read_only,
       current_user::text AS role, current_database()::text AS database,
       (SELECT rolvaliduntil::date::text FROM pg_roles WHERE rolname = session_user AND rolvaliduntil < now() + interval '14 days'
        AND rolvaliduntil > now()) AS password_expires;

-- name: missing_grants
-- The objects in the bgops schema on which this role lacks a right. Partitions are reached through their parents.
SELECT format('%s on bgops.%I', string_agg(privilege, ', '), c.relname) AS missing
FROM pg_class c, unnest(CASE WHEN c.relname = ANY (%(written)s::name[])
                             THEN '{SELECT,INSERT,UPDATE,DELETE}' ELSE '{SELECT}' END::text[]) AS privilege
WHERE c.relnamespace = 'bgops'::regnamespace AND c.relkind IN ('r', 'p', 'v') AND NOT c.relispartition
  AND NOT has_table_privilege(c.oid, privilege)
GROUP BY c.relname
UNION ALL
SELECT format('USAGE on bgops.%I', relname) FROM pg_class
-- An identity column draws from its sequence with no grant.
WHERE relnamespace = 'bgops'::regnamespace AND relname <> 'saved_chunks_id_seq'
  AND CASE WHEN relkind = 'S' THEN NOT has_sequence_privilege(oid, 'USAGE, UPDATE') END
UNION ALL
SELECT format('EXECUTE on bgops.%I', proname) FROM pg_proc
WHERE pronamespace = 'bgops'::regnamespace AND NOT has_function_privilege(oid, 'EXECUTE')
ORDER BY 1;

-- name: missing_table_rights
SELECT string_agg(privilege, ', ') AS missing, quote_ident(current_user) AS role
FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS privilege
WHERE NOT has_table_privilege(%(table)s::oid, privilege);

-- name: unfinished
SELECT id FROM bgops.background_operation_workers WHERE finished_at IS NULL ORDER BY id;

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
    SELECT attrelid, attname, atttypid, attidentity, seqrelid, k.oid IS NOT NULL AS is_primary
    FROM pg_attribute JOIN pg_class t ON t.oid = attrelid AND relkind IN ('r', 'p') AND NOT relispartition
    LEFT JOIN filled USING (attrelid, attnum) LEFT JOIN pg_constraint k ON (conrelid, contype, conkey) = (attrelid, 'p', ARRAY[attnum::int2])
    WHERE atttypid IN ('smallint'::regtype, 'integer'::regtype, 'bigint'::regtype) AND (seqrelid IS NOT NULL OR k.oid IS NOT NULL
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, contype, conkey) = (attrelid, 'f', ARRAY[attnum::int2])))
)
SELECT attrelid::bigint AS table, attname::text AS column, c.oid::regclass::text AS label, is_primary, seqrelid::regclass::text AS sequence,
       CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN pg_sequence_last_value(seqrelid) * sign(seqincrement)::numeric END AS drawn,
       abs(CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END::numeric) AS most, seqincrement > 0 AS rises,
       CASE WHEN seqincrement > 0 THEN seqmax ELSE -1 - seqmin END NOT IN (32767, 2147483647, 9223372036854775807)
       OR seqtypid <> 'bigint'::regtype AND atttypid IS DISTINCT FROM seqtypid AND attidentity IS DISTINCT FROM '' AS has_own_limit
FROM columns FULL JOIN pg_sequence USING (seqrelid) JOIN pg_class c ON c.oid = coalesce(attrelid, seqrelid)
WHERE relpersistence <> 't' AND relnamespace::regnamespace::text !~ '^(pg_catalog|information_schema|bgops)$' AND seqcycle IS NOT TRUE
  AND (attrelid IS NOT NULL OR seqrelid NOT IN (SELECT seqrelid FROM filled))
ORDER BY 3, 2;
