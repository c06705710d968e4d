"""`bgops.alembic` in real Alembic projects."""

import io
import textwrap
from contextlib import chdir

import pytest
from alembic import command
from alembic.config import Config

import bgops
from tests.support import wait_until

ENV = """
import sqlalchemy as sa
from alembic import context

given = context.config.attributes
if context.is_offline_mode():
    context.configure(url=given["url"], literal_binds=True, dialect_opts={"paramstyle": given["paramstyle"]})
    with context.begin_transaction():
        context.run_migrations()
else:
    engine = sa.create_engine(given["url"], poolclass=sa.NullPool)
    with engine.begin() if given["style"] == "already begun" else engine.connect() as connection:
        context.configure(
            connection=connection,
            target_metadata=sa.MetaData(),
            include_schemas=True,
            transaction_per_migration=given["style"] == "per revision",
        )
        with context.begin_transaction():
            context.run_migrations()
"""
REVISION = """
import bgops, sqlalchemy as sa
from alembic import op
from bgops.alembic import enqueue, ensure_finished, forget, install

revision, down_revision = {revision!r}, {previous!r}

@bgops.handler(table="t", where="b IS NULL", name="fill{revision}")
def fill(batch):
    return batch.execute("UPDATE t SET b = id WHERE :batch")

def upgrade():
{up}

def downgrade():
{down}
"""
FILL = "'UPDATE t SET b = id WHERE b IS NULL'"
VERIFIED = "ensure_finished('fill', verify=True)"


class Project:
    def __init__(self, db, *revisions, style="one transaction", driver="psycopg", paramstyle="named"):
        self._db, self._output = db, io.StringIO()
        (db.folder / "versions").mkdir(exist_ok=True)
        (db.folder / "env.py").write_text(ENV)
        for number, steps in enumerate(revisions, 1):
            up, down = (textwrap.indent(step, "    ") for step in steps)
            previous = f"r{number - 1}" if number > 1 else None
            text = REVISION.format(revision=f"r{number}", previous=previous, up=up, down=down)
            (db.folder / "versions" / f"r{number}.py").write_text(text)
        given = {"url": db.url.replace("://", f"+{driver}://"), "style": style, "paramstyle": paramstyle}
        self._config = Config(output_buffer=self._output, stdout=io.StringIO(), attributes=given)
        self._config.set_main_option("script_location", str(db.folder))

    def __call__(self, verb, *args, **options):
        """Runs an Alembic command, and returns the SQL that it wrote."""
        start = self._output.tell()
        with chdir(self._db.folder):
            getattr(command, verb)(self._config, *args, **options)
        return self._output.getvalue()[start:]


def backfill(db, *, rows=50, work=FILL, gate=VERIFIED, **options):
    """Three revisions: make a table; add a column and queue its filling; gate, and rely on it."""
    create = f"CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, {rows})"
    return Project(
        db,
        (f"install()\nop.execute({create!r})", "op.drop_table('t')"),
        (
            f"op.add_column('t', sa.Column('b', sa.Integer))\nenqueue({work}, name='fill')",
            "forget('fill')\nop.drop_column('t', 'b')",
        ),
        (f"{gate}\nop.alter_column('t', 'b', nullable=False)", "op.alter_column('t', 'b', nullable=True)"),
        **options,
    )


def state(db):
    return db.value("SELECT version_num FROM alembic_version"), db.value("SELECT count(b) FROM t")


@pytest.mark.parametrize(
    ("style", "driver", "rows"),
    [
        ("one transaction", "psycopg", 50),
        ("one transaction", "psycopg2", 0),
        ("per revision", "psycopg", 0),
        ("per revision", "psycopg2", 50),
        ("already begun", "psycopg", 50),
    ],
)
def test_a_new_database_with_no_runner_goes_up_down_and_up_again(bare_db, style, driver, rows):
    alembic = backfill(bare_db, rows=rows, style=style, driver=driver)
    alembic("upgrade", "head")
    assert state(bare_db) == ("r3", rows)
    alembic("downgrade", "base")
    alembic("upgrade", "head")
    assert state(bare_db) == ("r3", rows)
    assert bare_db.rows("SELECT status FROM bgops.operations") == [("finished",)] * 2


def test_a_downgrade_cancels_unfinished_work_and_the_next_upgrade_queues_it_anew(db):
    alembic = backfill(db)
    alembic("upgrade", "r2")
    alembic("downgrade", "r1")
    alembic("upgrade", "head")
    assert state(db) == ("r3", 50)
    assert db.rows("SELECT status FROM bgops.operations ORDER BY id") == [("cancelled",), ("finished",)]


