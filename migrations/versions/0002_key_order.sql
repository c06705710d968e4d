-- A cursor says "everything up to this key is done", which is true only in the order in which the keys were walked.

-- The rules of a collation, in the same words on every version of PostgreSQL.
CREATE FUNCTION bgops.describe_collation(id oid) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    own constant jsonb := (SELECT to_jsonb(c) FROM pg_collation c WHERE oid = id);
    database constant jsonb := (SELECT to_jsonb(d) FROM pg_database d WHERE datname = current_database());
    source constant jsonb := CASE own ->> 'collprovider' WHEN 'd' THEN database ELSE own END;
    provider constant text := coalesce(source ->> 'collprovider', source ->> 'datlocprovider', 'c');
    locale constant text := coalesce(
        source ->> 'colllocale', source ->> 'colliculocale', source ->> 'collcollate',
        source ->> 'datlocale', source ->> 'daticulocale', source ->> 'datcollate');
BEGIN
    RETURN CASE WHEN provider = 'b' OR provider = 'c' AND locale IN ('C', 'POSIX') THEN 'C'
                WHEN provider = 'c' THEN regexp_replace(locale, '(?i)utf-?8', 'UTF-8')
                ELSE concat_ws(' ', 'ICU', locale, source ->> 'collicurules', source ->> 'daticurules') END;
END $$;

-- What decides the order of a key. Each element of `columns` has a `name` and a `collation`, as has the result's.
CREATE FUNCTION bgops.key_order(relation regclass, columns jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object('table', relation::oid::bigint, 'columns', coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'collation', "collation", 'number', attnum,
            'rules', bgops.describe_collation(to_regcollation("collation")),
            'version', pg_collation_actual_version(to_regcollation("collation")),
            'labels', (SELECT jsonb_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum
                       WHERE enumtypid = (SELECT coalesce(nullif(typbasetype, 0), oid) FROM pg_type WHERE oid = atttypid))
        ) ORDER BY place), '[]'))
        FROM ROWS FROM (jsonb_to_recordset(columns) AS (name text, "collation" text)) WITH ORDINALITY
             AS given (name, "collation", place)
        LEFT JOIN LATERAL (SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = relation AND attname = name::name
                           OFFSET 0) AS found ON true);
END $$;

-- How the order of a key has changed since it was recorded, or NULL if it has not.
CREATE FUNCTION bgops.key_order_change(relation regclass, recorded jsonb) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    current constant jsonb := bgops.key_order(relation, recorded -> 'columns');
BEGIN
    IF current = recorded THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT min(CASE
            -- A restore gives the table another OID, and closes the gaps that dropped columns have left.
            WHEN CASE WHEN current -> 'table' = recorded -> 'table' THEN (was ->> 'number')::int <> (now ->> 'number')::int
                      ELSE (was ->> 'number')::int < (now ->> 'number')::int END
            THEN format('another column has taken the name %s', was ->> 'name')
            WHEN was -> 'rules' <> now -> 'rules'
            THEN format('the collation of %s has changed from %s to %s', was ->> 'name', was ->> 'rules', now ->> 'rules')
            WHEN was ->> 'version' <> now ->> 'version'
            THEN format('the version of the collation of %s has changed from %s to %s',
                        was ->> 'name', was ->> 'version', now ->> 'version')
            WHEN jsonb_typeof(was -> 'labels') = 'array' AND jsonb_typeof(now -> 'labels') = 'array'
                 AND was -> 'labels' IS DISTINCT FROM (
                     SELECT jsonb_agg(label ORDER BY n) FROM jsonb_array_elements(now -> 'labels') WITH ORDINALITY AS l (label, n)
                     WHERE was -> 'labels' @> label)
            THEN format('the values of the enum column %s have changed', was ->> 'name') END)
        FROM ROWS FROM (jsonb_array_elements(recorded -> 'columns'), jsonb_array_elements(current -> 'columns'))
             AS pairs (was, now));
END $$;

UPDATE bgops.background_operation_workers SET key_order = bgops.key_order(relation, walk -> 'columns')
WHERE bounded AND finished_at IS NULL;
