"""An option that is given twice is never half obeyed."""

import pytest

from tests.support import counters

HANDLER = """
import bgops

@bgops.handler(table="t")
def add(batch, *, n):
    return batch.execute("UPDATE t SET n = n + %s WHERE :batch", [int(n)])
"""


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("enqueue -fa.sql --file=a.sql", "file"),
        ("verify 1 --database main --database ci", "--database"),
        ("registry status t --database main --database ci", "--database"),
        ("list --url password=secret --url dbname=b", "--url"),
        ("schedule --config a.toml --config b.toml", "--config"),
        ("run --handler add --handler other", "--handler"),
        ("run -f a.sql --name one --name two", "--name"),
        ("plan -f a.sql --table t --table u", "--table"),
        ("verify 1 --where true --where false", "--where"),
        ("install --sql --from 0001 --from 0002", "--from"),
        ("run --import adding --handler add --arg n=1 --arg n=2", "--arg n"),
        ("run --import adding --handler add --arg n=1 --arg n=true", "--arg n"),
        ("run -f a.sql --set work_mem=8MB --set WORK_MEM=9MB", "--set work_mem"),
    ],
)
def test_two_different_values_are_refused(db, line, named):
    statement = counters.create(db, rows=3)
    for name, text in {"a.sql": statement, "b.sql": statement, "adding.py": HANDLER}.items():
        (db.folder / name).write_text(text)
    result = db.bgops(*line.split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"{named} was given more than once" in result.stderr
    assert "secret" not in result.stderr
    assert counters.statuses(db) == []


def test_the_same_value_may_be_repeated_and_the_last_pacing_option_wins(db):
    counters.create(db, rows=30)
    (db.folder / "adding.py").write_text(HANDLER)
    twice = ["--import", "adding", "--handler", "add", "--arg", "n=2", "--name", "twice"] * 2
    settings = ["--set", "work_mem=8MB", "--set", "work_mem='8MB'"]
    db.ok("run", *twice, *settings, "--batch-size", 5, "--batch-size", 10)
    assert (db.show("twice")["options"]["batch_size"], counters.counts(db)) == ("10", {2: 30})
