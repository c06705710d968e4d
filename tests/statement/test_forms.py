"""Each form of statement leaves what it would have left if run whole."""

import pytest

from tests.support import Database
from tests.support.oracle import run_and_compare, start_over

SHOP = """
    CREATE TABLE shelves (id int PRIMARY KEY, label text, n int NOT NULL DEFAULT 0);
    INSERT INTO shelves SELECT g, 'shelf ' || g FROM generate_series(1, 4) g;
    CREATE TABLE books (id int PRIMARY KEY, shelf int, n int NOT NULL DEFAULT 0, title text, marks int[]);
    INSERT INTO books SELECT g, nullif(g % 6, 0), 0, 'b' || g, ARRAY[g, 1, 2] FROM generate_series(1, 20) g;
    CREATE TABLE sold (id int PRIMARY KEY, shelf int, n int, title text, marks int[]);
    INSERT INTO sold VALUES (100, 1, 5, 'old', NULL);
"""
BUMP = "UPDATE books SET n = n + 1"

PLAIN = {
    "an alias": "UPDATE books AS b SET n = b.n + 1 WHERE b.shelf = 2",
    "an alias that is another table's name": "UPDATE books shelves SET n = n + 1 WHERE shelves.id > 3",
    "a schema in column names": "UPDATE public.books SET n = n + 1 WHERE public.books.id < 9",
    "ONLY with brackets": "DELETE FROM ONLY (books) WHERE shelf = 1",
    "a star after the table": "UPDATE books * SET n = n + 1",
    "OR and NOT": f"{BUMP} WHERE id = 1 OR NOT shelf < 4 OR shelf IS NULL",
    "IS DISTINCT FROM in SET": "UPDATE books SET n = n + 1, title = shelf IS DISTINCT FROM 2",
    "FROM inside functions": f"{BUMP}, title = substring(title FROM 2) WHERE trim('b' FROM title) > '12'",
    "a row assignment": "UPDATE books SET (shelf, title) = (SELECT id + 1, label FROM shelves WHERE id = shelf)",
    "an array slice and element": "UPDATE books SET marks[2:3] = marks[1:2], n = n + marks[2] WHERE id > 2",
    "nested and closing comments": f"-- it's first\n/* a /* WHERE */ ; */ {BUMP} WHERE id > 4 -- ; OR true",
    "comments between keywords": f"{BUMP} WHERE id NOT /* not */ IN (3, 4) AND shelf IS -- is\n NOT NULL",
    "stray semicolons": f";{BUMP};; -- done\n",
    "no spaces": 'UPDATE"books"SET"n"=n+1 WHERE(id>3)AND(title<>\'b5\')RETURNING"id"',
    "placeholders of other tools": f"{BUMP}, title = '%s %(x)s :name $1 ? {{0}}' WHERE id % 2 = 0",
    "a closing dollar string": f"{BUMP}, title = $a$ WHERE '; $$ $a$",
    "a closing escape string": BUMP + r", title = E'\' WHERE \\'",
    "a closing Unicode string": BUMP + r", title = U&'!00e9' UESCAPE '!'",
    "a closing Unicode name": f'{BUMP} WHERE 3 < U&"\\0069d"',
    "a closing bit string": f"{BUMP} WHERE id::bit(8) > X'07'",
    "a string continued on the next line": f"{BUMP}, title = 'one' -- and\n ' two'",
    "wide characters before the filter": f"/* 書 */ {BUMP}, title = '📚 é' WHERE id BETWEEN 3 AND 17",
    "RETURNING": f"{BUMP} WHERE id > 2 RETURNING *, n AS where",
    "several matches in FROM": "UPDATE books b SET n = b.n + 1 FROM shelves s WHERE s.id >= b.shelf",
    "an outer join in FROM": """
        UPDATE books SET n = books.n + 1 FROM shelves s LEFT JOIN sold ON sold.shelf = s.id
        WHERE s.id = books.shelf AND sold.id IS NULL""",
    "USING within USING": "DELETE FROM books b USING shelves JOIN shelves o USING (id) WHERE o.id = b.shelf",
    "a bound on another table's id": """
        UPDATE books SET n = books.n + 1 FROM shelves WHERE shelves.id < 3 AND shelves.id = books.shelf""",
    "VALUES": "UPDATE books SET n = n + v.d FROM (VALUES (2, 5), (19, 7)) v (id, d) WHERE v.id = books.id",
    "an aggregate and LIMIT over another table": f"""
        {BUMP} + (SELECT count(*) FILTER (WHERE id > 1) FROM shelves)
        WHERE shelf IN (SELECT id FROM shelves ORDER BY id DESC LIMIT 2)""",
    "a recursive WITH": f"""
        WITH RECURSIVE odd (k) AS (SELECT 1 UNION ALL SELECT k + 2 FROM odd WHERE k < 15) CYCLE k SET c USING p
        {BUMP} WHERE id IN (SELECT k FROM odd) RETURNING id""",
    "a WITH query named as the target": f"WITH books AS (SELECT 7 AS k) {BUMP} WHERE id > (SELECT k FROM books)",
    "a move": "WITH gone AS (DELETE FROM books WHERE id % 3 > 0 RETURNING *) INSERT INTO sold TABLE gone",
    "a move through a second query": """
        WITH gone AS (DELETE FROM books WHERE id > 2 RETURNING id, shelf),
             named AS (SELECT gone.id, label FROM gone LEFT JOIN shelves s ON s.id = shelf)
        INSERT INTO sold (id, title) SELECT * FROM named RETURNING id""",
    "a delete that follows a delete": """
        WITH gone AS (DELETE FROM books WHERE id > 15 RETURNING shelf)
        DELETE FROM shelves WHERE id IN (SELECT shelf FROM gone)""",
    "a hand-placed range": f"{BUMP} WHERE (id < 5 OR id > 9) AND (:batch AND shelf > 1)",
    "a long list": f"{BUMP} WHERE id IN ({', '.join(map(str, range(2, 6000, 3)))})",
    "a filter bracketed at every AND": f"{BUMP} WHERE {'(' * 1100}id > 3{' AND n < 9)' * 1100}",
}

