-- Events that wait to be sent to the receiver in [notify]. A trigger records all of them but stalls.

-- name: record_stalls
-- An operation that has not started is only waiting its turn, unless no runner has its code.
INSERT INTO bgops.notifications (operation_id, event, happened_at, name)
SELECT w.id, 'stalled', since, w.name
FROM bgops.background_operation_workers w, bgops.control, greatest(
    w.created_at, w.started_at, w.planned_wait_ended_at, control.planned_wait_ended_at,
    CASE w.waiting_kind WHEN 'window' THEN w.on_hold_until END,
    (SELECT taken_at FROM bgops.samples WHERE partition = w.partition AND operation_id = w.id ORDER BY batches DESC LIMIT 1),
    (SELECT max(happened_at) FROM bgops.events
     WHERE partition = w.partition AND operation_id = w.id AND event IN ('resumed', 'retried'))) AS since
WHERE w.status <= %(HELD)s AND w.blocked_by IS NULL AND control.paused_at IS NULL
  AND (w.started_at IS NOT NULL
       OR w.handler IS NOT NULL AND w.handler <> ALL (%(handlers)s::text[])
          AND NOT EXISTS (SELECT FROM bgops.runners WHERE w.handler = ANY (code)))
  AND since < now() - make_interval(secs => %(seconds)s)
ORDER BY w.id
ON CONFLICT DO NOTHING;

-- name: claim
-- Events that the config does not ask for are dismissed, so that asking for them later brings no flood of old ones.
-- A claim only postpones the event, so another runner sends it if this one dies.
UPDATE bgops.notifications SET due_at = NULL WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM bgops.notifications WHERE due_at <= now() AND event <> ALL (%(events)s::text[])
    LIMIT 1000 FOR UPDATE SKIP LOCKED));
UPDATE bgops.notifications
SET attempts = attempts + 1, due_at = now() + make_interval(secs => %(seconds)s),
    expires_at = CASE attempts WHEN 0 THEN greatest(expires_at, now() + (SELECT retention FROM bgops.control))
                 ELSE expires_at END
WHERE (operation_id, event, happened_at) = (
    SELECT operation_id, event, happened_at FROM bgops.notifications
    WHERE due_at <= now() AND expires_at > now() AND event = ANY (%(events)s::text[])
    ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING operation_id, event, to_jsonb(happened_at) AS happened_at, name, attempts;

-- name: settle
-- With NULL seconds, it is never due again. A late failure does not revive what another runner has sent.
UPDATE bgops.notifications SET due_at = now() + make_interval(secs => %(seconds)s::float8), problem = %(problem)s
WHERE (operation_id, event, happened_at) = (%(id)s, %(event)s, %(happened_at)s::timestamptz) AND due_at IS NOT NULL;

-- name: postpone_all
UPDATE bgops.notifications SET due_at = now() + make_interval(secs => %(seconds)s::float8) WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM bgops.notifications WHERE due_at < now() + make_interval(secs => %(seconds)s::float8) FOR UPDATE SKIP LOCKED));

-- name: record_refusal
-- Once, until the entry has worked again. Code that one runner lacks is no news while another has it.
INSERT INTO bgops.notifications (operation_id, event, happened_at, name)
SELECT 0, 'failed', clock_timestamp(), name FROM bgops.recurring
WHERE name = %(name)s AND error IS NULL AND NOT EXISTS (SELECT FROM bgops.runners WHERE expires_at > now() AND %(code)s = ANY (code))
ON CONFLICT DO NOTHING;

-- name: undelivered
SELECT problem, count(*) FROM bgops.notifications WHERE due_at IS NOT NULL AND expires_at > now() AND problem IS NOT NULL GROUP BY problem;
