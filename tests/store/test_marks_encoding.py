"""Registries and reconcilers in databases that are not UTF-8."""

from collections.abc import Iterator

import pytest

from tests.support import Cluster, Database
from tests.support.reconciling import declare, fill, refreshes, schedule
from tests.support.registries import Files


@pytest.fixture(params=["LATIN1", "SQL_ASCII"])
def db(server: Cluster, request: pytest.FixtureRequest) -> Iterator[Database]:
    with server.database(installed=False) as database:
        server.execute(f"DROP DATABASE {database.name} WITH (FORCE)")
        server.execute(
            f"CREATE DATABASE {database.name} OWNER app TEMPLATE template0 ENCODING {request.param} LOCALE 'C'"
        )
        server.execute(f"ALTER DATABASE {database.name} SET client_encoding = UTF8")
        database.ok("install")
        yield database


def test_an_items_failure_is_recorded_whatever_its_characters(db: Database) -> None:
    def fail(key: int) -> bool:
        raise ValueError("it can\u2019t" + "\u20ac" * 2000)

    files = Files(db, verifies=True)
    files.sync.answer = lambda key: key == 2 or fail(key)
    files.verify.answer = fail
    files.mark([1, 2])
    files.schedule()
    start = r"ValueError: it can\u2019t"
    stored = files.column(f"left(coalesce(last_sync_failure, verification_failure), {len(start)})")
    assert stored == {1: start, 2: start}
    assert start in db.ok("registry", "status", "items")


def test_a_refreshs_failure_is_recorded_whatever_its_characters(db: Database) -> None:
    fill(db)
    db.execute("""
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refusé'; END $$;
        CREATE TRIGGER fail BEFORE DELETE ON access FOR EACH ROW EXECUTE FUNCTION fail();
        DELETE FROM members""")
    declare(db).mark(db.connect(), {})
    schedule(db)
    assert db.rows("SELECT attempts, left(error, 5) FROM bgops.marks") == [(1, "refus")]


def test_a_scope_may_have_any_character_that_the_database_stores(db: Database) -> None:
    db.execute("CREATE TABLE words (word text PRIMARY KEY)")
    words = declare(db, "SELECT 'café' AS word", table="words", key="word", sweep=None)
    words.mark(db.connect(), {"word": "café"})
    assert refreshes(schedule(db)) == [1]
    assert db.rows("TABLE words") == [("café",)]
