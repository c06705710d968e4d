"""A queued `update()` or `delete()` leaves the rows that executing it leaves."""

import enum
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID, uuid4

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql

import bgops

AWKWARD = "it's 100% \\ :name %(n)s $1 {é}"
DRIVERS = ["psycopg", "psycopg2"]


class Mood(enum.Enum):
    CALM = 1
    CROSS = 2


class Shouted(sa.TypeDecorator):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and value.upper()


class Base(orm.DeclarativeBase):
    pass


class Thing(Base):
    __table__ = sa.Table(
        "things",
        Base.metadata,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("n", sa.Integer, server_default="7"),
        sa.Column("note", sa.Text, server_default="old"),
        sa.Column("document", postgresql.JSONB),
        sa.Column("plain_json", sa.JSON),
        sa.Column("tags", postgresql.ARRAY(sa.Text)),
        sa.Column("numbers", postgresql.ARRAY(sa.Integer)),
        sa.Column("token", sa.Uuid),
        sa.Column("day", sa.Date),
        sa.Column("moment", sa.DateTime(timezone=True)),
        sa.Column("span", sa.Interval),
        sa.Column("mood", sa.Enum(Mood)),
        sa.Column("price", sa.Numeric),
        sa.Column("ratio", sa.Double),
        sa.Column("blob", sa.LargeBinary),
        sa.Column("shout", Shouted),
        sa.Column("edits", sa.Integer, server_default="0", onupdate=sa.literal_column("edits") + 1),
        sa.Column("editor", sa.Text, onupdate=lambda: "python"),
    )


# Each has rows of its own, so that none hides what another did.
VALUES = [
    {"note": AWKWARD, "shout": AWKWARD},
    {"document": {"a": [1, None, AWKWARD]}, "plain_json": [1.5, AWKWARD]},
    {"document": sa.JSON.NULL, "plain_json": sa.null(), "note": None},
    {"tags": [AWKWARD, None, 'a,"b"'], "numbers": [[1, -2], [3, 4]]},
    {"tags": [], "numbers": []},
    {"token": UUID(int=2**127 + 5), "mood": Mood.CROSS},
    {"day": date(2024, 3, 4), "moment": datetime(2024, 3, 4, 5, 6, 7, 8, UTC), "span": timedelta(-1, 5, 6)},
    {"price": Decimal("-12345678901234567890.1230"), "ratio": 0.1 + 0.2, "n": -(2**31) + 1},
    {"price": Decimal("NaN"), "ratio": float("-inf"), "blob": bytes(range(256))},
    {"price": Thing.n.op("/")(Decimal(2)), "ratio": Thing.n.op("/")(3.0), "n": Thing.n - -3},
    {"n": Thing.n % 4, "note": Thing.note + "%"},
]
STATEMENTS = [
    *(sa.update(Thing).where(Thing.id == n).values(each) for n, each in enumerate(VALUES, 1)),
    sa.update(Thing.__table__).where(Thing.id.in_([12, 13]), Thing.note.contains("l")).values(n=1),
    sa.update(Thing).where(Thing.id == 14).values(n=2).returning(Thing),
    sa.update(Thing).where(Thing.id == 15).values(n=3).execution_options(synchronize_session="fetch"),
    sa.update(Thing).where(Thing.document["a"][0].as_integer() == 1, Thing.id.not_in([])).values(n=4),
    sa.text("UPDATE things SET note = :note || '%' WHERE id = 16").bindparams(note=AWKWARD),
    sa.delete(Thing).where(Thing.id.between(17, 18), Thing.mood.is_(None)),
    sa.delete(Thing.__table__).where(Thing.id == 19),
]


def engine_of(db, driver, **options):
    return sa.create_engine(db.url.replace("://", f"+{driver}://"), poolclass=sa.NullPool, **options)


@pytest.fixture
def db(db):
    Base.metadata.create_all(engine_of(db, "psycopg"))
    db.execute("INSERT INTO things (id) SELECT generate_series(1, 20)")
    return db