def test_a_migration_that_fails_installs_and_queues_nothing(bare_db):
    with pytest.raises(ZeroDivisionError):
        backfill(bare_db, gate="1 / 0")("upgrade", "head")
    assert bare_db.value("SELECT to_regnamespace('bgops')") is None


def test_more_than_inline_rows_stops_the_deploy_and_names_each_command_to_run(db):
    alembic = backfill(db, gate="ensure_finished('fill', verify=True, inline_rows=49)")
    with pytest.raises(bgops.NotFinished, match="bgops finalize fill"):
        alembic("upgrade", "head")
    assert state(db) == ("r2", 0)
    assert db.cli("finalize", "fill").returncode == 0
    with pytest.raises(bgops.NotFinished, match="bgops verify fill"):
        alembic("upgrade", "head")
    assert db.cli("verify", "fill").returncode == 0
    alembic("upgrade", "head")
    assert state(db) == ("r3", 50)


def test_exactly_inline_rows_are_done_and_verified_on_the_spot(db):
    backfill(db, gate="ensure_finished('fill', verify=True, inline_rows=50)")("upgrade", "head")
    assert state(db) == ("r3", 50)


def test_verify_finds_a_row_that_was_written_behind_the_backfill(db):
    alembic = backfill(db)
    alembic("upgrade", "r2")
    db.execute("INSERT INTO t VALUES (51)")
    with pytest.raises(bgops.NotFinished, match=r"1 row.*--again"):
        alembic("upgrade", "head")
    assert db.cli("run", FILL.strip("'"), "--name", "fill", "--again").returncode == 0
    alembic("upgrade", "head")
    assert state(db) == ("r3", 51)


def test_work_with_no_filter_is_verified_by_where_unless_its_table_is_empty(db):
    backfill(db.clone(), rows=0, work="'UPDATE t SET b = id'")("upgrade", "head")
    alembic = backfill(db, work="'UPDATE t SET b = id'")
    with pytest.raises(bgops.NotFinished, match="bgops verify fill --where"):
        alembic("upgrade", "head")
    assert db.cli("verify", "fill", "--where", "b IS NULL").returncode == 0
    alembic("upgrade", "head")
    assert state(db) == ("r3", 50)


@pytest.mark.parametrize(("steer", "way_out"), [("pause", "bgops resume fill"), ("cancel", "--again")])
def test_the_gate_does_not_overrule_a_person(db, steer, way_out):
    alembic = backfill(db)
    alembic("upgrade", "r2")
    db.cli(steer, "fill")
    with pytest.raises(bgops.NotFinished, match=way_out):
        alembic("upgrade", "head")
    assert state(db) == ("r2", 0)


def test_a_failure_stops_the_deploy_with_its_cause(db):
    with pytest.raises(bgops.NotFinished, match=r"division by zero.*bgops retry fill"):
        backfill(db, work="'UPDATE t SET b = 1 / (id - 1)'")("upgrade", "head")


def test_a_deploy_does_not_wait_for_ever_on_a_hold(db, monkeypatch):
    monkeypatch.setattr("bgops.api.gate._STALL", 0.5)
    with pytest.raises(bgops.NotFinished, match="bgops finalize fill"):
        backfill(db, work=f"{FILL}, hold_while='SELECT true'")("upgrade", "head")
    assert state(db) == ("r2", 0)


@pytest.mark.parametrize(
    ("gate", "error", "words"),
    [
        ("ensure_finished('fil')", bgops.UnknownOperation, "no operation is named fil;"),
        ("ensure_finished('fill', inline_rows=-1)", bgops.InvalidOption, "inline_rows"),
        ("with op.get_bind().begin_nested(): ensure_finished('fill')", bgops.Refused, "savepoint"),
    ],
)
def test_a_mistaken_gate_raises_and_commits_nothing(db, gate, error, words):
    with pytest.raises(error, match=words):
        backfill(db, gate=gate)("upgrade", "head")
    assert db.value("SELECT to_regclass('t')") is None


def test_a_gate_with_nothing_left_commits_nothing(db):
    alembic = backfill(db, gate="op.execute('DELETE FROM t')\nensure_finished('fill')\n1 / 0")
    alembic("upgrade", "r2")
    db.cli("schedule")
    with pytest.raises(ZeroDivisionError):
        alembic("upgrade", "head")
    assert state(db) == ("r2", 50)


