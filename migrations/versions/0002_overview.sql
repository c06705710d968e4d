-- These let the dashboard find the operations that ended last, and each reconciler's latest sweep, without a scan.
CREATE INDEX operations_ended ON bgops.background_operation_workers (finished_at, id) WHERE finished_at IS NOT NULL;
CREATE INDEX operations_sweeping ON bgops.background_operation_workers (split_part(handler, 'reconciler:', 2), id)
    WHERE handler LIKE '%reconciler:%';

ALTER TABLE bgops.background_operation_workers ADD full_name text;
COMMENT ON COLUMN bgops.background_operation_workers.full_name IS 'Its first table, with the schema, as it was when queued.';
UPDATE bgops.background_operation_workers SET full_name = format('%s.%I', relnamespace::regnamespace, relname)
FROM pg_class WHERE pg_class.oid = relation;

-- This is a trigger so that operations which the first release queues have it too.
CREATE FUNCTION bgops.record_full_name() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.full_name := (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = NEW.relation);
    RETURN NEW;
END $$;

CREATE TRIGGER record_full_name BEFORE INSERT ON bgops.background_operation_workers FOR EACH ROW
EXECUTE FUNCTION bgops.record_full_name();
