-- Each new object gets the owner and the grants of an older one, so that roles keep working whoever runs the upgrade.
DO $$
DECLARE
    object record;
    granted record;
BEGIN
    FOR object IN
        SELECT 'TABLE' AS type, name, relowner AS owner, relacl AS acl
        FROM pg_class, unnest(ARRAY['bgops.schema_version']) AS name
        WHERE oid = 'bgops.alembic_version'::regclass
        UNION ALL
        SELECT 'FUNCTION', name, proowner, proacl
        FROM pg_proc, unnest(ARRAY['bgops.set_status', 'bgops.first_release_wait_kind']) AS name
        WHERE oid = 'bgops.transition'::regproc
    LOOP
        EXECUTE format('ALTER %s %s OWNER TO %s', object.type, object.name, object.owner::regrole);
        EXECUTE format('REVOKE ALL ON %s %s FROM PUBLIC', object.type, object.name);
        FOR granted IN SELECT * FROM aclexplode(object.acl) WHERE grantee NOT IN (0, object.owner) LOOP
            EXECUTE format('GRANT %s ON %s %s TO %s', granted.privilege_type, object.type, object.name,
                           granted.grantee::regrole);
        END LOOP;
    END LOOP;
END $$;
