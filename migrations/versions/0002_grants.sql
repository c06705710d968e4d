-- Each new object gets the owner and the grants of an older one, so that roles keep working whoever runs the upgrade.
DO $$
DECLARE
    object record;
    granted record;
BEGIN
    FOR object IN
        SELECT 'TABLE' AS type, name, relowner AS owner, relacl AS acl
        FROM pg_class, unnest(ARRAY['bgops.schema_version', 'bgops.staged_rows', 'bgops.saved_chunks',
                                    'bgops.saved_rows', 'bgops.undo_states']) AS name
        WHERE oid = 'bgops.alembic_version'::regclass
        UNION ALL
        SELECT 'TABLE', name, relowner, relacl
        FROM pg_class, unnest(ARRAY['bgops.changed_rows', 'bgops.steps', 'bgops.partly_deleted', 'bgops.undo_records',
                                    'bgops.duty', 'bgops.notifications']) AS name
        WHERE oid = 'bgops.slots'::regclass
        UNION ALL
        SELECT 'ROUTINE', new.oid::regprocedure::text, model.proowner, model.proacl
        FROM pg_proc model, pg_proc new
        WHERE model.oid = 'bgops.note'::regproc AND new.pronamespace = model.pronamespace AND new.proname IN (
            'record_notification', 'end_planned_wait', 'record_full_name',
            'set_status', 'first_release_wait_kind', 'with_parents', 'wake_jobs', 'describe_collation', 'key_order',
            'key_order_change', 'lock_job', 'standby_wait', 'is_published', 'delete_expired', 'erase_statement',
            'concatenated', 'stage', 'free_staged_rows', 'children_first', 'add_written', 'sum_written', 'reopen',
            'next_step', 'free_steps', 'count_written', 'keep_replaced', 'next_saved_statement', 'save', 'exact_text',
            'free_saved_rows', 'slot_state', 'operation_id', 'pause', 'resume', 'cancel', 'retry')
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

-- Only bgops.save draws from it, whatever the default privileges say.
REVOKE ALL ON SEQUENCE bgops.saved_chunks_id_seq FROM PUBLIC;
