"""Operations that are undone, while the application edits the very column that they assign.

Each table has a twin, which gets the application's writes and nothing else. In the end the two must be equal.
"""

import random
import signal
from dataclasses import dataclass

import psycopg

from bgops.api import undo
from bgops.config import Database
from bgops.db.session import Connection
from bgops.options import Options
from tests.support import counters
from tests.torture.site import Site

_ROWS = 200
_PACE = {"batch_size": 10, "sleep": "80ms", "yielding": "off"}
# The application writes only negative numbers. Once it has, the work leaves the row alone.
_WORK = (
    "UPDATE {0} SET n = n + 1000 WHERE n >= 0",
    "UPDATE {0} SET n = n + 1000 WHERE n >= 0; DELETE FROM {0} WHERE id % 3 = 0 AND n >= 0",
)
_EDIT = """
WITH edited AS (UPDATE {0} SET {1} WHERE id = {2} RETURNING id)
UPDATE twin_{0} SET {1} WHERE id IN (TABLE edited)"""
_DIFFERENT = "SELECT id FROM ((TABLE {0} EXCEPT TABLE twin_{0}) UNION (TABLE twin_{0} EXCEPT TABLE {0})) AS d"


@dataclass
class Arc:
    table: str
    operation: int
    undo: int | None = None

    @property
    def current(self) -> int:
        return self.undo or self.operation


class Undoing:
    """One at a time, beside the other work."""

    def __init__(self, site: Site, chance: random.Random) -> None:
        self._site, self._chance = site, chance
        self.arc: Arc | None = None
        self.checked = self.conflicts = 0
        self.problems: list[str] = []

    def begin(self) -> Arc:
        table, db = f"undone{self.checked}", self._site.db
        db.execute(
            f"CREATE TABLE {table} AS SELECT id, id AS n, 0 AS visits FROM generate_series(1, {_ROWS}) id;"
            f"ALTER TABLE {table} ADD PRIMARY KEY (id); CREATE TABLE twin_{table} AS TABLE {table}"
        )
        options = ["--keep-undo", "1h", "--method", self._chance.choice(["range", "list"])]
        options += [
            "--batch-size",
            str(_PACE["batch_size"]),
            "--sleep",
            str(_PACE["sleep"]),
            "--yielding",
            "off",
        ]
        self.arc = Arc(table, counters.enqueue(db, self._chance.choice(_WORK).format(table), *options))
        return self.arc

    def edit(self, connection: psycopg.Connection, chance: random.Random) -> None:
        """For the application's thread. An edit of `visits` must be no conflict."""
        if arc := self.arc:
            change = f"n = {-chance.randint(1, 1000)}" if chance.random() < 0.1 else "visits = visits + 1"
            connection.execute(_EDIT.format(arc.table, change, chance.randint(1, _ROWS)))

    def tend(self) -> None:
        """Queues the undo when the operation has ended, and checks the table when that has."""
        if not (arc := self.arc):
            return
        if counters.field(self._site.db, arc.current, "status") in ("queued", "active", "held", "paused"):
            return
        if arc.undo:
            self._check(arc)
            return
        if (shown := self._site.show(arc.operation))["status"] != "finished":
            self.problems.append(f"{arc.table} is {shown['status']}: {shown['error']}")
        # `bgops undo` would also work it here, out of reach of the faults.
        with Connection(self._site.db.url) as connection, connection.transaction():
            database = Database("main", self._site.db.url)
            arc.undo = undo.begin(connection, arc.operation, Options.read(_PACE), database, force=False).id

    def kill_runner(self, *, in_undo: bool) -> bool:
        """Only once a batch has committed, so that there is something to repeat or to lose."""
        if not (arc := self.arc) or bool(arc.undo) != in_undo:
            return False
        runners = self._site.awake_among(
            "SELECT runner FROM bgops.slots s JOIN bgops.operations o ON o.id = s.operation_id "
            f"WHERE o.id = {arc.current} AND o.batches > 0"
        )
        for runner in runners:
            runner.process.send_signal(signal.SIGKILL)
            runner.is_leaving = True
        return bool(runners)

    def _check(self, arc: Arc) -> None:
        db, shown = self._site.db, self._site.show(arc.undo)
        self.arc = None
        self.checked += 1
        self.conflicts += len(shown["bad_keys"])
        edited = {key for (key,) in db.rows(f"SELECT id FROM twin_{arc.table} WHERE n < 0")}
        if wrong := db.rows(_DIFFERENT.format(arc.table)):
            self.problems.append(
                f"{len(wrong)} rows of {arc.table} are wrong after its undo: {shown['error']}"
            )
        if needless := {int(key) for (key,) in shown["bad_keys"]} - edited:
            self.problems.append(f"{arc.table} has conflicts that nothing edited: {sorted(needless)}")
        if shown["status"] == "failed":
            self._site.command("cancel", arc.undo)