def things(db):
    return db.rows("SELECT things::text FROM things ORDER BY id")


def compare(db, statements, executing, queueing=None):
    copy, before = db.clone(), things(db)
    with executing(copy) as conn:
        for statement in statements:
            conn.execute(statement)
        conn.commit()
    with (queueing or executing)(db) as conn:
        for statement in statements:
            bgops.enqueue(conn, statement)
        conn.commit()
    assert things(db) == before
    assert db.cli("schedule").returncode == 0
    assert things(db) == things(copy) != before


@pytest.mark.parametrize("driver", DRIVERS)
def test_values_of_every_type_arrive_as_a_session_would_send_them(db, driver):
    compare(db, STATEMENTS, lambda each: orm.Session(engine_of(each, driver)))


def test_a_plain_psycopg_connection_takes_the_same_statements(db):
    compare(db, STATEMENTS, lambda each: engine_of(each, "psycopg").connect(), lambda each: each.connect())


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_engines_json_serializer_and_schema_map_apply(db, driver):
    db.execute("CREATE SCHEMA tenant; ALTER TABLE things SET SCHEMA tenant")
    db.execute("CREATE VIEW things AS SELECT * FROM tenant.things")
    options = {
        "json_serializer": partial(json.dumps, default=str),
        "execution_options": {"schema_translate_map": {None: "tenant"}},
    }
    statement = sa.update(Thing).values(document={"on": date(2024, 3, 4)})
    compare(db, [statement], lambda each: engine_of(each, driver, **options).connect())


def test_psycopg2_takes_a_tuple_for_a_list_of_values(db):
    statement = sa.text("DELETE FROM things WHERE id IN :ids").bindparams(ids=(1, 2))
    compare(db, [statement], lambda each: engine_of(each, "psycopg2").connect())


@pytest.mark.parametrize("driver", DRIVERS)
def test_criteria_that_a_session_adds_apply_even_if_it_looks_them_up(db, driver):
    def tenant_session(each):
        session = orm.Session(engine_of(each, driver))

        @sa.event.listens_for(session, "do_orm_execute")
        def restrict(state):
            if state.is_update or state.is_delete:
                last = session.scalar(sa.select(sa.literal(5)))
                state.statement = state.statement.options(orm.with_loader_criteria(Thing, Thing.id <= last))

        return session

    compare(db, [sa.update(Thing).values(n=0), sa.delete(Thing).where(Thing.id > 3)], tenant_session)
    assert db.rows("SELECT n, count(*) FROM things GROUP BY n ORDER BY n") == [(0, 3), (7, 15)]


def test_a_write_by_a_session_event_is_not_taken_for_the_statement(db):
    with orm.Session(engine_of(db, "psycopg")) as session:
        audit = sa.update(Thing.__table__).values(note="audited")
        sa.event.listen(session, "do_orm_execute", lambda _: session.connection().execute(audit).close())
        with pytest.raises(bgops.InvalidStatement, match=r"session\.connection\(\)"):
            bgops.enqueue(session, sa.update(Thing).values(n=0))


def test_a_sessions_pending_rows_are_in_the_range(db):
    with orm.Session(engine_of(db, "psycopg")) as session, session.begin():
        session.add(Thing(id=21))
        bgops.enqueue(session, sa.update(Thing).values(n=0))
    db.cli("schedule")
    assert db.rows("SELECT n, count(*) FROM things GROUP BY n") == [(0, 21)]


def test_a_fresh_onupdate_value_does_not_make_a_named_repeat_other_work(db):
    columns = sa.Column("n", sa.Integer), sa.Column("token", sa.Uuid, onupdate=uuid4)
    update, conn = sa.update(sa.Table("things", sa.MetaData(), *columns)), db.connect()
    first = bgops.enqueue(conn, update.values(n=1), name="once")
    assert bgops.enqueue(conn, update.values(n=1), name="once").id == first.id
    with pytest.raises(bgops.Conflict):
        bgops.enqueue(conn, update.values(n=2), name="once")
