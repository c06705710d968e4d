-- Marks, and what bgops stores about registries and reconcilers. The application only ever inserts marks, so
-- it never blocks on them. A mark is consumed by deleting it, so one that commits late is never missed.

-- name: add_keys
INSERT INTO bgops.marks (target, key, is_removal)
SELECT %(target)s, key, %(is_removal)s FROM unnest(%(keys)s::text[]) AS key;

-- name: add_scopes
INSERT INTO bgops.marks (target, key, scope, is_background, operation_id, attempts)
SELECT %(target)s, encode(sha256(convert_to(scope::text, 'UTF8')), 'hex'), scope, %(is_background)s, %(operation)s,
       %(attempts)s
FROM jsonb_array_elements(%(scopes)s::jsonb) AS scope;

-- name: lock
SELECT pg_try_advisory_xact_lock(hashtextextended('bgops.' || %(target)s, 0));

-- name: oldest_keys
SELECT ARRAY(SELECT DISTINCT key FROM (
    SELECT key FROM bgops.marks WHERE target = %(target)s AND NOT is_background AND key <> ALL (%(but)s::text[])
    ORDER BY is_background, id LIMIT %(limit)s) AS oldest);

-- name: take_keys
-- Takes every mark of these keys; the latest mark of each key wins. A running item keeps its marks if one of
-- them is a removal, because its row holds the lease.
WITH taken AS (
    DELETE FROM bgops.marks m
    WHERE target = %(target)s AND key = ANY (%(keys)s::text[]) AND key NOT IN (
        SELECT key FROM bgops.marks WHERE target = %(target)s AND key = ANY (%(leased)s::text[]) AND is_removal)
    RETURNING id, key, is_removal
)
SELECT DISTINCT ON (key) key, is_removal FROM taken ORDER BY key, id DESC;

-- name: keep_removals
-- A registry's background marks are removals that were applied, and may have to be applied again. Their ids are
-- negative, so that any mark of the application's counts as later.
INSERT INTO bgops.marks (target, is_background, id, key, is_removal)
SELECT %(target)s, true, -nextval('bgops.mark_ids'), key, true FROM unnest(%(keys)s::text[]) AS key;

-- name: has_kept_removals
SELECT EXISTS (SELECT FROM bgops.marks WHERE target = %(target)s AND is_background);

-- name: repeat_removals
-- The keys are returned even if another runner is repeating their removals too.
WITH kept AS MATERIALIZED (
    SELECT id, key FROM bgops.marks WHERE target = %(target)s AND key = ANY (%(keys)s::text[]) AND id < 0
), repeated AS (
    UPDATE bgops.marks SET is_background = false
    WHERE target = %(target)s AND is_background AND id = ANY (ARRAY(
        SELECT id FROM bgops.marks
        WHERE target = %(target)s AND is_background AND id = ANY (ARRAY(SELECT id FROM kept)) FOR UPDATE SKIP LOCKED))
)
SELECT ARRAY(SELECT key FROM kept);

-- name: repeat_oldest_removals
UPDATE bgops.marks SET is_background = false
WHERE target = %(target)s AND is_background AND id = ANY (ARRAY(
    SELECT id FROM bgops.marks WHERE target = %(target)s AND is_background
    ORDER BY id DESC LIMIT %(limit)s FOR UPDATE SKIP LOCKED));

-- name: any
-- An idle reconciler runs this query many times a second, so it must stay cheap.
SELECT EXISTS (SELECT FROM bgops.marks WHERE target = %(target)s);

-- name: due_scopes
-- The application's marks come first, then the parts of its oversized scopes, and a sweep's marks last.
SELECT id, key, scope, operation_id, attempts, extract(epoch FROM now() - created_at)::float8 AS age,
       EXISTS (SELECT FROM bgops.slots WHERE slots.operation_id = marks.operation_id) AS is_being_swept
FROM bgops.marks, bgops.control
WHERE target = %(target)s AND coalesce(retry_at <= now(), true) AND paused_at IS NULL
  AND (operation_id IS NULL OR NOT EXISTS (
      SELECT FROM bgops.marks
      WHERE target = %(target)s AND is_background AND operation_id IS NULL AND coalesce(retry_at <= now(), true)))
ORDER BY is_background, id LIMIT %(limit)s;

-- name: join_failing
-- A new mark takes over the failures of its scope, so that the backoff keeps growing. After the first few, it
-- also waits until a tenth of the backoff has passed.
WITH failing AS MATERIALIZED (
    SELECT key, max(attempts) AS attempts, max(retry_at) AS retry_at, min(error) AS error
    FROM bgops.marks WHERE target = %(target)s AND key = ANY (%(keys)s::text[]) AND retry_at IS NOT NULL
    GROUP BY key
)
UPDATE bgops.marks m
SET attempts = f.attempts, error = f.error,
    retry_at = CASE WHEN f.attempts <= %(prompt)s THEN now() ELSE f.retry_at - make_interval(
        secs => 0.9 * least(%(first)s::float8 * 2 ^ least(f.attempts - 1, 30), %(longest)s::float8)) END