def test_the_migration_holds_no_lock_while_the_gate_works(db):
    db.execute("""
        CREATE FUNCTION others_locks() RETURNS bigint LANGUAGE sql AS $$
            SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
            WHERE datname = current_database() AND mode = 'AccessExclusiveLock' AND locktype = 'relation' $$""")
    db.execute("CREATE TABLE unrelated ()")
    gate = "op.execute('LOCK unrelated')\nensure_finished('fill')"
    backfill(db, work="'UPDATE t SET b = others_locks()'", gate=gate)("upgrade", "head")
    assert db.rows("SELECT b, count(*) FROM t GROUP BY b") == [(0, 50)]


def test_the_migrations_local_settings_outlast_the_gates_commit(db):
    db.execute("CREATE SCHEMA tenant")
    gate = (
        "op.execute(\"SET LOCAL lock_timeout = '3s'; SET LOCAL search_path = tenant, public\")\n"
        "ensure_finished('fill')\n"
        "op.execute(\"CREATE TABLE seen AS SELECT current_setting('lock_timeout')\")"
    )
    backfill(db, gate=gate)("upgrade", "head")
    assert db.value("SELECT * FROM tenant.seen") == "3s"


def test_the_gate_works_in_an_autocommit_block(db):
    backfill(db, gate=f"with op.get_context().autocommit_block(): {VERIFIED}")("upgrade", "head")
    assert state(db) == ("r3", 50)


def test_the_gate_shares_the_work_with_a_live_runner(db):
    alembic = backfill(
        db,
        work="'UPDATE t SET b = coalesce(b, 0) + 1', batch_size=1, sleep='20ms'",
        gate="ensure_finished('fill')",
    )
    alembic("upgrade", "r2")
    db.start("schedule", "--loop")
    wait_until(lambda: state(db)[1], "the runner's first batch")
    alembic("upgrade", "head")
    assert db.rows("SELECT b, count(*) FROM t GROUP BY b") == [(1, 50)]


def test_the_gate_runs_a_handler_that_a_revision_declares_and_names_one_that_it_lacks(db, monkeypatch):
    alembic = backfill(db, work="fill")
    alembic("upgrade", "r2")
    # As in a later deploy, which is another process.
    monkeypatch.setattr("bgops.alembic._queued_handlers", {})
    copy = db.clone()
    alembic("upgrade", "head")
    assert state(db) == ("r3", 50)

    alembic = backfill(copy)
    revision = copy.folder / "versions" / "r2.py"
    revision.write_text(revision.read_text().replace("fillr2", "renamed"))
    with pytest.raises(bgops.NotFinished, match=r"fillr2.*--import"):
        alembic("upgrade", "head")


def test_offline_sql_installs_gates_and_forgets_when_it_is_run(bare_db):
    db, alembic = bare_db, backfill(bare_db)
    db.execute(alembic("upgrade", "r1", sql=True))
    with pytest.raises(bgops.Refused, match="online"):
        alembic("upgrade", "r1:r2", sql=True)
    alembic("upgrade", "r2")
    gate = alembic("upgrade", "r2:r3", sql=True)
    for way_out in ("finalize", "verify"):
        with pytest.raises(Exception, match=f"run: bgops {way_out} fill"):
            db.execute(gate)
        assert db.cli(way_out, "fill").returncode == 0
    db.execute(gate)
    assert state(db) == ("r3", 50)
    db.execute(alembic("downgrade", "r3:r1", sql=True))
    alembic("upgrade", "head")
    assert state(db) == ("r3", 50)


def test_offline_sql_with_doubled_percent_signs_is_refused(bare_db):
    with pytest.raises(bgops.Refused, match="paramstyle"):
        backfill(bare_db, paramstyle="pyformat")("upgrade", "r1", sql=True)


@pytest.mark.parametrize("how", ["psycopg", "psycopg2", "offline"])
def test_install_makes_the_functions_and_grants_that_the_command_makes(db, bare_db, how):
    alembic = Project(bare_db, ("install(grant='other')", "pass"), driver=how.replace("offline", "psycopg"))
    if script := alembic("upgrade", "head", sql=how == "offline"):
        bare_db.execute(script)
    db.cli("install", "--grant", "other")
    made = """
        SELECT CASE prokind WHEN 'a' THEN proname ELSE pg_get_functiondef(oid) END, proacl::text
        FROM pg_proc WHERE pronamespace = 'bgops'::regnamespace
        UNION SELECT relname, relacl::text FROM pg_class WHERE relnamespace = 'bgops'::regnamespace ORDER BY 1"""
    assert bare_db.rows(made) == db.rows(made)


def test_autogenerate_sees_every_schema_but_bgops(db):
    db.execute("CREATE SCHEMA mine; CREATE TABLE mine.stray (id int)")
    with pytest.raises(Exception, match="stray") as raised:
        Project(db)("check")
    assert [(kind, table.fullname) for kind, table in raised.value.diffs] == [("remove_table", "mine.stray")]
