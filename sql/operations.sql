-- Operations and their identities. Statuses: 0 queued, 1 active, 2 held, 3 finished, 4 failed, 5 paused,
-- 6 cancelled. An operation is *running* while it is active or held and has no due time: a held one keeps
-- its status until a batch succeeds again.

-- name: insert
-- The statement that locks the table also reads the partition number, so retention cannot drop it in between.
INSERT INTO bgops.background_operation_workers (
    partition, due_at, name, table_name, relation, family, handler, definition, walk, settings, options, defaults,
    ordered, after_ids)
SELECT max(number), clock_timestamp(), %(name)s, %(table_name)s, %(relation)s::oid, %(family)s::oid[]::regclass[],
       %(handler)s, %(definition)s::jsonb, %(walk)s::jsonb, %(settings)s::jsonb, %(options)s::jsonb,
       %(defaults)s::jsonb, %(ordered)s, %(after_ids)s::bigint[]
FROM bgops.partitions
RETURNING id;

-- name: load
-- What is needed to work or verify an operation, even one whose partition is gone.
SELECT w.id, w.partition, w.status, w.name, w.table_name, w.relation::oid::bigint AS relation,
       w.family::oid[]::bigint[] AS family, w.handler, w.definition, w.walk, w.settings, w.options, w.defaults,
       w.bounded, w.first_key, w.estimated_rows, w.batch_size, w.paused_by
FROM (
    SELECT * FROM bgops.background_operation_workers WHERE id = %(id)s
    UNION ALL
    SELECT archived.*
    FROM bgops.identities, jsonb_populate_record(NULL::bgops.background_operation_workers, operation || jsonb_build_object(
        'relation', coalesce(to_regclass(operation ->> 'relation')::oid, 0), 'family', '{}')) AS archived
    WHERE operation_id = %(id)s AND operation IS NOT NULL
    LIMIT 1
) AS w;

-- name: lock
SELECT status, status IN (1, 2) AND due_at IS NULL AS running, bounded, bad_rows, waiting_for, paused_by
FROM bgops.background_operation_workers WHERE id = %(id)s AND partition = %(partition)s FOR UPDATE;

-- name: set_bounds
UPDATE bgops.background_operation_workers
SET bounded = true, first_key = %(first_key)s::text[], estimated_rows = %(estimated_rows)s
WHERE id = %(id)s AND NOT bounded
RETURNING partition;

-- name: line_up
SELECT bgops.line_up(%(id)s);

-- name: set_status
SELECT bgops.set_status(%(id)s, %(status)s, %(reason)s, %(kind)s, %(client)s, make_interval(secs => %(hold)s::float8),
                        %(paused_by)s);

-- name: steer
SELECT bgops.steer(%(id)s, %(command)s, %(client)s);

-- name: note
SELECT bgops.note(%(id)s, %(event)s, %(detail)s, %(client)s, %(routine)s);

-- name: tune
-- Any wait that the old options caused is re-evaluated immediately.
UPDATE bgops.background_operation_workers
SET options = options || %(options)s::jsonb, paced_until = NULL, wal_position = NULL, wal_paid_until = NULL,
    due_at = CASE WHEN status = 2 AND due_at > now() THEN now() ELSE due_at END,
    on_hold_until = CASE WHEN on_hold_until > now() THEN now() ELSE on_hold_until END
WHERE id = %(id)s AND partition = %(partition)s AND finished_at IS NULL AND NOT options @> %(options)s::jsonb
RETURNING true;

-- name: hide
-- Hides the operation from runners of the first release. One may be working it now, so its slots are taken away.
WITH hidden AS (
    UPDATE bgops.background_operation_workers
    SET handler = %(handler)s, definition = definition || jsonb_build_object('handler', %(handler)s::text)
    WHERE id = %(id)s AND partition = %(partition)s AND handler IS DISTINCT FROM %(handler)s
    RETURNING id
)
DELETE FROM bgops.slots WHERE operation_id IN (SELECT id FROM hidden);

-- name: line
-- An operation, and those that it waits for.
WITH RECURSIVE line (id) AS (
    SELECT unnest(ARRAY(SELECT bgops.ahead_of(w)) || w.id)
    FROM bgops.background_operation_workers w WHERE id = %(id)s
    UNION
    SELECT blocked_by FROM line JOIN bgops.background_operation_workers USING (id) WHERE blocked_by IS NOT NULL
)
SELECT id, status, coalesce(due_at <= now(), false) AS is_due
FROM line JOIN bgops.background_operation_workers USING (id) ORDER BY id;

-- name: slot_state
SELECT bgops.glance(%(partition)s, %(id)s, %(slot)s);

-- name: save_pace
-- Saves the batch size for the next slot, and the rate that `show` reports. It skips the row if that is
-- locked.
UPDATE bgops.background_operation_workers SET batch_size = %(batch_size)s, rows_per_second = %(rate)s::float8
WHERE (id, partition) = (
    SELECT id, partition FROM bgops.background_operation_workers
    WHERE id = %(id)s AND partition = %(partition)s FOR UPDATE SKIP LOCKED) AND partition = %(partition)s
