"""`bgops list --status` and `--search`."""

import json

import pytest

from tests.support.dashboard import TABLE, copy_first_operation, enqueue


@pytest.fixture(scope="module")
def listed(shared):
    shared.execute(f"{TABLE}; CREATE SCHEMA shop; CREATE TABLE shop.orders (id int PRIMARY KEY, cents int)")
    enqueue(shared, "Fill-Locale")
    enqueue(shared, "script", sql="UPDATE t SET n = 1; UPDATE shop.orders SET cents = length('50%')")
    shared.cli("pause", enqueue(shared, "later", sql="DELETE FROM t WHERE n < 0"))
    return shared


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (["--search", "fill-lo"], [1]),
        (["--search", "public.t"], [1, 2, 3]),
        (["--search", "SHOP.orders"], [2]),
        (["--search", "public.t", "--status", "failed"], []),
        (["--search", "%'"], [2]),
        (["--search", "_"], []),
        (["--status", "paused"], [3]),
        (["--status", "paused", "--status", "queued"], [1, 2, 3]),
        (["--status", "queued", "--search", "delete"], []),
    ],
)
def test_it_filters_by_status_and_by_plain_text(listed, options, ids):
    assert [each["id"] for each in json.loads(listed.cli("list", "--json", *options).stdout)] == ids


def test_an_unknown_status_is_refused(listed):
    result = listed.cli("list", "--status", "asleep")
    assert (result.returncode, "--status" in result.stderr) == (2, True)


def test_the_operations_that_ended_last_are_listed_whatever_their_ids(db):
    db.execute(TABLE)
    enqueue(db, "long")
    copy_first_operation(db, finished=25)
    db.cli("finalize", "long")
    lines = db.cli("list").stdout.splitlines()
    assert (len(lines), lines[1].split()[:2]) == (21, ["1", "long"])
