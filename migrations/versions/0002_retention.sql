-- Whether logical replication sends bgops's own tables to a subscriber.
CREATE FUNCTION bgops.is_published() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM pg_publication)
       AND EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = 'bgops' AND tablename ~ '^(background|events|samples)')
$$;

-- Opens a new partition if the newest is old or large, and returns its number. A subscriber would lack the new tables
-- and stop replicating everything, so no partition is opened while these tables are published.
CREATE OR REPLACE FUNCTION bgops.open_partition() RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
DECLARE
    parents constant text[] := '{background_operation_workers, background_operation_jobs, events, samples}';
    newest bgops.partitions;
    opened integer;
    parent text;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('bgops.partitions', 0)) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO newest FROM bgops.partitions ORDER BY number DESC LIMIT 1;
    IF FOUND AND NOT EXISTS (
        SELECT FROM bgops.control
        WHERE EXISTS (SELECT FROM bgops.background_operation_workers WHERE partition = newest.number)
          AND (newest.opened_at + partition_age <= now() OR partition_size <= (
              SELECT sum(pg_total_relation_size(format('bgops.%s_%s', name, newest.number)::regclass))
              FROM unnest(parents) AS name))
    ) THEN
        RETURN NULL;
    END IF;
    IF newest.number IS NOT NULL AND bgops.is_published() THEN
        RETURN NULL;
    END IF;
    opened := coalesce(newest.number, 0) + 1;
    FOREACH parent IN ARRAY parents LOOP
        EXECUTE format('CREATE TABLE bgops.%1$s_%2$s (LIKE bgops.%1$s INCLUDING ALL)', parent, opened);
        EXECUTE format('ALTER TABLE bgops.%1$s ATTACH PARTITION bgops.%1$s_%2$s FOR VALUES IN (%2$s)', parent, opened);
    END LOOP;
    UPDATE bgops.partitions SET closed_at = now() WHERE number = newest.number;
    INSERT INTO bgops.partitions (number) VALUES (opened);
    RETURN opened;
END $$;

-- Where no new partition can be opened, the newest is never dropped. This deletes some of its operations that are past
-- their retention instead, and returns how many.
CREATE FUNCTION bgops.delete_expired() RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    newest constant integer := (SELECT max(number) FROM bgops.partitions);
    expired bigint[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtextextended('bgops.partitions', 0)) OR NOT bgops.is_published() THEN
        RETURN 0;
    END IF;
    expired := ARRAY(SELECT id FROM bgops.background_operation_workers, bgops.control
                     WHERE partition = newest AND finished_at + retention <= now() LIMIT 200);
    IF expired = '{}' THEN
        RETURN 0;
    END IF;
    UPDATE bgops.identities i
    SET outcome = (SELECT to_jsonb(o) FROM bgops.operations o WHERE o.id = w.id), operation = to_jsonb(w)
    FROM bgops.background_operation_workers w WHERE w.id = ANY (expired) AND i.operation_id = w.id;
    WITH jobs AS (DELETE FROM bgops.background_operation_jobs WHERE operation_id = ANY (expired) RETURNING *)
    UPDATE bgops.dropped_totals t SET (batches, rows_examined, rows_changed) = (
        SELECT t.batches + coalesce(sum(jobs.batches), 0), t.rows_examined + coalesce(sum(jobs.rows_examined), 0),
               t.rows_changed + coalesce(sum(jobs.rows_changed), 0)
        FROM jobs);
    DELETE FROM bgops.events WHERE operation_id = ANY (expired);
    DELETE FROM bgops.samples WHERE operation_id = ANY (expired);
    DELETE FROM bgops.background_operation_workers WHERE id = ANY (expired);
    RETURN cardinality(expired);
END $$;

-- Identities are kept for good, but a statement may hold the very data that it erased. Once retention has ended, only
-- what identifies the operation and its counts stay. A named one keeps its statement until it is verified, because
-- the deploy gate needs it. This is a trigger so that it also applies to what older programs write.
CREATE FUNCTION bgops.erase_statement() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.outcome := NEW.outcome || jsonb_build_object(
        'statement', '', 'error', NULL, 'bad_rows', '[]'::jsonb, 'options', (NEW.outcome -> 'options') - 'hold_while',
        'steps', (SELECT coalesce(jsonb_agg(step || '{"statement": ""}'), '[]')
                  FROM jsonb_array_elements(NEW.outcome -> 'steps') AS step));
    NEW.operation := NEW.operation || jsonb_build_object(
        'definition', '{"kind": "statement", "text": "", "batch": ["", ""], "returns_count": false}'::jsonb,
        'walk', (NEW.operation -> 'walk') || '{"bounding": [], "skipping": []}',
        'settings', (SELECT jsonb_object_agg(key, value) FROM jsonb_each(NEW.operation -> 'settings') WHERE key !~ '\.'),
        'options', '{}'::jsonb, 'defaults', '{}'::jsonb, 'step_count', 1, 'first_key', NULL, 'key_bounds', NULL, 'error', NULL);
    RETURN NEW;
END $$;
CREATE TRIGGER erase_statement BEFORE UPDATE ON bgops.identities FOR EACH ROW
WHEN (NEW.operation IS NOT NULL AND (NEW.identity NOT LIKE 'name:%' OR NEW.verified_at IS NOT NULL))
EXECUTE FUNCTION bgops.erase_statement();
UPDATE bgops.identities SET operation = operation WHERE operation IS NOT NULL;

-- With --again, an identity passes to a new operation. The record of the earlier one is still kept for good.
CREATE FUNCTION bgops.keep_replaced() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bgops.identities (identity, fingerprint, work, operation_id)
    VALUES ('replaced:' || OLD.operation_id, '', '', OLD.operation_id);
    UPDATE bgops.identities SET outcome = OLD.outcome, operation = OLD.operation
    WHERE identity = 'replaced:' || OLD.operation_id;
    RETURN NULL;
END $$;
CREATE TRIGGER keep_replaced AFTER UPDATE OF operation_id ON bgops.identities FOR EACH ROW
WHEN (NEW.operation_id <> OLD.operation_id) EXECUTE FUNCTION bgops.keep_replaced();
