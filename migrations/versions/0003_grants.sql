-- Each new object gets the owner and the grants of an older one, so that roles keep working whoever runs the upgrade.
DO $$
DECLARE
    object record;
    granted record;
BEGIN
    FOR object IN
        SELECT 'TABLE' AS type, name, relowner AS owner, relacl AS acl
        FROM pg_class, unnest(ARRAY['bgops.conflicts', 'bgops.due_roots', 'bgops.leftovers', 'bgops.unfilled']) AS name
        WHERE oid = 'bgops.slots'::regclass
        UNION ALL
        SELECT 'ROUTINE', new.oid::regprocedure::text, model.proowner, model.proacl
        FROM pg_proc model, pg_proc new
        WHERE model.oid = 'bgops.note'::regproc AND new.pronamespace = model.pronamespace AND new.proname IN (
            'set_status', 'signature', 'require_signature', 'archive', 'forget_keys')
    LOOP
        EXECUTE format('ALTER %s %s OWNER TO %s', object.type, object.name, object.owner::regrole);
        EXECUTE format('REVOKE ALL ON %s %s FROM PUBLIC', object.type, object.name);
        FOR granted IN SELECT * FROM aclexplode(object.acl) WHERE grantee <> object.owner LOOP
            EXECUTE format('GRANT %s ON %s %s TO %s %s', granted.privilege_type, object.type, object.name,
                           CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END,
                           CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
    END LOOP;
END $$;
