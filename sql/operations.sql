-- Operations and their identities. An operation is *running* while it is active or held and has no due time: a held one
-- keeps its status until a batch succeeds again.

-- name: load
-- An operation with one of its steps, by default the one that is being worked. It is found even if its partition is gone.
SELECT w.id, w.partition, w.status, w.name, w.relation::oid::bigint AS relation, w.handler AS requires, w.options, w.defaults,
       w.bounded AND coalesce(s.number, 1) = w.step AS bounded, w.first_key, w.estimated_rows, w.batch_size, w.paused_by, w.started_at IS NOT NULL AS has_started,
       w.bad_rows, w.key_bounds, w.staging_rounds, w.staged_rows, w.ordered, w.after_ids, w.step_count, w.other_rows,
       w.request || coalesce(s.options, '{}') AS request, w.writes::oid[]::bigint[], w.lagging_slots,
       (SELECT undone_by FROM bgops.undo_records WHERE operation_id = w.id),
       coalesce(s.number, 1) AS step, coalesce(s.later_rows, 0) AS later_rows, coalesce(s.table_name, w.table_name) AS table_name,
       s.family, w.settings || coalesce(s.settings, '{}') AS settings, s.schema_name AS schema, s.kind, s.statement,
       s.definition, s.relations::oid[]::bigint[], s.compilation, s.progress
FROM (
    SELECT * FROM bgops.background_operation_workers WHERE id = %(id)s
    UNION ALL
    SELECT archived.* FROM bgops.identities, jsonb_populate_record(NULL::bgops.background_operation_workers, operation) AS archived
    WHERE operation_id = %(id)s AND operation IS NOT NULL
    LIMIT 1
) AS w
LEFT JOIN bgops.steps s ON s.operation_id = w.id AND s.number = coalesce(%(step)s, w.step);

-- name: lock
SELECT status, status IN (%(ACTIVE)s, %(HELD)s) AND due_at IS NULL AS running, waiting_for, paused_by, setbacks, step, staging_rounds
FROM bgops.background_operation_workers WHERE id = %(id)s AND partition = %(partition)s FOR UPDATE;

-- name: set_bounds
UPDATE bgops.background_operation_workers
SET bounded = true, first_key = %(first_key)s::text[], estimated_rows = other_rows + %(estimated_rows)s,
    key_order = bgops.key_order(relation, %(columns)s::jsonb)
WHERE id = %(id)s AND step = %(step)s AND NOT bounded
  AND (SELECT compilation FROM bgops.steps WHERE operation_id = id AND number = step) = %(compilation)s
RETURNING partition;

-- name: line_up
SELECT bgops.line_up(%(id)s);

-- name: set_status
SELECT bgops.set_status(%(id)s, %(status)s, %(reason)s, %(client)s, %(paused_by)s, %(kind)s,
                        make_interval(secs => %(hold)s::float8));

-- name: steer
SELECT bgops.steer(%(id)s, %(command)s, %(client)s);

-- name: note
SELECT bgops.note(%(id)s, %(event)s, %(detail)s, %(client)s, %(routine)s);

-- name: tune
-- Any wait that the old options caused is re-evaluated immediately.
UPDATE bgops.background_operation_workers
SET options = options || %(options)s::jsonb, paced_until = NULL, wal_position = NULL, wal_paid_until = NULL,
    due_at = CASE WHEN status = %(HELD)s AND due_at > now() THEN now() ELSE due_at END,
    on_hold_until = CASE WHEN on_hold_until > now() THEN now() ELSE on_hold_until END
WHERE id = %(id)s AND partition = %(partition)s AND finished_at IS NULL AND NOT options @> %(options)s::jsonb
RETURNING true;

-- name: amend
-- What a repeat of an unfinished operation may change, apart from its pacing.
UPDATE bgops.background_operation_workers
SET settings = settings || %(settings)s::jsonb, request = request || %(request)s::jsonb, ordered = ordered AND %(ordered)s,
    after_ids = ARRAY(SELECT DISTINCT unnest(after_ids || %(after_ids)s::bigint[]))