PLACED = {
    "a copy": "INSERT INTO sold SELECT * FROM books WHERE :batch",
    "a copy in order": "INSERT INTO sold SELECT * FROM books b WHERE b.id > 4 AND :batch ORDER BY title FOR SHARE",
    "an upsert": """
        INSERT INTO shelves SELECT id, title FROM books WHERE :batch
        ON CONFLICT (id) DO UPDATE SET n = shelves.n + 1""",
    "a copy of what is missing": "INSERT INTO shelves SELECT id, title FROM books WHERE :batch ON CONFLICT DO NOTHING",
    "the kept side of an outer join": """
        INSERT INTO sold (id, title) SELECT b.id, label FROM shelves s RIGHT JOIN books b ON s.id = b.shelf
        WHERE :batch""",
    "several rows from each": "INSERT INTO sold (id) SELECT id * 1000 + generate_series(1, 3) FROM books WHERE :batch",
    "a lateral aggregate": """
        INSERT INTO sold (id, n) SELECT b.id, c FROM books b,
        LATERAL (SELECT count(*) AS c FROM shelves WHERE id <= b.shelf) x WHERE :batch""",
    "a WITH query": "WITH b AS (SELECT * FROM books WHERE :batch) INSERT INTO sold SELECT * FROM b WHERE id > 3",
    "a join on the walked key": "UPDATE shelves s SET n = s.n + 1 FROM books b WHERE :batch AND b.id = s.id",
    "a flag set by any of several rows": "UPDATE shelves SET n = 1 FROM books WHERE :batch AND shelf = shelves.id",
    "EXISTS": "DELETE FROM shelves s WHERE EXISTS (SELECT FROM books WHERE :batch AND shelf = s.id AND title > 'b7')",
}


@pytest.fixture
def shop(shared: Database) -> Database:
    return start_over(shared, SHOP)


@pytest.mark.parametrize("form", PLAIN)
def test_a_statement_does_in_batches_what_it_does_whole(shop: Database, form: str) -> None:
    assert run_and_compare(shop, PLAIN[form], "--batch-size", 4)["batches"] > 1


@pytest.mark.parametrize("form", PLACED)
def test_a_statement_with_a_placed_range_does_what_it_does_whole(shop: Database, form: str) -> None:
    assert run_and_compare(shop, PLACED[form], "--table", "books", "--batch-size", 4)["batches"] > 1


def test_a_merge_takes_its_source_in_batches(shop: Database) -> None:
    merge = """
        MERGE INTO shelves s USING (SELECT id, title FROM books WHERE :batch) b ON s.id = b.id
        WHEN MATCHED AND b.id = 2 THEN DELETE
        WHEN MATCHED THEN UPDATE SET n = n + 1
        WHEN NOT MATCHED THEN INSERT VALUES (b.id, b.title)"""
    if shop.cluster.version < 15:
        assert "the server rejects" in shop.cli("run", merge, "--table", "books").stderr
    else:
        assert run_and_compare(shop, merge, "--table", "books", "--batch-size", 3)["rows_changed"] == 20


def test_a_select_calls_its_function_once_for_each_row(shop: Database) -> None:
    shop.execute("CREATE FUNCTION sell(int) RETURNS void LANGUAGE sql AS 'INSERT INTO sold VALUES ($1)'")
    run_and_compare(shop, "SELECT sell(id) FROM books WHERE :batch", "--table", "books", "--batch-size", 6)