RETURNING bgops.sample(id, partition);

-- name: sample
SELECT bgops.sample(%(id)s, %(partition)s);

-- name: charge
-- Delays the next batch by this batch's cost. The time is stored in the row, so that --rate and --sleep apply
-- across slots. Unused time older than `credit` is discarded, so an idle period does not allow a burst.
UPDATE bgops.background_operation_workers
SET paced_until = greatest(
    greatest(paced_until, clock_timestamp() - make_interval(secs => %(credit)s::float8))
        + make_interval(secs => %(cost)s::float8),
    CASE WHEN %(sleep)s::float8 > 0
         THEN greatest(paced_until, clock_timestamp()) + make_interval(secs => %(sleep)s::float8) END)
WHERE id = %(id)s AND partition = %(partition)s
RETURNING extract(epoch FROM paced_until - clock_timestamp())::float8;

-- name: pass_canary
UPDATE bgops.background_operation_workers SET canary_passed = %(canary)s WHERE id = %(id)s;

-- name: begin_vacuum
-- Lets one slot vacuum, unless another has vacuumed since this one checked.
UPDATE bgops.background_operation_workers SET vacuum_slot_id = %(slot)s
WHERE id = %(id)s AND partition = %(partition)s AND vacuumed_at_rows = %(vacuumed_at_rows)s
  AND NOT EXISTS (SELECT FROM bgops.slots WHERE slots.id = vacuum_slot_id)
RETURNING true;

-- name: end_vacuum
UPDATE bgops.background_operation_workers SET vacuum_slot_id = NULL, vacuumed_at_rows = %(rows)s
WHERE id = %(id)s AND partition = %(partition)s AND vacuum_slot_id = %(slot)s;

-- name: identity
-- If an operation's partition was dropped, the operation had ended, and its archived row gives the status.
SELECT i.fingerprint, i.operation_id AS id, i.verified_at IS NOT NULL AS verified,
       coalesce(w.status, (i.operation ->> 'status')::int) AS status
FROM bgops.identities i LEFT JOIN bgops.background_operation_workers w ON w.id = i.operation_id
WHERE identity = %(identity)s;

-- name: claim_identity
-- Returns no row if another enqueue took the identity since it was seen to belong to `earlier`.
INSERT INTO bgops.identities AS i (identity, fingerprint, operation_id)
VALUES (%(identity)s, %(fingerprint)s, %(id)s)
ON CONFLICT (identity) DO UPDATE
SET operation_id = excluded.operation_id, verified_at = NULL, outcome = NULL, operation = NULL
WHERE i.operation_id = %(earlier)s
RETURNING true;

-- name: forget
WITH forgotten AS (DELETE FROM bgops.identities WHERE identity = %(identity)s RETURNING operation_id)
SELECT bgops.transition(operation_id, 6, 'forgotten by a downgrade', %(client)s) FROM forgotten;

-- name: assert_finished
-- The body of a DO block.
BEGIN
    IF NOT EXISTS (
        SELECT FROM bgops.identities i LEFT JOIN bgops.background_operation_workers w ON w.id = i.operation_id
        WHERE identity = %(identity)s AND coalesce(w.status, (i.operation ->> 'status')::int) = 3
    ) THEN
        RAISE USING MESSAGE = 'the bgops operation has not finished; run: bgops finalize ' || %(name)s;
    ELSIF %(verified)s AND (SELECT verified_at IS NULL FROM bgops.identities WHERE identity = %(identity)s) THEN
        RAISE USING MESSAGE = 'the bgops operation is not verified; run: bgops verify ' || %(name)s;
    END IF;
END;

-- name: set_incompatibility
-- Records why a runner that picked the operation left it queued.
UPDATE bgops.background_operation_workers SET waiting_for = %(why)s
WHERE id = %(id)s AND status = 0 AND waiting_for IS DISTINCT FROM %(why)s;

-- name: set_verified
UPDATE bgops.identities SET verified_at = CASE WHEN %(clean)s THEN now() END WHERE operation_id = %(id)s;

-- name: id_by_name
-- A recurring entry's name means its latest run.
SELECT coalesce((SELECT operation_id FROM bgops.identities WHERE identity = %(identity)s),
                (SELECT operation_id FROM bgops.recurring WHERE name = %(name)s));

-- name: report
SELECT coalesce((SELECT to_jsonb(o) FROM bgops.operations o WHERE id = %(id)s),
                (SELECT outcome FROM bgops.identities WHERE operation_id = %(id)s));

-- name: reports
-- Every operation that has not ended, and the latest `ended` that have.
SELECT to_jsonb(o) AS report
FROM bgops.operations o
WHERE finished_at IS NULL OR id >= (
    SELECT min(id) FROM (SELECT id FROM bgops.background_operation_workers
                         WHERE finished_at IS NOT NULL ORDER BY id DESC LIMIT %(ended)s) AS latest)
ORDER BY id;

-- name: history
SELECT to_jsonb(happened_at) AS at, actor, event, detail FROM bgops.events WHERE operation_id = %(id)s ORDER BY id;