WHERE id = %(id)s AND partition = %(partition)s;

-- name: lock_order
SELECT pg_advisory_xact_lock(hashtextextended('bgops.order', 0));

-- name: waits_for
-- Unlike `line`, this follows every predecessor, and not only the one that each operation is waiting for now.
WITH RECURSIVE ahead (id) AS (
    SELECT %(id)s::bigint
    UNION
    SELECT earlier FROM ahead JOIN bgops.background_operation_workers w USING (id), bgops.ahead_of(w) AS earlier
)
SELECT EXISTS (SELECT FROM ahead WHERE id = %(other)s);

-- name: set_setbacks
UPDATE bgops.background_operation_workers SET setbacks = %(count)s WHERE id = %(id)s AND partition = %(partition)s;

-- name: recorded_key
-- Each key column under its present name. Where its collation has changed, it has one with the earlier rules, if any.
-- An enum has its labels in their earlier order and in their present one.
SELECT coalesce(present.attname::text, was ->> 'name') AS name,
       CASE WHEN bgops.describe_collation(to_regcollation(was ->> 'collation')) IS DISTINCT FROM was ->> 'rules'
            THEN coalesce((SELECT min(oid)::regcollation::text FROM pg_collation
                           WHERE collencoding IN (-1, pg_char_to_encoding(getdatabaseencoding()))
                             AND bgops.describe_collation(oid) = was ->> 'rules'), quote_ident(was ->> 'rules'))
            WHEN present.attcollation <> to_regcollation(was ->> 'collation') THEN was ->> 'collation' END AS collation,
       was -> 'labels' AS earlier_labels,
       bgops.key_order(present.attrelid, jsonb_build_array(jsonb_build_object('name', present.attname)))
           #> '{columns, 0, labels}' AS labels
FROM bgops.background_operation_workers, jsonb_array_elements(key_order -> 'columns') WITH ORDINALITY AS c (was, place)
LEFT JOIN LATERAL (
    -- The same column if it is still there, and otherwise the one that has its name.
    SELECT attrelid, attname, attcollation FROM pg_attribute
    WHERE attrelid = to_regclass(%(table)s) AND NOT attisdropped
      AND (attname = was ->> 'name' OR attrelid = (key_order ->> 'table')::oid AND attnum = (was ->> 'number')::int)
    ORDER BY attname = was ->> 'name' LIMIT 1
) AS present ON true
WHERE id = %(id)s AND partition = %(partition)s ORDER BY place;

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
SELECT bgops.slot_state(%(partition)s, %(id)s, %(slot)s);

-- name: save_pace
-- Saves the batch size for the next slot, and the rate that `show` reports. It skips the row if that is
-- locked.
UPDATE bgops.background_operation_workers
SET batch_size = %(batch_size)s, rows_per_second = %(rate)s::float8, duty_cycle = %(duty)s::float8,
    application_load = %(load)s::float8
WHERE (id, partition) = (
    SELECT id, partition FROM bgops.background_operation_workers
    WHERE id = %(id)s AND partition = %(partition)s FOR UPDATE SKIP LOCKED) AND partition = %(partition)s
RETURNING bgops.sample(id, partition);
UPDATE bgops.samples SET application_load = %(load)s::float8
WHERE partition = %(partition)s AND operation_id = %(id)s AND taken_at >= now();

-- name: sample
SELECT bgops.sample(%(id)s, %(partition)s);

-- name: seconds_without_progress
SELECT extract(epoch FROM clock_timestamp() - greatest(started_at, (
    SELECT taken_at FROM bgops.samples WHERE partition = %(partition)s AND operation_id = %(id)s
    ORDER BY batches DESC LIMIT 1)))::float8
