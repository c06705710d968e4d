"""Each fault returns whether it struck something. One that did not is not counted."""

import random
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from bgops.embedded import SUPERUSER
from tests.support import wait_until
from tests.torture.site import Site
from tests.torture.workload import Workload

LEASE_SECONDS = 10
_END_LEASES = """
UPDATE bgops.slots SET expires_at = now()
WHERE id IN (SELECT id FROM bgops.slots WHERE runner LIKE %s FOR UPDATE SKIP LOCKED)"""


class Faults:
    def __init__(self, site: Site, workload: Workload, chance: random.Random) -> None:
        self._site, self._workload, self._chance = site, workload, chance
        # A dead or frozen runner keeps its slots for a whole lease, so more of those would leave little to hit.
        self.kinds: dict[str, tuple[int, Callable[[], bool]]] = {
            "SIGKILL": (8, lambda: self._signal(signal.SIGKILL)),
            "SIGTERM": (6, lambda: self._signal(signal.SIGTERM)),
            "SIGSTOP, SIGCONT after its lease": (5, lambda: self._signal(signal.SIGSTOP, LEASE_SECONDS + 2)),
            "SIGSTOP, SIGCONT within its lease": (
                5,
                lambda: self._signal(signal.SIGSTOP, chance.uniform(0.2, 5)),
            ),
            "pg_terminate_backend": (20, self._terminate_backend),
            "reply to COMMIT lost": (24, self._lose_commit_reply),
            "every connection cut": (8, self._cut),
            "server crash": (5, self._crash),
            "promotion of a standby that is behind": (3, self._fail_over),
            "read-only primary": (6, self._turn_read_only),
            "table dropped": (5, lambda: self._take_table("dropped")),
            "table replaced": (5, lambda: self._take_table("replaced")),
        }

    def deal(self, count: int) -> list[str]:
        """Every kind once, if there is room, and the rest by weight."""
        weights = [weight for weight, _ in self.kinds.values()]
        dealt = [*self.kinds, *self._chance.choices(list(self.kinds), weights, k=count)][:count]
        self._chance.shuffle(dealt)
        return dealt

    def strike(self, kind: str) -> bool:
        return self.kinds[kind][1]()

    def _signal(self, number: int, thaw_after: float | None = None) -> bool:
        if not (working := self._site.working()):
            return False
        runner = self._chance.choice(working)
        if thaw_after is None:
            runner.process.send_signal(number)
            runner.is_leaving = True
        else:
            runner.process.freeze()
            runner.frozen_until = time.monotonic() + thaw_after
        # With no other runner at work, the next fault would have to wait out this one's leases.
        if len(working) == 1 and (number == signal.SIGKILL or (thaw_after or 0) > LEASE_SECONDS):
            self._site.db.execute(_END_LEASES, [f"% pid {runner.process.pid}"])
        return True

    def _terminate_backend(self) -> bool:
        """As often as not one that is in a batch; otherwise any of a runner's."""
        name = self._chance.choice(["bgops operation%", "bgops%"])
        db = self._site.db
        backends = db.rows("SELECT pid FROM pg_stat_activity WHERE application_name LIKE %s", [name])
        return bool(backends) and db.value("SELECT pg_terminate_backend(%s)", self._chance.choice(backends))

    def _lose_commit_reply(self) -> bool:
        """Mostly a batch's, and otherwise a renewal's."""
        after = self._chance.choice(["SET n = n + 1"] * 3 + ["INSERT INTO bgops.runners"])
        return self._site.proxy.drop_commit_reply(after).wait(1)

    def _cut(self) -> bool:
        self._site.proxy.cut()
        return True

    def _crash(self) -> bool:
        self._site.server.crash()
        self._site.server.start()
        return True

    def _fail_over(self) -> bool:
        site = self._site
        standby = site.server.standby()
        standby.stop()
        received = site.batches()
        with suppress(AssertionError):
            wait_until(lambda: site.batches() > received + 3, "batches that the standby lacks", timeout=2)
        committed = site.batches()
        site.server.crash()
        # Closing the old primary would close its standby too, so only its data goes now.
        shutil.rmtree(site.server.folder / "data")
        standby.start()
        standby.promote()
        site.server, site.db = standby, site.db.via(standby.port)
        site.proxy.retarget(standby.port)
        return site.batches() < committed

    def _turn_read_only(self) -> bool:
        db = self._site.db
        with db.connect(SUPERUSER) as administrator:
            for value, seconds in (("on", self._chance.uniform(0.2, 0.8)), ("off", 0)):
                administrator.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
                administrator.execute("SELECT pg_reload_conf()")
                time.sleep(seconds)
        wait_until(lambda: db.value("SHOW transaction_read_only") == "off", "the server to take writes")
        return True

    def _take_table(self, fate: str) -> bool:
        if not (targets := self._workload.under_way()):
            return False
        target = self._chance.choice(targets)
        table, target.fate = target.table, fate
        self._site.db.execute(
            f"DROP TABLE {table}"
            if fate == "dropped"
            else f"ALTER TABLE {table} RENAME TO former_{table};"
            f"CREATE TABLE {table} (LIKE former_{table} INCLUDING ALL);"
            f"INSERT INTO {table} SELECT * FROM former_{table}; UPDATE {table} SET n = 0"
        )
        return True
