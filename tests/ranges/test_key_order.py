"""A cursor is valid only in the order in which its keys were walked."""

import pytest

from tests.support import dumps
from tests.support.counters import counts, ok

BUMP = "UPDATE t SET n = n + 1"
WORDS = """
    CREATE TABLE t (id text PRIMARY KEY, n int NOT NULL DEFAULT 0);
    INSERT INTO t SELECT CASE i % 2 WHEN 0 THEN upper(md5(i::text)) ELSE md5(i::text) END
    FROM generate_series(1, 90) i"""
NUMBERS = """
    CREATE TABLE t (gone int, id int PRIMARY KEY, other int NOT NULL UNIQUE, n int NOT NULL DEFAULT 0);
    INSERT INTO t SELECT 0, i, 91 - i FROM generate_series(1, 90) i;
    ALTER TABLE t DROP gone"""
SIZES = """
    CREATE TYPE size AS ENUM ('small', 'medium', 'large');
    CREATE TABLE t (size size, id int, n int NOT NULL DEFAULT 0, PRIMARY KEY (size, id));
    INSERT INTO t SELECT size, i FROM unnest(enum_range(NULL::size)) size, generate_series(1, 30) i"""
SWAP = "ALTER TABLE t RENAME id TO old_id; ALTER TABLE t RENAME other TO id"
REORDER = """
    ALTER TYPE size RENAME TO old_size;
    CREATE TYPE size AS ENUM ('large', 'small', 'medium');
    ALTER TABLE t ALTER size TYPE size USING size::text::size;
    DROP TYPE old_size"""


def do_some(db, setup):
    db.execute(setup)
    db.cli("run", BUMP, "--canary", 20, "--batch-size", 10)
    ok(db, "resume", 1)
    assert counts(db) == {1: 20, 0: 70}


def fail_and_do_the_rest(db):
    """Follows the error's advice, requires every row to be done once, and returns the error."""
    assert db.cli("finalize", 1).returncode == 1
    assert counts(db) == {1: 20, 0: 70}
    failed = db.show(1)
    assert "Keys left" in ok(db, "show", 1)
    ok(db, "cancel", 1)
    assert db.show(1)["keys_left"] == failed["keys_left"]
    ok(db, "run", f"{BUMP} WHERE {' OR '.join(failed['keys_left'])}")
    assert counts(db) == {1: 90}
    return failed["error"]


@pytest.mark.parametrize(
    ("setup", "change", "cause"),
    [
        pytest.param(NUMBERS, SWAP, "another column of public.t has taken the name id", id="another column"),
        pytest.param(SIZES, REORDER, "no longer valid", id="recreated enum"),
        pytest.param(
            NUMBERS,
            "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL); INSERT INTO t TABLE old",
            "and replaced",
            id="replaced table",
        ),
    ],
)
def test_a_changed_order_fails_the_operation_and_show_gives_the_rest(db, setup, change, cause):
    do_some(db, setup)
    db.execute(change)
    assert cause in fail_and_do_the_rest(db)


def test_a_restore_under_another_collation_fails_the_operation_and_show_gives_the_rest(icu_server):
    icu_server.skip_before(15, "an ICU collation for a whole database")
    with icu_server.database(installed=False) as before, icu_server.database(installed=False) as after:
        ok(dumps.recreate(before, "LOCALE 'C'"), "install")
        do_some(before, WORDS)
        dumps.restore(before, dumps.recreate(after, "LOCALE_PROVIDER icu ICU_LOCALE 'en' LOCALE 'C'"))
        assert "the collation of id has changed from C to ICU en" in fail_and_do_the_rest(after)


def test_a_new_collation_for_the_column_fails_the_operation_and_show_gives_the_rest(icu_db):
    do_some(icu_db, WORDS.replace("text PRIMARY", 'text COLLATE "en-x-icu" PRIMARY'))
    icu_db.execute('ALTER TABLE t ALTER id TYPE text COLLATE "C"')
    assert 'to text COLLATE "C"' in fail_and_do_the_rest(icu_db)


@pytest.mark.parametrize("setup", [NUMBERS, WORDS, SIZES], ids=["dropped column", "text", "enum"])
def test_a_plain_restore_is_no_change_of_order(db, bare_db, setup):
    do_some(db, setup)
    dumps.restore(db, bare_db)
    ok(bare_db, "run", BUMP)
    assert counts(bare_db) == {1: 90}


@pytest.mark.parametrize(
    "change",
    ["ALTER TYPE size ADD VALUE 'tiny' BEFORE 'small'", "ALTER TABLE t ADD note text", "VACUUM FULL t"],
)
def test_a_change_that_keeps_the_order_does_not_stop_the_operation(db, change):
    do_some(db, SIZES)
    db.execute(change)
    ok(db, "finalize", 1)
    assert counts(db) == {1: 90}