FROM bgops.background_operation_workers WHERE id = %(id)s AND partition = %(partition)s;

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

-- name: vacuum_since
UPDATE bgops.background_operation_workers SET vacuum_since = %(xid)s
WHERE id = %(id)s AND partition = %(partition)s AND vacuum_since IS NULL;
SELECT vacuum_since FROM bgops.background_operation_workers WHERE id = %(id)s AND partition = %(partition)s;

-- name: set_lagging_slots
UPDATE bgops.background_operation_workers SET lagging_slots = %(slots)s::text[] WHERE id = %(id)s AND partition = %(partition)s;

-- name: set_duty
-- Another process may have decided meanwhile, and that one then stands.
INSERT INTO bgops.duty AS d (state, decided_at, next_turn_at) VALUES (%(state)s::jsonb, clock_timestamp(), clock_timestamp())
ON CONFLICT (is_only_row) DO UPDATE SET state = excluded.state, decided_at = excluded.decided_at
WHERE d.decided_at NOT BETWEEN clock_timestamp() - make_interval(secs => %(fresh)s::float8) AND clock_timestamp();

-- name: take_turn
-- Returns the seconds until the turn. A clock that was set back, or slots that are gone, cannot put it off for long.
UPDATE bgops.duty
SET next_turn_at = least(greatest(next_turn_at, clock_timestamp()), clock_timestamp() + interval '30 seconds')
                   + make_interval(secs => %(length)s::float8)
RETURNING extract(epoch FROM next_turn_at - clock_timestamp())::float8 - %(length)s::float8;

-- name: end_vacuum
UPDATE bgops.background_operation_workers SET vacuum_slot_id = NULL, vacuumed_at_rows = %(rows)s, vacuum_since = %(xid)s
WHERE id = %(id)s AND partition = %(partition)s AND vacuum_slot_id = %(slot)s;

-- name: identities
-- An operation whose partition was dropped had ended, and its outcome says how.
SELECT i.fingerprint, i.operation_id AS id, substring(i.identity FROM '^name:(.*)') AS name,
       i.verified_at IS NOT NULL AS verified, coalesce(w.status, (i.operation ->> 'status')::int) AS status, w.settings,
       (SELECT undone_by FROM bgops.undo_records WHERE operation_id = i.operation_id)
FROM bgops.identities i LEFT JOIN LATERAL (
    SELECT status, settings FROM bgops.background_operation_workers WHERE id = i.operation_id LIMIT 1) AS w ON true
WHERE %(condition)s;

-- name: unfinished_without_work_hash
i.work IS NULL AND i.operation_id = ANY (ARRAY(
    SELECT id FROM bgops.background_operation_workers WHERE status IN (%(QUEUED)s, %(ACTIVE)s, %(HELD)s, %(FAILED)s, %(PAUSED)s) AND table_name = %(table_name)s));

-- name: add_work_hash
UPDATE bgops.identities SET work = %(work)s WHERE operation_id = %(id)s AND work IS NULL;

-- name: lock_work
SELECT pg_advisory_xact_lock(hashtextextended('bgops.enqueue ' || %(table)s, 0));

-- name: replace_identity
DELETE FROM bgops.identities WHERE operation_id = %(id)s;
INSERT INTO bgops.identities (identity, fingerprint, work, operation_id) VALUES (%(identity)s, %(fingerprint)s, %(work)s, %(id)s);

-- name: claim_identity
-- Returns no row if another enqueue took the identity since it was seen to belong to `earlier`.
INSERT INTO bgops.identities AS i (identity, fingerprint, work, operation_id)
VALUES (%(identity)s, %(fingerprint)s, %(work)s, %(id)s)
ON CONFLICT (identity) DO UPDATE
SET operation_id = excluded.operation_id, work = excluded.work, verified_at = NULL, outcome = NULL, operation = NULL
WHERE i.operation_id = %(earlier)s
RETURNING true;

