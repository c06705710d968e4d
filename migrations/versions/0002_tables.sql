ALTER TABLE bgops.control
    ADD lease interval NOT NULL DEFAULT '10 seconds' CONSTRAINT control_lease_is_positive CHECK (lease > '0');
COMMENT ON COLUMN bgops.control.lease IS 'How long a slot stays with a runner that has stopped renewing it.';

ALTER TABLE bgops.background_operation_workers
    ADD waiting_kind text,
    ADD writes regclass[] NOT NULL DEFAULT '{}',
    ADD key_order jsonb,
    ADD setbacks integer NOT NULL DEFAULT 0;
COMMENT ON COLUMN bgops.background_operation_workers.waiting_kind IS 'The kind of wait, while the operation is held.';
COMMENT ON COLUMN bgops.background_operation_workers.family IS 'The walked table, with its partitions and children.';
COMMENT ON COLUMN bgops.background_operation_workers.writes IS 'The other tables that it writes.';
COMMENT ON COLUMN bgops.background_operation_workers.key_order IS 'What bgops.key_order gave when the range was fixed.';
COMMENT ON COLUMN bgops.background_operation_workers.setbacks IS
    'How many times in a row it was held for missing its deadline, with no row changed in between.';
DROP INDEX bgops.operations_in_line;
CREATE INDEX operations_in_line ON bgops.background_operation_workers USING gin ((family || writes))
    WITH (fastupdate = off) WHERE ordered AND finished_at IS NULL;

ALTER TABLE bgops.background_operation_jobs ADD attempts integer NOT NULL DEFAULT 0;
COMMENT ON COLUMN bgops.background_operation_jobs.attempts IS 'How many times in a row its key has missed the deadline.';

ALTER TABLE bgops.runners ADD standby_wait text;
COMMENT ON COLUMN bgops.runners.standby_wait IS 'What bgops.standby_wait gave when the runner last renewed its lease.';

ALTER TABLE bgops.identities ADD work text;
COMMENT ON COLUMN bgops.identities.work IS 'The fingerprint without tuning settings. The first release leaves it NULL.';
CREATE INDEX identities_by_work ON bgops.identities ((coalesce(work, fingerprint)));
