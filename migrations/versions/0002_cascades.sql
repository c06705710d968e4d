CREATE TABLE bgops.partly_deleted (
    operation_id bigint NOT NULL,
    root text NOT NULL,
    PRIMARY KEY (operation_id, root)
);
COMMENT ON TABLE bgops.partly_deleted IS 'The rows that a --cascade has deleted children of, and has not yet deleted.';

-- Orders rows so that each comes after all that refer to it, with the rows of a cycle side by side. This is the
-- path-based search for strongly connected components.
--
-- Rows are numbered from 1. Each pair of `parents` and `children` is one reference, and they are sorted by parent. The
-- search begins at each of `starts` in turn. For each row that it reaches, it returns the start that reached it, its
-- place in the order, and how many rows of its cycle come before and after it.
CREATE FUNCTION bgops.children_first(row_count bigint, starts integer[], parents integer[], children integer[])
RETURNS TABLE (node integer, start integer, place integer, before integer, after integer)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    next_edge integer[];
    stacked_at integer[];  -- 0 until a row is reached, and -1 once it has been returned
    stack integer[] := '{}';
    path integer[] := '{}';
    cycle_starts integer[] := '{}';
    top integer := 0;
    depth integer := 0;
    cycles integer := 0;
    current integer;
    child integer;
    edge integer;
BEGIN
    -- The arrays take about 60 bytes of the server's memory for each row.
    IF row_count > 10000000 THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            'more than 10 million of the rows to delete refer to each other, which is too many to put in order; '
            'cancel the operation, and delete them in parts with narrower filters';
    END IF;
    next_edge := array_fill(0, ARRAY[row_count::integer]);
    stacked_at := array_fill(0, ARRAY[row_count::integer]);
    FOR n IN REVERSE cardinality(parents) .. 1 LOOP
        next_edge[parents[n]] := n;
    END LOOP;
    place := 0;
    FOREACH start IN ARRAY starts LOOP
        child := start;
        LOOP
            IF stacked_at[child] = 0 THEN
                top := top + 1;
                stack[top] := child;
                stacked_at[child] := top;
                depth := depth + 1;
                path[depth] := child;
                cycles := cycles + 1;
                cycle_starts[cycles] := top;
            ELSIF stacked_at[child] > 0 THEN
                WHILE cycle_starts[cycles] > stacked_at[child] LOOP
                    cycles := cycles - 1;
                END LOOP;
            END IF;
            EXIT WHEN depth = 0;
            current := path[depth];
            edge := next_edge[current];
            IF parents[edge] = current THEN
                next_edge[current] := edge + 1;
                child := children[edge];
                CONTINUE;
            END IF;
            child := NULL;
            depth := depth - 1;
            IF cycle_starts[cycles] = stacked_at[current] THEN
                FOR n IN cycle_starts[cycles] .. top LOOP
                    node := stack[n];
                    place := place + 1;
                    before := n - cycle_starts[cycles];
                    after := top - n;
                    stacked_at[node] := -1;
                    RETURN NEXT;
                END LOOP;
                top := cycle_starts[cycles] - 1;
                cycles := cycles - 1;
            END IF;
        END LOOP;
    END LOOP;
END $$;
