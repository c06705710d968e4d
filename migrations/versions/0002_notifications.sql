CREATE TABLE bgops.notifications (
    operation_id bigint,
    event text,
    happened_at timestamptz,
    name text,
    attempts integer NOT NULL DEFAULT 0,
    due_at timestamptz DEFAULT now(),
    expires_at timestamptz NOT NULL DEFAULT now() + interval '1 day',
    PRIMARY KEY (operation_id, event, happened_at)
);
CREATE INDEX notifications_due ON bgops.notifications (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX notifications_by_expiry ON bgops.notifications (expires_at);
COMMENT ON TABLE bgops.notifications IS 'Events for the receiver in [notify]. They are recorded whether or not there is one.';
COMMENT ON COLUMN bgops.notifications.happened_at IS 'For a stall, when it began, so that each stall has one row.';
COMMENT ON COLUMN bgops.notifications.due_at IS 'When a runner may next try to send it, or NULL once it is dealt with.';

-- This is a trigger so that the event commits with the status, whichever release the runner is of. It runs as its
-- owner because the first release's `install --grant` gives no right to write the table.
CREATE FUNCTION bgops.record_notification() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO bgops.notifications (operation_id, event, happened_at, name)
    SELECT NEW.id, name, clock_timestamp(), NEW.name FROM bgops.statuses WHERE status = NEW.status
    ON CONFLICT DO NOTHING;
    DELETE FROM bgops.notifications WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM bgops.notifications WHERE expires_at < now() ORDER BY expires_at LIMIT 10 FOR UPDATE SKIP LOCKED));
    RETURN NULL;
END $$;

CREATE TRIGGER record_notification AFTER UPDATE OF status ON bgops.background_operation_workers FOR EACH ROW
WHEN (NEW.status <> OLD.status AND (NEW.status IN (3, 4) OR NEW.paused_by NOT IN ('person', 'interrupt')))
EXECUTE FUNCTION bgops.record_notification();

-- A wait that a person asked for is not a stall, so a stall is counted from the end of the latest one.
ALTER TABLE bgops.background_operation_workers ADD planned_wait_ended_at timestamptz;
ALTER TABLE bgops.control ADD planned_wait_ended_at timestamptz;
COMMENT ON COLUMN bgops.background_operation_workers.planned_wait_ended_at IS
    'When it last waited for its window or for a predecessor.';
COMMENT ON COLUMN bgops.control.planned_wait_ended_at IS 'When pause --all was last lifted.';

CREATE FUNCTION bgops.end_planned_wait() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.planned_wait_ended_at := clock_timestamp();
    RETURN NEW;
END $$;

CREATE TRIGGER end_planned_wait BEFORE UPDATE OF status, blocked_by ON bgops.background_operation_workers FOR EACH ROW
WHEN (OLD.waiting_kind = 'window' OR OLD.blocked_by IS NOT NULL) EXECUTE FUNCTION bgops.end_planned_wait();
CREATE TRIGGER end_planned_wait BEFORE UPDATE OF paused_at ON bgops.control FOR EACH ROW
WHEN (OLD.paused_at IS NOT NULL) EXECUTE FUNCTION bgops.end_planned_wait();
