-- What `bgops check` asks. None of it writes.

-- name: server
SELECT pg_is_in_recovery() AS is_standby, current_setting('transaction_read_only')::boolean AS is_read_only,
       current_user::text AS role, current_database()::text AS database;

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
