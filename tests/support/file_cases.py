"""Runs generated migration files both ways."""

import os
import re
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.strategies import SearchStrategy

from tests.support import files
from tests.support.database import Database
from tests.support.oracle import start_over

EXAMPLES = int(os.environ.get("FILE_EXAMPLES", "12"))
SEED = int(os.environ.get("FILE_SEED", "1"))


def run_case(db: Database, reference: Database, setup: str, text: str, *options: str) -> str:
    """Returns what came of it."""
    start_over(reference, files.BILLING + setup)
    if files.psql(reference, text).returncode:
        return "PostgreSQL rejects it"
    db.execute("DROP SCHEMA IF EXISTS bgops_test CASCADE", role="postgres")
    files.analyze(start_over(db, files.BILLING + setup))
    files.forbid_blocking(db)
    done = db.cli("run", text, *files.ONLINE, "--again", *options)
    assert done.returncode in (0, 2), done.stderr
    if done.returncode:
        assert "the server rejects" not in done.stderr
        start_over(reference, files.BILLING + setup)
    files.require_same(db, reference, "")
    guard = re.search(r"--allow ([\w-]+)", done.stderr)
    return f"refused: {guard[1] if guard else done.stderr.strip()}" if done.returncode else "exact"


def check(db: Database, cases: SearchStrategy[tuple[str, str]], *options: str) -> None:
    """Each case has what is there before the file, and the file."""
    outcomes, reference = Counter[str](), db.clone()

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(cases)
    def check_one(case: tuple[str, str]) -> None:
        outcomes[run_case(db, reference, *case, *options)] += 1

    check_one()
    print(*(f"{count:>6}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    assert outcomes["exact"] > EXAMPLES / 3
