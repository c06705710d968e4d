"""A dry run shows what would happen, in a database without bgops, and changes nothing."""

import json

import pytest

from bgops.dry_run import estimates
from bgops.dry_run.bench import Trial
from tests.support import counters, tenants
from tests.support.methods import METHODS
from tests.support.oracle import contents
from tests.support.undoing import FAMILY, TABLE


@pytest.fixture(scope="module")
def shop(server):
    with server.database(installed=False) as db:
        db.execute(f"{FAMILY} CREATE TABLE keyless AS SELECT id, n FROM t")
        db.execute(
            "CREATE TABLE tied AS SELECT 1 AS id, n FROM t; ALTER TABLE tied ALTER id SET NOT NULL;"
            "CREATE INDEX ON tied (id)"
        )
        counters.create(db, "big", rows=30_000)
        yield db


def dry_run(db, *args, code=0):
    def everything():
        with db.session() as connection:
            return [contents(connection), db.value("SELECT count(*) FROM pg_class")]

    before = everything() if "big" not in args[0] else None
    result = db.cli("run", *args, "--dry-run", "--json")
    assert result.returncode == code, result.stderr
    assert before is None or everything() == before
    return json.loads(result.stdout)


@pytest.mark.parametrize("method", METHODS)
def test_it_shows_rows_before_and_after_by_every_method(shop, method):
    found = dry_run(shop, "UPDATE t SET n = n * 10 WHERE id > 3", "--method", method, "--sample", 2)
    assert (found["estimated_rows_changed"], len(found["sample"])) == (3, 2)
    assert found["sample"][0] == {"table": "t", "key": ["4"], "before": {"n": "4"}, "after": {"n": "40"}}


@pytest.mark.parametrize(
    ("statement", "before", "after"),
    [
        ("UPDATE keyless SET n = 0 WHERE id = 2 AND n <> 0", {"n": "2"}, {"n": "0"}),
        ("UPDATE tied SET n = 0 WHERE n = 2", {"n": "2"}, {"n": "0"}),
        ("DELETE FROM keyless WHERE id = 2", {"id": "2", "n": "2"}, None),
        ("INSERT INTO keyless SELECT id, 0 FROM t WHERE id = 2", None, {"id": "2", "n": "0"}),
    ],
)
def test_it_shows_the_rows_of_other_kinds_of_write(shop, statement, before, after):
    assert [(row["before"], row["after"]) for row in dry_run(shop, statement)["sample"]] == [(before, after)]


def test_it_shows_every_table_of_a_cascade_and_every_step_of_a_script(shop):
    found = dry_run(shop, "DELETE FROM t WHERE id = 1", "--cascade")
    assert sorted(row["table"] for row in found["sample"]) == ["child", "grandchild", "mention", "t"]
    found = dry_run(shop, "UPDATE t SET n = 0 WHERE id = 1; DELETE FROM keyless WHERE id IS NOT NULL")
    assert {row["table"] for row in found["sample"]} == {"t", "keyless"}
    assert found["estimated_rows_changed"] == 7


def test_it_cannot_tell_what_a_step_does_after_one_that_writes_its_table(shop):
    found = dry_run(shop, "UPDATE t SET n = 9 WHERE n = 4; UPDATE t SET n = 1 / (n - 4)")
    assert (found["errors"], found["estimated_rows_changed"]) == ([], None)


def test_it_names_the_row_that_makes_a_listed_filter_fail(shop):
    found = dry_run(shop, "UPDATE t SET n = 0 WHERE 1 / (n - 4) = 0", "--method", "list", code=1)
    assert [error["key"] for error in found["errors"]] == [["4"]]


def test_it_fails_a_cascade_whose_first_batch_would_fail(db):
    tenants.create(db)
    tenants.trigger(db, "AFTER DELETE", "tasks", "RAISE 'tasks are kept'")
    found = dry_run(db, tenants.DELETE, "--cascade", code=1)
    assert "tasks are kept" in found["errors"][0]["error"]


def test_it_tries_a_handler(shop):
    (shop.folder / "jobs.py").write_text(
        "import bgops\n@bgops.handler(table='t')\ndef zero(batch):\n"
        "    return batch.execute('UPDATE t SET n = 0 WHERE :batch')"
    )
    command = ["--handler", "zero", "--import", "jobs"]
    assert "--allow outside-effects" in shop.cli("run", *command, "--dry-run").stderr
    assert dry_run(shop, *command, "--allow", "outside-effects")["sample"][0]["after"] == {"n": "0"}


def test_it_finds_a_rare_match(shop):
    found = dry_run(shop, "UPDATE big SET n = 1 WHERE id % 30000 = 29876", "--batch-size", 500)
    assert ([row["key"] for row in found["sample"]], found["estimated_rows_changed"]) == ([["29876"]], 1)
    assert counters.counts(shop, "big") == {0: 30_000}


@pytest.mark.parametrize("method", METHODS)
def test_it_names_a_row_that_fails_by_its_key(shop, method):
    found = dry_run(shop, "UPDATE t SET n = 1 / (n - 4)", "--method", method, code=1)
    assert [(error["key"], error["sqlstate"]) for error in found["errors"]] == [(["4"], "22012")]


def test_it_queues_and_saves_nothing_and_says_what_a_rollback_leaves(db):
    db.execute(TABLE)
    text = counters.ok(db, "run", "UPDATE t SET note = NULL", "--dry-run", "--keep-undo", "1h")
    assert all(word in text for word in ("note 1", "NULL", "100%", "WAL", "sequences"))
    assert (counters.statuses(db), db.rows("TABLE bgops.saved_rows")) == ([], [])


def test_it_counts_a_merge_and_says_that_it_cannot_show_its_rows(shop):
    shop.cluster.skip_before(15, "MERGE")
    found = dry_run(shop, "MERGE INTO t USING child c ON t.id = c.id WHEN MATCHED THEN UPDATE SET n = 0")
    assert found["estimated_rows_changed"] == 6
    assert "cannot be shown" in str(found["not_estimated"])


@pytest.mark.parametrize(("most_page_reads", "seconds"), [(20_000, 10.9), (float("inf"), 100)])
def test_the_time_for_reading_pages_counts_only_until_all_are_in_the_cache(most_page_reads, seconds):
    cold = Trial(1000, 1000, {}, 0.1, None, page_reads=2000, most_page_reads=most_page_reads)
    warm = Trial(1000, 1000, {}, 0.01, None)
    assert estimates.working_seconds([cold], warm, 1e6, 1e6) == pytest.approx(seconds)
