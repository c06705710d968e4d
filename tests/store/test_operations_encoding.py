"""Operations in databases that are not UTF-8."""

import pytest

from bgops.db.session import Connection
from bgops.statuses import Status
from bgops.store import overview
from tests.support import counters, dumps
from tests.support.counters import counts, enqueue, ok
from tests.support.oracle import start_over

HANDLER = """
import bgops

@bgops.handler(table="t")
def bump(batch):
    if any(row["id"] == 3 for row in batch.rows()):
        raise ValueError("it can\\u2019t")
    return batch.execute("UPDATE t SET n = n + 1 WHERE :batch")
"""


@pytest.fixture(scope="module", params=["LATIN1", "SQL_ASCII"])
def db(server, request):
    with server.database(installed=False) as database:
        dumps.recreate(database, f"ENCODING {request.param} LOCALE 'C'")
        server.execute(f"ALTER DATABASE {database.name} RESET client_encoding")
        database.execute("ALTER SCHEMA public OWNER TO app", role="postgres")
        ok(database, "install")
        yield database


def test_a_row_is_set_aside_whatever_characters_its_error_has(db):
    counters.create(start_over(db, ""), rows=5)
    (db.folder / "handlers.py").write_text(HANDLER)
    result = db.bgops(
        "run", "--import", "handlers", "--handler", "bump", "--skip-errors", 1, "--name", "bump"
    )
    assert result.returncode == 1
    assert counts(db) == {1: 4, 0: 1}
    assert "it can" in db.show("bump")["bad_rows"][0]["error"]


@pytest.mark.parametrize("padding", ["", " "])
def test_the_overview_never_cuts_a_statement_inside_a_character(db, padding):
    counters.create(start_over(db, ""), rows=5)
    statement = f"UPDATE t SET n = {padding}length('{'é' * 600}')"
    operation = enqueue(db, statement, "--name", f"long{len(padding)}", "--unordered")
    assert db.show(operation)["statement"] == statement
    with Connection(db.url) as connection:
        assert f"UPDATE t SET n = {padding}length('" in str(
            overview.summaries(connection, overview.page(connection, [Status.QUEUED], 10))
        )
