"""One command for several databases."""

import json

import pytest

from tests.support import counters
from tests.support.counters import counts, ok, statuses

BUMP = "UPDATE t SET n = n + 1"
BOTH = ("--config", "bgops.toml", "--database", "one", "--database", "two")
ALL = ("--config", "bgops.toml", "--all-databases")


@pytest.fixture
def other(db, server):
    with server.database() as other:
        configure(db, one=db.url, two=other.url)
        counters.create(db, rows=10)
        counters.create(other, rows=20)
        yield other


def configure(db, **urls):
    text = "".join(f'[databases.{name}]\nurl = "{url}"\n' for name, url in urls.items())
    (db.folder / "bgops.toml").write_text(text)


def each(db, key, *args):
    return [found[key] for found in json.loads(ok(db, *args, "--json"))]


def test_every_database_is_checked_before_any_gets_the_work(db, other):
    for lacking, name in [(db, "one"), (other, "two")]:
        lacking.execute("ALTER TABLE t RENAME n TO m")
        result = db.cli("run", BUMP, *ALL)
        assert (result.returncode, f"{name}: " in result.stderr) == (2, True)
        lacking.execute("ALTER TABLE t RENAME m TO n")
    assert statuses(db) == statuses(other) == []


def test_a_name_steers_the_operation_in_each(db, other):
    assert each(db, "database", "plan", BUMP, *ALL) == ["one", "two"]
    assert ok(db, "enqueue", BUMP, "--name", "bump", *BOTH).split() == ["one:1", "two:1"]
    assert db.cli("pause", 1, *BOTH).returncode == 2
    assert each(db, "status", "pause", "bump", *ALL) == ["paused"] * 2
    assert each(db, "status", "resume", "bump", *BOTH) == ["queued"] * 2
    assert each(db, "rows_changed", "run", BUMP, "--name", "bump", *ALL) == [10, 20]
    assert each(db, "status", "wait", "bump", *ALL) == each(db, "status", "show", "bump", *ALL)
    assert (counts(db), counts(other)) == ({1: 10}, {1: 20})


def test_a_failure_in_one_lets_the_other_finish(db, other):
    db.execute("ALTER TABLE t ADD CHECK (n = 0)")
    assert db.cli("run", BUMP, "--name", "bump", *ALL).returncode == 1
    assert db.cli("wait", "bump", *ALL).returncode == 1
    assert db.cli("cancel", "bump", *ALL).returncode == 2
    assert statuses(db) + statuses(other) == ["cancelled", "finished"]


def test_a_database_that_is_gone_stops_queueing_but_not_a_pause_elsewhere(db, other):
    ok(db, "enqueue", BUMP, "--name", "bump", *ALL)
    configure(db, one=db.url, gone=db.cluster.url("gone", "app", db.port), two=other.url)
    for command in [("enqueue", "UPDATE t SET n = 0"), ("pause", "bump")]:
        result = db.cli(*command, *ALL)
        assert (result.returncode != 0, "gone: " in result.stderr) == (True, True), result.stderr
    assert statuses(db) == statuses(other) == ["paused"]
