"""Runs one statement by every method that accepts it, and compares each result with PostgreSQL's."""

import json

from tests.support.database import Database
from tests.support.oracle import contents

METHODS = ("range", "list", "snapshot")


def run_by_every_method(db: Database, setup: str, statement: str, *options: object) -> list[str]:
    """Returns the method that `auto` chose, and then the others that ran. A refusal by `auto` fails the test."""
    reset = f"DROP SCHEMA IF EXISTS public, other CASCADE; CREATE SCHEMA public; {setup}"
    ran: list[str] = []
    with db.session() as connection:
        connection.execute(reset)
        connection.execute(statement)
        expected = contents(connection)
        is_used = True
        for method in ("auto", *METHODS):
            if method in ran:
                continue
            if is_used:
                connection.execute(reset)
            result = db.cli("run", statement, "--json", "--again", "--method", method, *options)
            is_used = result.returncode != 2
            if is_used or method == "auto":
                assert result.returncode == 0, f"by {method}: {result.stderr}"
                assert contents(connection) == expected, f"by {method}"
                ran.append(json.loads(result.stdout)["method"])
    return ran
