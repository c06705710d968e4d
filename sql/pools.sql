-- A registry's pool of slots.

-- name: set_capacity
INSERT INTO bgops.pools AS p (name, capacity) VALUES (%(pool)s, %(capacity)s)
ON CONFLICT (name) DO UPDATE SET capacity = excluded.capacity WHERE p.capacity <> excluded.capacity;

-- name: room
-- How many slots other runners leave for this one, and which of its own slots still exist.
SELECT paused_at IS NOT NULL AS paused,
       capacity - (SELECT count(*) FROM bgops.slots WHERE pool = name AND id <> ALL (%(slots)s::uuid[])) AS room,
       ARRAY(SELECT id::text FROM bgops.slots WHERE id = ANY (%(slots)s::uuid[])) AS held
FROM bgops.pools, bgops.control WHERE name = %(pool)s;

-- name: take_slots
SELECT FROM bgops.pools WHERE name = %(pool)s FOR UPDATE;
INSERT INTO bgops.slots (id, pool, runner, expires_at)
SELECT gen_random_uuid(), name, %(runner)s, clock_timestamp() + (SELECT lease FROM bgops.control)
FROM bgops.pools,
     generate_series(1, least(%(count)s, capacity - (SELECT count(*) FROM bgops.slots WHERE pool = name)))
WHERE name = %(pool)s
RETURNING id::text;

-- name: renew_slots
UPDATE bgops.slots SET expires_at = clock_timestamp() + (SELECT lease FROM bgops.control)
WHERE id = ANY (%(slots)s::uuid[]);
SELECT extract(epoch FROM lease / 4)::float8 FROM bgops.control;

-- name: free_slots
DELETE FROM bgops.slots WHERE id = ANY (%(slots)s::uuid[]);
