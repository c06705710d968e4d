ALTER TABLE bgops.control
    ADD lease interval NOT NULL DEFAULT '10 seconds' CONSTRAINT control_lease_is_positive CHECK (lease > '0');
COMMENT ON COLUMN bgops.control.lease IS 'How long a slot stays with a runner that has stopped renewing it.';

ALTER TABLE bgops.background_operation_workers ADD waiting_kind text;
COMMENT ON COLUMN bgops.background_operation_workers.waiting_kind IS 'The kind of wait, while the operation is held.';
