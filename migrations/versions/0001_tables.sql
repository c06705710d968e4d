-- bgops/store/tables.py says what each table and column is for.

CREATE TABLE bgops.control (
    is_only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT control_has_one_row CHECK (is_only_row),
    paused_at timestamptz,
    paused_by text,
    runner_seen_at timestamptz,
    time_slice interval NOT NULL DEFAULT '5 seconds',
    partition_age interval NOT NULL DEFAULT '14 days',
    partition_size bigint NOT NULL DEFAULT 104857600,
    retention interval NOT NULL DEFAULT '14 days'
);
INSERT INTO bgops.control DEFAULT VALUES;

CREATE TABLE bgops.statuses (
    status smallint PRIMARY KEY,
    name text NOT NULL
);
INSERT INTO bgops.statuses VALUES
    (0, 'queued'), (1, 'active'), (2, 'held'), (3, 'finished'), (4, 'failed'), (5, 'paused'), (6, 'cancelled');

CREATE TABLE bgops.transitions (
    from_status smallint,
    to_status smallint,
    reason text NOT NULL,
    PRIMARY KEY (from_status, to_status)
);
INSERT INTO bgops.transitions VALUES
    (0, 1, 'a slot took it'),
    (0, 5, 'a person paused it, or cancelled the operation ahead of it'),
    (0, 6, 'a person cancelled it'),
    (1, 0, 'its slots were handed back, or their runner died'),
    (1, 2, 'it must wait for something that ends by itself'),
    (1, 3, 'every job succeeded'),
    (1, 4, 'it met an error that waiting cannot mend'),
    (1, 5, 'a person, Ctrl-C or its canary paused it'),
    (1, 6, 'a person cancelled it'),
    (2, 0, 'the slot that was trying it again was handed back, or its runner died'),
    (2, 1, 'a batch succeeded again'),
    (2, 2, 'it must wait longer'),
    (2, 3, 'nothing was left to do after the hold'),
    (2, 4, 'trying it again met an error that waiting cannot mend'),
    (2, 5, 'a person, Ctrl-C or its canary paused it'),
    (2, 6, 'a person cancelled it'),
    (4, 0, 'a person retried it'),
    (4, 6, 'a person, or its next recurring run, cancelled it'),
    (5, 0, 'a person resumed it'),
    (5, 6, 'a person cancelled it');

CREATE TABLE bgops.partitions (
    number integer PRIMARY KEY,
    opened_at timestamptz NOT NULL DEFAULT now(),
    closed_at timestamptz
);

CREATE SEQUENCE bgops.operation_ids;
CREATE TABLE bgops.background_operation_workers (
    id bigint NOT NULL DEFAULT nextval('bgops.operation_ids'),
    partition integer NOT NULL,
    status smallint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    due_at timestamptz,
    on_hold_until timestamptz,
    started_at timestamptz,
    finished_at timestamptz,
    name text,
    table_name text NOT NULL,
    relation regclass NOT NULL,
    family regclass[] NOT NULL,
    handler text,
    definition jsonb NOT NULL,
    walk jsonb NOT NULL,
    settings jsonb NOT NULL,
    options jsonb NOT NULL DEFAULT '{}',
    defaults jsonb NOT NULL DEFAULT '{}',
    ordered boolean NOT NULL DEFAULT true,
    after_ids bigint[] NOT NULL DEFAULT '{}',
    blocked_by bigint,
    bounded boolean NOT NULL DEFAULT false,
    first_key text[],
    estimated_rows bigint,
    bad_rows bigint NOT NULL DEFAULT 0,
    paused_by text,
    waiting_for text,
    error text,
    batch_size integer,
    rows_per_second double precision,
    paced_until timestamptz,
    wal_position pg_lsn,
    wal_paid_until timestamptz,
    canary_passed bigint,
    vacuumed_at_rows bigint NOT NULL DEFAULT 0,
    vacuum_slot_id uuid,
    PRIMARY KEY (id, partition),
    CONSTRAINT operation_status_is_known CHECK (status BETWEEN 0 AND 6),
    CONSTRAINT operation_is_due_only_if_queued_or_held CHECK (due_at IS NULL OR status IN (0, 2)),
    CONSTRAINT operation_queued_is_due_or_blocked CHECK (status <> 0 OR (due_at IS NULL) = (blocked_by IS NOT NULL)),
    CONSTRAINT operation_held_has_an_end CHECK ((status = 2) = (on_hold_until IS NOT NULL)),
    CONSTRAINT operation_ended_has_a_time CHECK ((status IN (3, 6)) = (finished_at IS NOT NULL)),
    CONSTRAINT operation_failed_has_an_error CHECK (status <> 4 OR error IS NOT NULL),
    CONSTRAINT operation_paused_has_a_cause CHECK ((status = 5) = (paused_by IS NOT NULL))
) PARTITION BY LIST (partition);
ALTER SEQUENCE bgops.operation_ids OWNED BY bgops.background_operation_workers.id;
CREATE INDEX operations_due ON bgops.background_operation_workers (due_at) INCLUDE (id, partition, handler)
    WHERE due_at IS NOT NULL;
CREATE INDEX operations_running ON bgops.background_operation_workers (id)
    WHERE status IN (1, 2) AND due_at IS NULL;
CREATE INDEX operations_blocked ON bgops.background_operation_workers (blocked_by) WHERE blocked_by IS NOT NULL;
CREATE INDEX operations_in_line ON bgops.background_operation_workers USING gin (family) WITH (fastupdate = off)
    WHERE ordered AND finished_at IS NULL;
