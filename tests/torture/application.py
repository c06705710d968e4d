"""The application, which writes to the tables being worked, and samples the slots as it goes."""

import random
import threading
from contextlib import suppress

import psycopg

from tests.torture.site import Site
from tests.torture.workload import Workload

_VISIT = "UPDATE {0} SET visits = visits + 1 WHERE ctid = (SELECT ctid FROM {0} OFFSET {1} LIMIT 1)"


class Application(threading.Thread):
    def __init__(self, site: Site, workload: Workload, chance: random.Random) -> None:
        super().__init__(daemon=True)
        self._site, self._workload, self._chance = site, workload, chance
        self._leaving = threading.Event()
        self.commits = self.deadlocks = self.most_slots = 0

    def stop(self) -> None:
        self._leaving.set()
        self.join()

    def run(self) -> None:
        while not self._leaving.wait(0.1):
            # The server may be down or read-only, and the table may be gone.
            with suppress(psycopg.Error), psycopg.connect(self._site.db.url, autocommit=True) as connection:
                while not self._leaving.wait(0.02):
                    (slots,) = connection.execute("SELECT count(*) FROM bgops.slots").fetchone()
                    self.most_slots = max(self.most_slots, slots)
                    self._workload.undoing.edit(connection, self._chance)
                    self._visit(connection)

    def _visit(self, connection: psycopg.Connection) -> None:
        """Locks rows in no order, and now and then for longer than a batch will wait."""
        if not (targets := list(self._workload.open)):
            return
        target = self._chance.choice(targets)
        try:
            with connection.transaction():
                for _ in range(3):
                    connection.execute(_VISIT.format(target.table, self._chance.randrange(target.rows)))
                    self._leaving.wait(0.3 if self._chance.random() < 0.03 else 0.005)
            self.commits += 1
        except psycopg.errors.DeadlockDetected:
            self.deadlocks += 1
