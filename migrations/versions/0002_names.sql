-- The id that a name stands for. Text that is all digits is an id, and a recurring entry's name means its latest run.
CREATE FUNCTION bgops.operation_id(reference text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    operation bigint;
BEGIN
    IF btrim(reference) ~ '^[0-9]{1,18}$' THEN
        RETURN btrim(reference)::bigint;
    END IF;
    operation := coalesce(
        (SELECT i.operation_id FROM bgops.identities i WHERE identity = 'name:' || reference),
        (SELECT r.operation_id FROM bgops.recurring r WHERE name = reference));
    IF operation IS NULL THEN
        RAISE 'there is no operation %', reference USING HINT = 'bgops.operations lists them.';
    END IF;
    RETURN operation;
END $$;

CREATE FUNCTION bgops.retry(id bigint) RETURNS text LANGUAGE sql AS $$ SELECT bgops.steer(id, 'retry') $$;

CREATE FUNCTION bgops.pause(name text) RETURNS text LANGUAGE sql AS $$ SELECT bgops.pause(bgops.operation_id(name)) $$;
CREATE FUNCTION bgops.resume(name text) RETURNS text LANGUAGE sql AS $$ SELECT bgops.resume(bgops.operation_id(name)) $$;
CREATE FUNCTION bgops.cancel(name text) RETURNS text LANGUAGE sql AS $$ SELECT bgops.cancel(bgops.operation_id(name)) $$;
CREATE FUNCTION bgops.retry(name text) RETURNS text LANGUAGE sql AS $$ SELECT bgops.retry(bgops.operation_id(name)) $$;
