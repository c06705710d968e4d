"""The deploy gate works as the migration's role, even behind PgBouncer, and leaves that role to nobody else."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.ext.asyncio import create_async_engine

import bgops.alembic
from bgops.adapters import callers
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from tests.support import counters

OWNER = 'the "Owner" \\ 100%'
QUOTED = '"the ""Owner"" \\ 100%"'
WHO = "SELECT current_user::text AS role"


@pytest.fixture
def owned(own_server):
    """The role `other` can log in, and has no rights until it sets its role to the owner."""
    server = own_server()
    server.execute(
        f"CREATE ROLE {QUOTED} IN ROLE app; ALTER ROLE other NOINHERIT; GRANT {QUOTED} TO other",
    )
    with server.database() as db:
        db.execute(
            "CREATE TABLE t (id int PRIMARY KEY, who text); INSERT INTO t SELECT generate_series(1, 50)"
        )
        yield db


@pytest.mark.parametrize(("is_pooled", "driver"), [(True, "psycopg"), (True, "psycopg2"), (False, "psycopg")])
def test_the_gate_works_as_the_role_of_the_migration(owned, pgbouncer, is_pooled, driver):
    route = pgbouncer(owned, pool_size=1) if is_pooled else owned
    pacing = ["--batch-size", 10, "--vacuum-every", "20%", "--hold-while", "SELECT count(*) = 0 FROM t"]
    owned.ok("enqueue", "UPDATE t SET who = current_user WHERE who IS NULL", "--name", "fill", *pacing)
    engine = sa.create_engine(route.url_for("other").replace("://", f"+{driver}://"), poolclass=sa.NullPool)

    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        connection.exec_driver_sql(f"SET LOCAL ROLE {QUOTED}", execution_options={"no_parameters": True})
        bgops.alembic.ensure_finished("fill", verify=True)
        assert connection.exec_driver_sql(WHO).scalar() == OWNER

    assert owned.rows("SELECT who, count(*) FROM t GROUP BY who") == [(OWNER, 50)]
    assert route.value(WHO, role="other") == "other"
    # VACUUM runs outside any transaction, so behind a pooler it has only the rights of the login role.
    details = [event["detail"] or "" for event in owned.show("fill")["history"]]
    assert any("cannot vacuum" in detail for detail in details) == is_pooled


def test_every_statement_has_the_role_and_the_next_client_never_does(owned, pgbouncer):
    pooled = pgbouncer(owned, pool_size=1)
    caller, neighbour = pooled.connect("other"), pooled.connect("other")
    with caller.transaction():
        caller.execute(f"SET LOCAL ROLE {QUOTED}")
        url = callers.adapt(caller).conninfo()

    def in_transaction():
        with connection.transaction(read_only=True):
            return connection.run(WHO).rows[0]["role"]

    def failing():
        with pytest.raises(DatabaseError) as caught:
            connection.run("SELECT current_user::text::int")
        return OWNER if OWNER in str(caught.value) else None

    with Connection(url) as connection:
        for ask in (
            lambda: connection.run(WHO).rows[0]["role"],
            lambda: connection.first_row(WHO)[0],
            in_transaction,
            failing,
        ):
            assert ask() == OWNER
            assert neighbour.execute(WHO).fetchone() == ("other",)


def test_the_plugin_can_be_imported_before_alembic():
    script = "import bgops.store.autogenerate, alembic"
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_gate_takes_asyncpgs_own_url_parameters(db):
    db.cli("enqueue", counters.create(db, rows=5), "--name", "fill")

    def upgrade(connection):
        with Operations.context(MigrationContext.configure(connection)):
            bgops.alembic.ensure_finished("fill")

    async def migrate():
        url = db.url.replace("://", "+asyncpg://") + "?ssl=disable&prepared_statement_cache_size=0"
        async with create_async_engine(url, poolclass=sa.NullPool).connect() as connection:
            await connection.run_sync(upgrade)

    # A browser's event loop may be running in this thread.
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, migrate()).result()
    assert counters.counts(db) == {1: 5}
