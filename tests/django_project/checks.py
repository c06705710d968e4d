"""Tests that need Django set up. tests/django/test_projects.py runs them."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import django
import pytest
from django.apps import apps
from django.core import checks
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, transaction
from django.db.migrations.writer import OperationWriter
from django.db.models import Count, ExpressionWrapper, F, IntegerField, Q, QuerySet, Sum, signals
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import bgops
from bgops.db.session import Connection
from bgops.django import Enqueue, EnsureFinished, delete, update
from bgops.django.project import load_config

django.setup()

from club.models import Bank, Coach, Contract, Log, Member, Note, Plan, Team  # noqa: E402
from club.operations import bump  # noqa: E402

MODELS = [each for each in apps.get_models(include_auto_created=True) if each is not Log]
MOMENT = datetime(2024, 3, 4, 5, 6, 7, 8, tzinfo=UTC)
EXAMPLES = int(os.environ.get("EXAMPLES", "2"))
QUERYSETS = [
    lambda: Team.objects.filter(n__gte=2),
    lambda: Team.objects.filter(member__mentor__isnull=False).order_by("captain__team"),
    lambda: Team.objects.annotate(size=Count("member")).filter(size__gt=1),
    lambda: Team.objects.filter(Q(captain=None) | Q(text__contains="%")).exclude(pk=1),
    lambda: Team.objects.filter(pk__in=[]),
]


def empty():
    with transaction.atomic():
        for model in MODELS:
            QuerySet(model)._raw_delete("default")


@pytest.fixture(autouse=True)
def _empty_tables():
    empty()


def contents():
    return {model.__name__: list(model.objects.order_by("pk").values()) for model in MODELS}


def work(operation):
    call_command("bgops", "finalize", f"{operation.database}:{operation.id}")


@transaction.atomic
def populate(random):
    teams, members = range(1, 6), range(1, 13)

    def member(chance):
        return random.choice(members) if random.random() < chance else None

    Team.objects.bulk_create(Team(pk=n, n=random.randrange(4), captain_id=member(0.6)) for n in teams)
    for n in members:
        kind = random.choice([Member, Member, Coach])
        kind.objects.create(id=n, team_id=random.choice(teams), boss_id=member(0.2), mentor_id=member(0.4))
    Member.likes.through.objects.bulk_create(
        Member.likes.through(member_id=n, team_id=random.choice(teams)) for n in members
    )
    Note.objects.bulk_create(Note(team_id=random.choice(teams), author_id=member(0.8)) for _ in members)
    Contract.objects.create(team_id=random.choice(teams), member_id=member(0.4), witness_id=member(0.2))


@pytest.mark.parametrize("queryset", QUERYSETS)
def test_update_and_delete_equal_djangos_own(queryset):
    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(st.randoms(use_true_random=True), st.text("%s'\\:;$1é{}", max_size=6), st.integers(1, 4))
    def check(random, text, size):
        empty()
        populate(random)
        values = {"n": F("n") - 1, "text": text, "data": {text: [None]}, "at": MOMENT}
        for own, batched in [
            (lambda: queryset().update(**values), lambda: update(queryset(), values, batch_size=size)),
            (lambda: queryset().delete(), lambda: delete(queryset(), batch_size=size)),
        ]:
            expected = None
            with suppress(IntegrityError), transaction.atomic():
                own()
                expected = contents()
                transaction.set_rollback(True)
            if expected is None:
                with pytest.raises(bgops.InvalidStatement, match=r"PROTECT|RESTRICT"):
                    batched()
            else:
                work(batched())
                assert contents() == expected

    check()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: delete(Team.objects.filter(n=0)[:5]), "slice"),
        (lambda: update(Team.objects.all()[:5], {"n": 1}), "slice"),
        (lambda: update(Team.objects.filter(n=0).union(Team.objects.all()), {"n": 1}), "union"),
        (lambda: delete(Team.objects.filter(n=0).distinct("n")), "distinct"),
        (lambda: delete(Team.objects.filter(n=0).values("n")), "values"),
        (lambda: update(Team.objects, {"n": 1}), "needs a QuerySet"),
        (lambda: update(Team.objects.all(), {"nope": 1}), "nope"),
        (lambda: update(Team.objects.all(), {"n": Sum("n")}), "Aggregate"),
        (lambda: update(Coach.objects.all(), {"boss": None}), "inherits"),
        (lambda: delete(Coach.objects.filter(pk=1)), "part of each row"),
        (lambda: delete(Plan.objects.filter(pk=2)), "Seat.plan"),
        (lambda: delete(Bank.objects.filter(pk=1)), "no foreign key"),
        (lambda: delete(Team.objects.filter(pk=1)), "PROTECT"),
        (lambda: delete(Member.objects.filter(pk=2)), "RESTRICT"),
        (
            lambda: delete(type("Soft", (QuerySet,), {"delete": lambda _: 0})(Note).filter(pk=1)),
            "its own delete",
        ),
        (lambda: update(Team.objects.using("lite"), {"n": 1}), "needs PostgreSQL"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_transaction_usable(call, words):
    with transaction.atomic():
        team = Team.objects.create(pk=1)
        first, second = (Member.objects.create(pk=n, team=team) for n in (1, 2))
        Contract.objects.create(team=team, witness=first, member=second)
        with pytest.raises(bgops.Refused, match=words):
            call()
        assert Team.objects.count() == 1


def test_delete_signals_must_be_waived_and_a_rollback_queues_nothing():
    def receiver(**_):
        pass

    signals.post_delete.connect(receiver, sender=Note)
    with transaction.atomic():
        with pytest.raises(bgops.InvalidStatement, match="signals=False"):
            delete(Team.objects.filter(pk=1))
        queued = delete(Team.objects.filter(pk=1), signals=False)
        transaction.set_rollback(True)
    signals.post_delete.disconnect(receiver, sender=Note)
    with pytest.raises(bgops.UnknownOperation):
        bgops.get(connection, queued.id)


def test_the_router_chooses_the_database():
    log = Log.objects.create()
    work(queued := update(Log.objects.filter(pk=log.pk), {"n": F("n") + 1}))
    assert (queued.database, Log.objects.get(pk=log.pk).n) == ("logs", 1)


def test_run_uses_the_time_zone_of_djangos_connection():
    Team.objects.create(at=MOMENT)
    with connection.cursor() as cursor:
        cursor.execute("SET TIME ZONE 'Asia/Tokyo'")
    try:
        bgops.run(connection, "UPDATE club_team SET n = extract(hour FROM at) WHERE n = 0", again=True)
    finally:
        connection.close()
    assert Team.objects.get().n == 14


def test_a_handler_reads_and_writes_values_unchanged_in_any_time_zone():
    Team.objects.create(at=MOMENT, data={"a": "1"}, text="é\\%s")
    assert bgops.run(connection, bump, again=True, set={"TimeZone": "Asia/Kolkata"}).rows_changed == 1
    assert list(Team.objects.values_list("n", "at", "data", "text")) == [(1, MOMENT, {"a": "1"}, "é\\%s")]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: transaction.on_commit(print), "on_commit"),
        (lambda: transaction.set_rollback(True), "rollback"),
    ],
)
def test_a_handler_that_misuses_the_transaction_writes_nothing(mistake, words):
    @bgops.handler(table="club_team")
    def careless(batch):
        Team.objects.update(n=1)
        mistake()

    Team.objects.create()
    with pytest.raises(bgops.NotFinished, match=words):
        bgops.run(connection, careless, name=words, again=True)
    bgops.cancel(connection, words)
    assert Team.objects.get().n == 0


def test_an_alias_with_another_search_path_cannot_write_outside_the_batch(monkeypatch):
    Team.objects.create()
    monkeypatch.setitem(connections.settings["default"]["OPTIONS"], "options", "-c search_path=a,public")
    with pytest.raises(bgops.NotFinished, match="outside the batch"):
        bgops.run(os.environ["DATABASE_URL"], bump, name="outside", again=True)
    bgops.cancel(connection, "outside")
    assert Team.objects.get().n == 0


def test_the_migration_operations_heed_the_router_and_reverse():
    Team.objects.create()
    queue, gate = (
        Enqueue("UPDATE club_team SET n = 1 WHERE n = 0", name="m"),
        EnsureFinished("m", verify=True),
    )
    for alias in ("logs", "default"):
        with connections[alias].schema_editor() as editor:
            queue.database_forwards("club", editor, None, None)
            gate.database_forwards("club", editor, None, None)
    assert Team.objects.get().n == 1
    with connection.schema_editor() as editor:
        queue.database_backwards("club", editor, None, None)
    with pytest.raises(bgops.UnknownOperation):
        bgops.get(connection, "m")


def test_each_tenant_gets_an_operation_of_its_own(monkeypatch):
    queue, gate = Enqueue("UPDATE mine SET n = 1 WHERE n = 0", name="each"), EnsureFinished("each")
    for schema in ("one", "two"):
        connection.cursor().execute(f"""CREATE SCHEMA {schema}; SET search_path = {schema};
            CREATE TABLE mine (id int PRIMARY KEY, n int); INSERT INTO mine VALUES (1, 0)""")
        monkeypatch.setattr(connections["default"], "schema_name", schema, raising=False)
        with connection.schema_editor() as editor:
            queue.database_forwards("club", editor, None, None)
            gate.database_forwards("club", editor, None, None)
        assert bgops.get(connection, f"each@{schema}").rows_changed == 1
    connection.cursor().execute("RESET search_path")


def test_a_migration_that_queues_a_handler_can_be_written():
    text, imports = OperationWriter(Enqueue(bump, name="b")).serialize()
    assert ("work=club.operations.bump" in text, "import club.operations" in imports) == (True, True)


def test_a_system_check_tells_of_the_change_of_driver():
    assert [each.id for each in checks.run_checks(tags=["compatibility"])] == ["bgops.W001"]


def test_each_connection_asks_for_its_parameters_again(monkeypatch):
    (database,), usual = load_config().select("default"), connection.get_connection_params()
    monkeypatch.setattr(connection, "get_connection_params", lambda: usual | {"application_name": "renewed"})
    with Connection(database.url) as own:
        assert own.first_row("SHOW application_name") == ("renewed",)


def test_work_goes_to_the_schema_that_a_backend_chooses_when_it_makes_a_cursor(monkeypatch):
    """django-tenants switches tenants in this way."""
    connection.cursor().execute("CREATE SCHEMA tenant; CREATE TABLE tenant.club_plan AS SELECT 1 AS id")
    Plan.objects.create(id=1)
    create_cursor = connection.create_cursor

    def for_tenant(name=None):
        cursor = create_cursor(name)
        cursor.execute("SET search_path = tenant")
        return cursor

    with monkeypatch.context() as patch:
        patch.setattr(connection, "create_cursor", for_tenant)
        operation = bgops.enqueue(connection, "DELETE FROM club_plan WHERE id = 1")
    connection.cursor().execute("RESET search_path")
    work(operation)
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM tenant.club_plan")
        assert (cursor.fetchone()[0], Plan.objects.count()) == (0, 1)
        cursor.execute("DROP SCHEMA tenant CASCADE")


def test_a_decimal_keeps_its_type_with_server_side_binding(monkeypatch):
    monkeypatch.setattr(connection.features, "uses_server_side_binding", True)
    Team.objects.create(n=1999)
    work(update(Team.objects.all(), {"n": ExpressionWrapper(F("n") / Decimal(100) * 100, IntegerField())}))
    assert Team.objects.get().n == 1999