def test_a_move_counts_each_row_once(shop: Database) -> None:
    report = run_and_compare(shop, PLAIN["a move"], "--batch-size", 5)
    assert (report["rows_examined"], report["rows_changed"], report["batches"]) == (20, 14, 4)


def test_the_range_mark_is_plain_text_in_strings_comments_and_slices(shop: Database) -> None:
    shop.execute("ALTER TABLE books ADD batch int DEFAULT 2")
    assert shop.cli("run", f"{BUMP}, title = ':batch', marks = marks[1:batch] /* :batch */").returncode == 0
    assert shop.rows("SELECT DISTINCT n, title, cardinality(marks) FROM books") == [(1, ":batch", 2)]


def test_awkward_names_are_quoted_wherever_they_go(shop: Database) -> None:
    shop.execute("""
        CREATE TABLE "a.B ""%s' \\" ("Key, {0}" text, "where" int, set int, PRIMARY KEY ("Key, {0}", "where"));
        INSERT INTO "a.B ""%s' \\" SELECT g / 3, g, 0 FROM generate_series(1, 9) g""")
    statement = 'UPDATE "a.B ""%s\' \\" SET set = set + 1 WHERE "where" > 1'
    run_and_compare(shop, statement, "--key", '"Key, {0}",where', "--batch-size", 2)


def test_rows_that_move_to_another_partition_are_met_once(shop: Database) -> None:
    shop.execute("""
        CREATE TABLE loans (id int NOT NULL, stage int, n int) PARTITION BY LIST (stage);
        CREATE TABLE loans_new PARTITION OF loans FOR VALUES IN (0);
        CREATE TABLE loans_rest PARTITION OF loans DEFAULT;
        CREATE INDEX ON loans (id);
        INSERT INTO loans SELECT g / 2, g % 2, 0 FROM generate_series(1, 20) g""")
    run_and_compare(shop, "UPDATE loans SET stage = 1 - stage, n = n + 1", "--key", "id", "--batch-size", 3)


def test_a_cascade_that_the_filter_follows_by_its_key_is_no_self_read(shop: Database) -> None:
    shop.execute("""
        CREATE TABLE copies (id int PRIMARY KEY, book int REFERENCES books ON DELETE CASCADE);
        CREATE TABLE loans (copy int REFERENCES copies ON DELETE CASCADE);
        INSERT INTO copies SELECT g, g FROM generate_series(1, 15) g;
        INSERT INTO loans SELECT generate_series(1, 15, 2)""")
    lent = "SELECT FROM copies c JOIN loans l ON l.copy = c.id WHERE c.book = books.id"
    run_and_compare(shop, f"DELETE FROM books WHERE EXISTS ({lent})", "--batch-size", 3)


def test_the_defaults_of_a_role_mean_what_they_mean_in_psql(db: Database) -> None:
    db.execute(f"""
        CREATE SCHEMA "Mine";
        CREATE TABLE visits (at timestamptz PRIMARY KEY, note text);
        CREATE TABLE "Mine".visits (LIKE visits INCLUDING ALL);
        INSERT INTO visits SELECT generate_series(timestamptz '2024-03-01', '2024-04-09', '41 hours');
        INSERT INTO "Mine".visits TABLE visits;
        ALTER ROLE app IN DATABASE {db.name} SET search_path = "$user", "Mine", public;
        ALTER ROLE app IN DATABASE {db.name} SET DateStyle = 'SQL, DMY';
        ALTER ROLE app IN DATABASE {db.name} SET TimeZone = 'Asia/Kolkata';
        ALTER ROLE app IN DATABASE {db.name} SET IntervalStyle = sql_standard;
        ALTER ROLE app IN DATABASE {db.name} SET extra_float_digits = -3;
        ALTER ROLE app IN DATABASE {db.name} SET default_transaction_isolation = serializable""")
    statement = """
        UPDATE visits SET note = concat(note, at, interval '-1 2:00', 1 / 3::float8) WHERE at < '03/04/2024'"""
    assert run_and_compare(db, statement, "--batch-size", 4, "--parallel", 2)["rows_changed"] == 20


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_need_not_be_in_utf8(bare_db: Database, encoding: str) -> None:
    bare_db.cluster.execute(f"DROP DATABASE {bare_db.name}")
    bare_db.cluster.execute(
        f"CREATE DATABASE {bare_db.name} OWNER app TEMPLATE template0 ENCODING {encoding} LOCALE 'C'"
    )
    assert bare_db.cli("install").returncode == 0
    with bare_db.connect() as connection:
        connection.execute("SET client_encoding = UTF8")
        connection.execute("""
            CREATE TABLE "cafés" ("clé" text PRIMARY KEY, note text);
            INSERT INTO "cafés" SELECT 'é' || g, '' FROM generate_series(1, 9) g""")
    run_and_compare(bare_db, "UPDATE cafés SET note = note || 'ß' WHERE clé > 'é2'", "--batch-size", 2)
