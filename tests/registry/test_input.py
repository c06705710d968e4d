"""A registry's table, and mistakes in its declaration, its keys and its functions."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import bgops
from tests.support import Database, wait_until
from tests.support.oracle import refusal
from tests.support.registries import Files, schedule

SHAPE = """
    SELECT concat_ws(' ', ordinal_position, column_name, data_type, is_nullable, column_default)
    FROM information_schema.columns WHERE table_name = 'items'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE tablename = 'items' ORDER BY 1"""


def test_the_table_in_metadata_is_the_one_that_create_makes(db: Database) -> None:
    engine = sa.create_engine(db.url.replace("postgresql", "postgresql+psycopg"), poolclass=sa.NullPool)
    for key_type in (int, "integer", sa.Uuid, sa.Text()):
        registry, metadata = bgops.Registry("items", key_type=key_type), sa.MetaData()
        registry.table(metadata)
        with engine.begin() as connection:
            registry.create(connection)
            created = connection.exec_driver_sql(SHAPE).all()
            assert compare_metadata(MigrationContext.configure(connection), metadata) == []
            metadata.drop_all(connection)
            metadata.create_all(connection)
            assert (connection.exec_driver_sql(SHAPE).all(), len(created)) == (created, 22)
            metadata.drop_all(connection)


def test_two_processes_may_create_the_table_at_once(db: Database) -> None:
    registry, first = bgops.Registry("items"), db.connect(autocommit=False)
    registry.create(first)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(registry.create, db.connect())
        waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = %s"
        wait_until(lambda: db.value(waits, [db.name]), "the second to wait")
        first.commit()
        assert second.exception(30) is None


@pytest.mark.parametrize(
    "given",
    [
        {"capacity": 0},
        {"capacity": "25"},
        {"timeout": "soon"},
        {"sync_every": -1},
        {"verify_every": 0},
        {"key_type": float},
        {"key_type": ["bigint"]},
        {"source": "files"},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(given: dict[str, Any]) -> None:
    with pytest.raises(bgops.Error, match=next(iter(given))):
        bgops.Registry("items", **given)


def test_an_async_function_is_refused() -> None:
    async def copy(key: int) -> None: ...

    with pytest.raises(bgops.Error, match="plain function"):
        bgops.Registry("items").sync(copy)


def test_a_key_of_the_wrong_type_is_refused_and_leaves_the_transaction_usable(db: Database) -> None:
    connection = db.connect(autocommit=False)
    for key_type, good, wrong in (
        ("bigint", 1, ["1", 1.0, True, None, 2**63, (1, 2)]),
        ("uuid", "0" * 32, [1, "abc"]),
        ("text", "a", [1, b"a", "a" * 2001, "\udcff"]),
    ):
        registry = bgops.Registry(f"of_{key_type}", key_type=key_type)
        registry.create(connection)
        for key in wrong:
            with pytest.raises(bgops.Error, match=f"is not a key of type {key_type}"):
                registry.mark(connection, [good, key])
    assert connection.execute("SELECT count(*) FROM bgops.marks").fetchone() == (0,)


def test_a_wrong_table_is_named_everywhere_and_stops_no_other_registry(db: Database) -> None:
    good, connection = Files(db), db.connect()
    db.execute("CREATE TABLE plain (id bigint PRIMARY KEY, state smallint)")
    bgops.Registry("by_uuid", key_type="uuid").create(connection)
    for number, (table, message) in enumerate(
        {"absent": "does not exist", "plain": "lacks verification_state", "by_uuid": "is uuid"}.items()
    ):
        wrong = bgops.Registry(table)
        wrong.sync(print)
        with pytest.raises(bgops.Error, match=message):
            wrong.mark(connection, 1)
        good.mark(number)
        result = schedule(db, wrong, good.registry)
        assert (result.returncode, message in result.stderr) == (2, True)
    assert good.sync.calls == [0, 1, 2]
    assert "lacks verification_state" in refusal(db, "registry", "status", "plain")
    assert "has no sync function" in schedule(db, bgops.Registry("items")).stderr


def test_a_wrong_source_or_event_table_is_reported_and_stops_no_item(db: Database) -> None:
    db.execute("""
        CREATE TABLE files (id uuid PRIMARY KEY);
        CREATE TABLE events (id bigserial, file_id bigint); ALTER SEQUENCE events_id_seq CACHE 20""")
    files = Files(db, source="files.id")
    for table, key in (("absent", "file_id"), ("files", "id"), ("events", "file"), ("events", "file_id")):
        files.registry.follow(table, key=key)
    files.mark(1)
    log = files.schedule(code=2)
    for message in ("correct source=", "absent", "no integer column id", "no column file ", "CACHE 1"):
        assert message in log
    assert files.column("state") == {1: 2}


def test_a_mark_that_the_users_constraint_refuses_stops_no_other(db: Database) -> None:
    files = Files(db)
    db.execute("ALTER TABLE items ADD CHECK (id <> 3)")
    files.mark(range(6))
    assert "a mark was dropped" in files.schedule(code=2)
    assert files.column("state") == dict.fromkeys([0, 1, 2, 4, 5], 2)


def test_functions_that_raise_or_return_nonsense_fail_only_their_item(db: Database) -> None:
    def shout() -> None:
        raise ValueError("\0\udcff" + "x" * 5000)

    files = Files(db, verifies=True)
    syncs = {1: lambda: sys.exit(3), 2: shout, 3: lambda: False}
    files.sync.answer = lambda key: syncs.get(key, lambda: None)()
    files.verify.answer = lambda key: {4: None, 5: "yes", 6: True}[key]
    files.mark(range(1, 8))
    files.schedule()
    assert files.column("coalesce(last_sync_failure, verification_failure, verification_state::text)") == {
        1: "SystemExit: 3",
        2: "ValueError:  ?" + "x" * 986,
        3: "the sync function returned False",
        4: "the verify function returned NoneType, not True or False",
        5: "the verify function returned str, not True or False",
        6: "2",
        7: "KeyError: 7",
    }