FROM failing f WHERE m.target = %(target)s AND m.key = f.key AND m.retry_at IS NULL
RETURNING m.id, m.attempts, m.retry_at <= now() AS is_due;

-- name: take_scopes
WITH taken AS (
    DELETE FROM bgops.marks WHERE target = %(target)s AND key = ANY (%(keys)s::text[]) RETURNING id, operation_id
)
SELECT ARRAY(SELECT id FROM taken) AS ids, ARRAY(SELECT DISTINCT operation_id FROM taken) AS operations;

-- name: postpone
-- The oldest mark of a scope stands for the rest, so that a failure costs the same however often the scope was
-- marked. Each sweep keeps a mark of its own, because it waits for it. A mark that the failed refresh did not
-- see is left alone, because its change may be the fix.
WITH tried AS MATERIALIZED (
    SELECT id, key, is_background, max(attempts) OVER (PARTITION BY key) AS attempts,
           id = min(id) OVER (PARTITION BY key, is_background, operation_id) AS is_kept
    FROM bgops.marks
    WHERE target = %(target)s AND key = ANY (%(keys)s::text[]) AND id IN (SELECT unnest(%(ids)s::bigint[]))
), repeated AS (
    DELETE FROM bgops.marks m USING tried
    WHERE (m.target, m.is_background, m.id) = (%(target)s, tried.is_background, tried.id) AND NOT is_kept
)
UPDATE bgops.marks m
SET attempts = tried.attempts + 1, error = %(error)s, retry_at = now() + make_interval(secs => %(wait)s::float8)
FROM tried WHERE (m.target, m.is_background, m.id) = (%(target)s, tried.is_background, tried.id) AND is_kept;

-- name: of_operation
SELECT count(*) AS marks, min(error) AS error FROM bgops.marks WHERE operation_id = %(operation)s;

-- name: wake_operations
-- Wakes sweeps that were waiting only for their refreshes. The row lock serializes this with the last check
-- of the marks by the sweep's slot.
WITH locked AS MATERIALIZED (
    SELECT id, status, due_at FROM bgops.background_operation_workers
    WHERE id = ANY (%(operations)s::bigint[]) ORDER BY id FOR UPDATE
)
UPDATE bgops.background_operation_workers w SET due_at = now(), on_hold_until = now()
FROM locked
WHERE w.id = locked.id AND locked.status = %(HELD)s AND locked.due_at > now()
  AND NOT EXISTS (SELECT FROM bgops.marks WHERE operation_id = locked.id);

-- name: count_refresh
INSERT INTO bgops.reconcilers AS r (name, refreshes, rows_written) VALUES (%(name)s, 1, %(rows)s)
ON CONFLICT (name) DO UPDATE SET refreshes = r.refreshes + 1, rows_written = r.rows_written + excluded.rows_written;

-- name: backlog
SELECT count(*) FROM bgops.marks WHERE target IN (
    SELECT 'registry:' || name FROM bgops.registries WHERE relation = %(table)s::oid UNION SELECT %(target)s);

-- name: lock_registry
-- If the table was dropped and recreated, its state is reset. Returns the source that has been registered.
DELETE FROM bgops.followed WHERE registry = %(name)s
    AND EXISTS (SELECT FROM bgops.registries WHERE name = %(name)s AND relation <> %(table)s::oid);
INSERT INTO bgops.registries AS r (name, relation) VALUES (%(name)s, %(table)s::oid)
ON CONFLICT (name) DO UPDATE
SET relation = excluded.relation, source = CASE WHEN r.relation = excluded.relation THEN r.source END
RETURNING source;

-- name: set_source
UPDATE bgops.registries SET source = %(source)s WHERE name = %(name)s;

-- name: begin_following
INSERT INTO bgops.followed AS f (registry, events, relation) VALUES (%(registry)s, %(events)s, %(table)s::oid)
ON CONFLICT (registry, events) DO UPDATE SET relation = excluded.relation, position = NULL, gaps = '[]'
WHERE f.relation <> excluded.relation;

-- name: lock_cursor
SELECT position, gaps FROM bgops.followed WHERE registry = %(registry)s AND events = %(events)s FOR UPDATE;

-- name: move_cursor
UPDATE bgops.followed SET position = %(position)s, gaps = %(gaps)s::jsonb
WHERE registry = %(registry)s AND events = %(events)s;

-- name: is_unmarked
NOT EXISTS (SELECT FROM bgops.marks m WHERE m.target = %(target)s AND m.key = %(key)s);
