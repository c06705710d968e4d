"""This version against the previous release, side by side, on a bare table and on one with triggers."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data import REVERIFY, fill_items, on_a_copy
from benchmarks.harness import Figure, interleaved, seasoned_cluster, seconds
from tests.support import Database, triggers
from tests.support.released import COMMITS, Release

_AUDIT = "CREATE TABLE audit (item bigint, at timestamptz);" + triggers.trigger(
    "audit", "AFTER UPDATE ON items", "INSERT INTO audit VALUES (NEW.id, now()); RETURN NULL"
)
_CASES = (
    ("the reverify marking", 1_000_000, "SELECT", 1.05),
    (
        "  with a touch trigger and an audit trigger",
        300_000,
        f"ALTER TABLE items ADD touched timestamptz; {triggers.touch('items')} {_AUDIT}",
        1.10,
    ),
)


def measure() -> Iterator[Figure]:
    with TemporaryDirectory(prefix="bgops-release-") as folder, seasoned_cluster() as cluster:
        release = Release.extract(Path(folder), max(COMMITS))
        for name, rows, setup, goal in _CASES:
            with cluster.database(installed=False) as template:
                fill_items(template, rows)
                template.execute(setup)
                ways = {
                    "now": _running(lambda db, *words: db.ok(*words, fork=False, timeout=600)),
                    "before": _running(release.ok),
                }
                took = interleaved(
                    {way: on_a_copy(template, REVERIFY, run) for way, run in ways.items()}, rounds=5
                )
            note = f"{took['now']:.2f} s against {took['before']:.2f} s"
            yield Figure(name, took["now"] / took["before"], "times", note=note, at_most=goal)


def _running(command: Callable[..., str]) -> Callable[[Database], float]:
    def run(database: Database) -> float:
        command(database, "install")
        return seconds(lambda: command(database, "run", REVERIFY.sql))

    return run
