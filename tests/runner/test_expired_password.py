"""A runner whose password expires says so once, whichever of its threads meet the problem."""

import pytest

from tests.support import wait_until
from tests.support.counters import configure, ok
from tests.support.receiver import reserved_receiver
from tests.support.registries import Files

REFUSED = "password authentication failed"
REGISTRY = "import bgops\nitems = bgops.Registry('items')\nitems.sync(lambda key: None)\n"
BACKENDS = "SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'bgops%' ORDER BY backend_start"


@pytest.fixture
def db(own_server):
    with own_server().database() as database:
        yield database


def start_with_password(db, line, *options):
    db.cluster.execute("ALTER ROLE app PASSWORD 'secret'")
    rules = db.cluster.server.folder / "data" / "pg_hba.conf"
    rules.write_text(f"host all app 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
    db.cluster.execute("SELECT pg_reload_conf()")
    url = db.via(line.port).url.replace("app@", "app:secret@")
    runner = db.start("schedule", "--loop", "--url", url, *options)
    wait_until(lambda: db.value("SELECT count(*) FROM bgops.runners", role="postgres"), "the runner")
    return runner


def set_expiry(db, time):
    db.cluster.execute(f"ALTER ROLE app VALID UNTIL '{time}'")


def lines_after_an_outage(db, line, runner, tries):
    """Cuts the connections at the proxy, which also ends logins that the server does not list yet."""

    def refusals():
        return (db.cluster.server.folder / "server.log").read_text().count(REFUSED)

    before = refusals()
    line.cut()
    wait_until(lambda: refusals() >= before + tries, "the runner to try several times")
    wait_until(lambda: REFUSED in runner.stderr_text, "the cause")
    set_expiry(db, "infinity")
    wait_until(lambda: "reachable again" in runner.stderr_text, "the runner to be back")
    return [text for text in runner.stderr_text.splitlines() if REFUSED in text]


def test_check_foresees_it_and_a_runner_with_a_registry_and_a_notifier_logs_it_once(db, proxy):
    set_expiry(db, "tomorrow")
    assert "password expires on" in ok(db, "check")
    Files(db)
    (db.folder / "app.py").write_text(REGISTRY)
    with reserved_receiver() as receiver:
        configure(db, f'[notify]\nurl = "{receiver.url}"')
        line = proxy(db)
        runner = start_with_password(db, line, "--import", "app")
        set_expiry(db, "yesterday")
        # The notifier tries once a second, and the others take longer than that to try this often.
        assert len(lines_after_an_outage(db, line, runner, tries=14)) == 1


def test_the_scheduler_does_not_repeat_it_after_upkeep(db, proxy):
    db.execute("UPDATE bgops.control SET retention = '1s'")
    line = proxy(db)
    runner = start_with_password(db, line)
    # Upkeep logs in after the scheduler. Until it is listed, its connection cannot be ended.
    [(upkeep,)] = wait_until(lambda: db.rows(BACKENDS, role="postgres")[1:], "upkeep to log in")
    set_expiry(db, "yesterday")
    db.cluster.execute(f"SELECT pg_terminate_backend({upkeep})")
    wait_until(lambda: REFUSED in runner.stderr_text, "upkeep to fail")
    [logged] = lines_after_an_outage(db, line, runner, tries=3)
    assert "upkeep postponed" in logged
