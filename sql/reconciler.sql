-- Comparing a derived table with its query. bgops/reconciler/comparison.py supplies the column lists.

-- name: columns
-- A value is compared as the column would store it, or a rounded number would be rewritten forever. Text is
-- not cast to its length, which would silently truncate it; the write fails instead.
SELECT attname::text AS name, 'c' || attnum AS alias, format_type(base.oid, -1) AS bare_type,
       format_type(base.oid, CASE WHEN coalesce(element.typcategory, base.typcategory) IN ('S', 'V') THEN -1
                                  ELSE greatest(atttypmod, t.typtypmod) END) AS stored_type,
       coalesce((SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                 WHERE oid = attcollation), '') AS collate,
       CASE WHEN base.typname = 'json' THEN '::jsonb'
            WHEN base.typcategory = 'G' OR base.typname IN ('xml', '_json', '_xml', '_point') THEN '::text'
            ELSE '' END AS compared,
       attnotnull AND NOT atthasdef AND attidentity = '' AND t.typdefault IS NULL AS is_required
FROM pg_attribute
JOIN pg_type t ON t.oid = atttypid
JOIN pg_type base ON base.oid = CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.oid END
LEFT JOIN pg_type element ON element.oid = base.typelem
WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped;

-- name: normalised
SELECT ARRAY(SELECT DISTINCT to_jsonb(value) #>> '{}' FROM unnest(%(values)s) AS value ORDER BY 1);

-- name: difference
bgops_expected AS MATERIALIZED (
    SELECT %(expected_columns)s FROM (%(expected)s) AS q WHERE %(expected_scope)s
), bgops_unsound AS MATERIALIZED (
    SELECT jsonb_build_object('rows', count(*), 'is_null', num_nulls(%(keys)s) > 0, 'key', ROW(%(keys)s)::text) AS found
    FROM bgops_expected GROUP BY %(keys)s HAVING count(*) > 1 OR num_nulls(%(keys)s) > 0 LIMIT 1
), bgops_difference AS MATERIALIZED (
    SELECT %(keys)s %(values)s, e.%(first_key)s IS NOT NULL AS is_expected, a.%(first_key)s IS NOT NULL AS is_present
    FROM bgops_expected e FULL JOIN (SELECT %(actual_columns)s FROM %(table)s t WHERE %(actual_scope)s) a
    USING (%(keys)s)
    WHERE num_nulls(%(keys)s) = 0 AND (e.%(first_key)s IS NULL OR a.%(first_key)s IS NULL OR %(unequal)s)
);

-- name: drift
WITH %(difference)s
SELECT (SELECT found FROM bgops_unsound) AS unsound, (SELECT count(*) FROM bgops_difference) AS rows,
       ARRAY(SELECT to_jsonb(%(by)s) #>> '{}' FROM bgops_difference GROUP BY %(by)s ORDER BY %(by)s) AS values;

-- name: update
UPDATE %(table)s t SET %(changes)s FROM bgops_writes d WHERE d.is_expected AND d.is_present AND %(same_row)s RETURNING 1;

-- name: compare
-- Gives two rows: a summary for the runner, and then the difference, which stays on the server for `write`.
-- A difference with too many rows or bytes is split into parts by one column. A value that spans a split
-- becomes its own part, so there are always at least two parts.
WITH %(difference)s, bgops_size AS MATERIALIZED (
    SELECT count(*) AS rows,
           least(%(most)s, greatest(1, count(*) * %(most_bytes)s / greatest(1, sum(pg_column_size(d.*))))) AS most
    FROM bgops_difference d
), bgops_parts AS (
    SELECT array_agg(to_jsonb(value) #>> '{}' ORDER BY value) AS texts
    FROM (SELECT %(by)s AS value, count(*) AS rows, (sum(count(*)) OVER (ORDER BY %(by)s))::bigint AS so_far
          FROM bgops_difference WHERE (SELECT rows > most FROM bgops_size) GROUP BY %(by)s) AS counted,
         (SELECT most FROM bgops_size) AS size
    GROUP BY (so_far - rows) / most, (so_far - 1) / most
)
SELECT (SELECT found FROM bgops_unsound) AS unsound, (SELECT rows FROM bgops_size) AS rows,
       (SELECT jsonb_agg(CASE WHEN %(is_listed)s OR cardinality(texts) = 1 THEN to_jsonb(texts)
                              ELSE jsonb_build_object('from', texts[1], 'to', texts[cardinality(texts)]) END)
        FROM bgops_parts) AS parts,
       NULL::record[] AS writes
UNION ALL
SELECT NULL, NULL, NULL, array_agg(ROW(%(typed)s, is_expected, is_present)) FROM bgops_difference;

-- name: open_comparison
DECLARE bgops_comparison NO SCROLL CURSOR FOR %(compare)s;
FETCH bgops_comparison;

-- name: write
WITH bgops_writes AS MATERIALIZED (
    SELECT * FROM unnest(%(writes)s) AS d (%(definitions)s, is_expected boolean, is_present boolean)
), bgops_deleted AS (
    DELETE FROM %(table)s t USING bgops_writes d WHERE NOT d.is_expected AND %(same_row)s RETURNING 1
), bgops_updated AS (
    %(update)s
), bgops_inserted AS (
    INSERT INTO %(table)s (%(columns)s) SELECT %(aliases)s FROM bgops_writes d WHERE NOT d.is_present RETURNING 1
)
SELECT (SELECT count(*) FROM bgops_deleted) + (SELECT count(*) FROM bgops_updated)
       + (SELECT count(*) FROM bgops_inserted);

-- name: write_block
-- One block is one statement, so one timeout covers all of it. Deferred triggers would otherwise run in COMMIT,
-- which no timeout covers.
#variable_conflict use_variable
DECLARE
    bgops_cursor refcursor := 'bgops_comparison';
    bgops_compared record;
    bgops_written bigint;
BEGIN
    FETCH bgops_cursor INTO bgops_compared;
    CLOSE bgops_cursor;
    %(write)s INTO bgops_written;
    SET CONSTRAINTS ALL IMMEDIATE;
    %(count)s;
    PERFORM set_config('bgops.rows_written', bgops_written::text, true);
END;

-- name: write_within
SET LOCAL statement_timeout = %(milliseconds)s;
DO %(block)s;
SET LOCAL statement_timeout = 0;
SELECT current_setting('bgops.rows_written')::bigint AS written;