-- name: forget
WITH forgotten AS (DELETE FROM bgops.identities WHERE identity = %(identity)s RETURNING operation_id, operation),
     erased AS (DELETE FROM bgops.steps WHERE operation_id = (SELECT operation_id FROM forgotten WHERE operation IS NOT NULL))
SELECT bgops.set_status(operation_id, %(CANCELLED)s, 'forgotten by a downgrade', %(client)s) FROM forgotten;

-- name: assert_finished
-- The body of a DO block.
BEGIN
    IF NOT EXISTS (
        SELECT FROM bgops.identities i LEFT JOIN bgops.background_operation_workers w ON w.id = i.operation_id
        WHERE identity = %(identity)s AND coalesce(w.status, (i.operation ->> 'status')::int) = %(FINISHED)s
    ) THEN
        RAISE USING MESSAGE = 'the bgops operation has not finished; run: bgops finalize ' || %(name)s;
    ELSIF EXISTS (SELECT FROM bgops.identities JOIN bgops.undo_records USING (operation_id)
                  WHERE identity = %(identity)s AND undone_by IS NOT NULL) THEN
        RAISE USING MESSAGE = 'the bgops operation was undone; run its work with --again --name ' || %(name)s;
    ELSIF %(verified)s AND (SELECT verified_at IS NULL FROM bgops.identities WHERE identity = %(identity)s) THEN
        RAISE USING MESSAGE = 'the bgops operation is not verified; run: bgops verify ' || %(name)s;
    END IF;
END;

-- name: set_incompatibility
-- Records why a runner that picked the operation left it queued.
UPDATE bgops.background_operation_workers SET waiting_for = %(why)s
WHERE id = %(id)s AND status = %(QUEUED)s AND waiting_for IS DISTINCT FROM %(why)s;

-- name: set_verified
UPDATE bgops.identities SET verified_at = CASE WHEN %(clean)s THEN now() END WHERE operation_id = %(id)s;

-- name: id_by_name
-- A recurring entry's name means its latest run.
SELECT coalesce((SELECT operation_id FROM bgops.identities WHERE identity = %(identity)s),
                (SELECT operation_id FROM bgops.recurring WHERE name = %(name)s));

-- name: report
SELECT coalesce((SELECT to_jsonb(o) FROM bgops.operations o WHERE id = %(id)s),
                (SELECT outcome || coalesce((SELECT to_jsonb(u) FROM bgops.undo_states u WHERE operation_id = %(id)s), '{}')
                 FROM bgops.identities WHERE operation_id = %(id)s));

-- name: history
SELECT to_jsonb(happened_at) AS at, actor, event, detail FROM bgops.events WHERE operation_id = %(id)s ORDER BY id;

-- name: set_key_bounds
UPDATE bgops.background_operation_workers SET key_bounds = %(bounds)s::jsonb, estimated_rows = other_rows + %(rows)s
WHERE id = %(id)s;

-- name: keep_undo
INSERT INTO bgops.undo_records (operation_id, keep) VALUES (%(id)s, make_interval(secs => %(seconds)s::float8));

-- name: insert
-- The statement that locks the table also reads the partition number, so retention cannot drop it in between.
INSERT INTO bgops.background_operation_workers (
    partition, due_at, name, table_name, full_name, relation, family, writes, reads, handler, settings, options,
    defaults, ordered, after_ids, step_count, other_rows, request)
SELECT max(number), clock_timestamp(), %(name)s, %(table_name)s,
       (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = %(relation)s::oid),
       %(relation)s::oid, %(family)s::oid[]::regclass[],
       %(writes)s::oid[]::regclass[], %(reads)s::oid[]::regclass[], %(handler)s, %(settings)s::jsonb, %(options)s::jsonb,
       %(defaults)s::jsonb, %(ordered)s, %(after_ids)s::bigint[], %(step_count)s, %(later_rows)s,
       %(request)s::jsonb
FROM bgops.partitions
RETURNING id;
