"""A stream of operations, each on a table of its own, and the check of each when it ends."""

import random
from dataclasses import dataclass

from tests.support import counters, staging
from tests.torture.site import CAPACITY, Site
from tests.torture.undoing import Undoing

# Each operation draws one for `--method`. None leaves the option out.
METHODS: tuple[str | None, ...] = (None, "range", "list", "snapshot")
STAGING_METHODS = [method for method in METHODS if method in ("list", "snapshot")]

# It adds one, as the others do, but takes that from its own table.
_NEEDS_SNAPSHOT = "UPDATE {0} SET n = n + s.one FROM (SELECT count(*) / count(*) AS one FROM {0}) s"
# Staging lasts long enough for a fault to strike it.
_STAGING_SECONDS = 0.5

# More than there are slots, so that the capacity is always pressed against.
_OPEN = CAPACITY + 2
# Batches are long and light, so that a slot is nearly always inside one.
_BATCH_SECONDS = 0.1
# The machine is saturated, so an operation that yields is seldom in a batch for a fault to strike. Only a few short
# ones do.
_YIELDING = 0.1


@dataclass
class Target:
    table: str
    operation: int
    rows: int
    fate: str | None = None  # "dropped" or "replaced"


class Workload:
    def __init__(self, site: Site, chance: random.Random) -> None:
        self._site, self._chance = site, chance
        self.open: list[Target] = []
        self.queued = self.ended = self.rows_checked = self.rows_wrong = 0
        self.problems: list[str] = []
        self.undoing = Undoing(site, chance)
        counters.record_batches(site.db)
        staging.create_gate(site.db, _STAGING_SECONDS)

    def top_up(self) -> None:
        if self._site.is_upgraded and not self.undoing.arc:
            self.undoing.begin()
        while len(self.open) < _OPEN:
            self.add(self._chance.choice(METHODS))

    def add(self, method: str | None) -> None:
        db, chance = self._site.db, self._chance
        self.queued += 1
        table, size = f"t{self.queued}", chance.choice([7, 20, 50])
        is_yielding = chance.random() < _YIELDING
        rows = chance.randint(1, size * (6 if is_yielding else 80))
        statement = counters.create(db, table, rows, chance.choice(list(counters.KEYS)))
        if method == "snapshot":
            statement = _NEEDS_SNAPSHOT.format(table)
        if method in STAGING_METHODS:
            statement += f" WHERE {staging.GATE}"
        db.execute(f"ALTER TABLE {table} ADD visits int DEFAULT 0")
        counters.record_batches(db, table, seconds=_BATCH_SECONDS)
        options = ["--batch-size", size, "--parallel", chance.choice([1, 1, 2, 4]), "--name", table]
        if method:
            options += ["--method", method]
        if not is_yielding:
            options += ["--yielding", "off"]
        self.open.append(Target(table, int(self._site.command("enqueue", statement, *options)), rows))

    def under_way(self) -> list[Target]:
        """Those with so much left that a fault which strikes now comes before their end."""
        rows = self._site.db.rows(
            "SELECT id FROM bgops.operations WHERE status = 'active' AND progress < 0.5"
        )
        return [target for target in self.open if (target.operation,) in rows and target.fate is None]

    def check_ended(self) -> None:
        self.undoing.tend()
        db = self._site.db
        going = db.rows(
            "SELECT id FROM bgops.operations WHERE status IN ('queued', 'active', 'held', 'paused')"
        )
        for target in [target for target in self.open if (target.operation,) not in going]:
            self.open.remove(target)
            self.ended += 1
            self._check(target)
            db.execute(f"DROP TABLE IF EXISTS {target.table}, former_{target.table}")

    def _check(self, target: Target) -> None:
        shown = self._site.show(target.table)
        if shown["status"] == "failed":
            self._site.command("cancel", target.operation)
            if target.fate is None:
                self.problems.append(f"{target.table} failed: {shown['error']}")
        done = target.rows if shown["status"] == "finished" else shown["rows_changed"]
        if shown["rows_changed"] != done:
            self.problems.append(f"{target.table} reports {shown['rows_changed']} rows changed of {done}")
        if target.fate == "replaced":
            self._compare(f"former_{target.table}", target.rows, done)
            self._compare(target.table, target.rows, 0)
        elif target.fate is None:
            self._compare(target.table, target.rows, done)

    def _compare(self, table: str, rows: int, done: int) -> None:
        """`done` rows must be at 1, and the others at 0."""
        found = counters.counts(self._site.db, table)
        wrong = rows - min(found.get(1, 0), done) - min(found.get(0, 0), rows - done)
        self.rows_checked += rows
        self.rows_wrong += wrong
        if wrong:
            self.problems.append(f"{table} should have {done} of {rows} rows at 1, and has {found}")