CREATE INDEX operations_by_status ON bgops.background_operation_workers (status, id);
CREATE INDEX operations_swept ON bgops.background_operation_workers (handler, id)
    WHERE status = 3 AND handler LIKE 'reconciler:%';

CREATE SEQUENCE bgops.job_ids;
CREATE TABLE bgops.background_operation_jobs (
    id bigint NOT NULL DEFAULT nextval('bgops.job_ids'),
    partition integer NOT NULL,
    operation_id bigint NOT NULL,
    status smallint NOT NULL DEFAULT 0,
    after_key text[],
    cursor_key text[],
    last_key text[] NOT NULL,
    slot_id uuid,
    retry_at timestamptz,
    rows_examined bigint NOT NULL DEFAULT 0,
    rows_changed bigint NOT NULL DEFAULT 0,
    batches bigint NOT NULL DEFAULT 0,
    sqlstate text,
    error text,
    PRIMARY KEY (operation_id, id, partition),
    CONSTRAINT job_status_is_known CHECK (status IN (0, 2, 3, 4)),
    CONSTRAINT job_waiting_has_an_end CHECK ((status = 2) = (retry_at IS NOT NULL)),
    CONSTRAINT job_in_trouble_has_an_error CHECK ((status IN (2, 4)) = (error IS NOT NULL)),
    CONSTRAINT job_succeeded_is_at_its_end CHECK (status <> 3 OR cursor_key IS NOT DISTINCT FROM last_key)
) PARTITION BY LIST (partition);
ALTER SEQUENCE bgops.job_ids OWNED BY bgops.background_operation_jobs.id;
CREATE INDEX jobs_left ON bgops.background_operation_jobs (operation_id, status) WHERE status <> 3;

CREATE SEQUENCE bgops.event_ids;
CREATE TABLE bgops.events (
    id bigint NOT NULL DEFAULT nextval('bgops.event_ids'),
    partition integer NOT NULL,
    operation_id bigint NOT NULL,
    happened_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor text NOT NULL,
    event text NOT NULL,
    detail text,
    routine boolean NOT NULL DEFAULT false,
    PRIMARY KEY (operation_id, id, partition)
) PARTITION BY LIST (partition);
ALTER SEQUENCE bgops.event_ids OWNED BY bgops.events.id;

CREATE TABLE bgops.samples (
    partition integer NOT NULL,
    operation_id bigint NOT NULL,
    batches bigint NOT NULL,
    rows_examined bigint NOT NULL,
    rows_changed bigint NOT NULL,
    taken_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (operation_id, batches, partition)
) PARTITION BY LIST (partition);

CREATE TABLE bgops.dropped_totals (
    is_only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT dropped_totals_has_one_row CHECK (is_only_row),
    batches bigint NOT NULL DEFAULT 0,
    rows_examined bigint NOT NULL DEFAULT 0,
    rows_changed bigint NOT NULL DEFAULT 0
);
INSERT INTO bgops.dropped_totals DEFAULT VALUES;

CREATE TABLE bgops.identities (
    identity text PRIMARY KEY,
    fingerprint text NOT NULL,
    operation_id bigint NOT NULL,
    verified_at timestamptz,
    outcome jsonb,
    operation jsonb
);
CREATE INDEX identities_by_operation ON bgops.identities (operation_id);

CREATE TABLE bgops.pools (
    name text PRIMARY KEY,
    capacity integer NOT NULL CONSTRAINT pool_has_room CHECK (capacity > 0),
    wanted_at timestamptz
);
INSERT INTO bgops.pools (name, capacity) VALUES ('operations', 4);

CREATE TABLE bgops.slots (
    id uuid PRIMARY KEY,
    pool text NOT NULL,
    runner text NOT NULL,
    operation_id bigint,
    taken_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz NOT NULL
);

CREATE TABLE bgops.runners (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    operation_ids bigint[],
    handlers text[] NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE bgops.recurring (
    name text PRIMARY KEY,
    cron text NOT NULL,
    timezone text NOT NULL,
    ticked_at timestamptz NOT NULL,
    operation_id bigint,
    error text
);

CREATE SEQUENCE bgops.mark_ids;
CREATE TABLE bgops.marks (
    target text NOT NULL,
    is_background boolean NOT NULL DEFAULT false,
    id bigint NOT NULL DEFAULT nextval('bgops.mark_ids'),
    key text NOT NULL,
    is_removal boolean NOT NULL DEFAULT false,
    scope jsonb,
    operation_id bigint,
    created_at timestamptz NOT NULL DEFAULT now(),
    attempts integer NOT NULL DEFAULT 0,
    retry_at timestamptz,
    error text,
    PRIMARY KEY (target, is_background, id)
);
ALTER SEQUENCE bgops.mark_ids OWNED BY bgops.marks.id;
CREATE INDEX marks_by_key ON bgops.marks (target, key);
CREATE INDEX marks_by_operation ON bgops.marks (operation_id) WHERE operation_id IS NOT NULL;

CREATE TABLE bgops.registries (
    name text PRIMARY KEY,
    relation regclass NOT NULL,
    source text
);

CREATE TABLE bgops.followed (
    registry text,
    events text,
    relation regclass NOT NULL,
    position bigint,
    gaps jsonb NOT NULL DEFAULT '[]',
    PRIMARY KEY (registry, events)
);

CREATE TABLE bgops.reconcilers (
    name text PRIMARY KEY,
    refreshes bigint NOT NULL,
    rows_written bigint NOT NULL
);
