"""Each fault returns whether it struck something. One that did not is not counted."""

import random
import signal
import time
from collections.abc import Callable

from tests.support.staging import AT_THE_GATE
from tests.torture import servers
from tests.torture.site import LEASE_SECONDS, Runner, Site
from tests.torture.workload import STAGING_METHODS, Workload

_UPGRADE = "schema upgraded"
# The upgrade comes after at most this many faults, so that most of a long run tests the current code.
_BEFORE_UPGRADE = 30
_KILL_STAGER, _TERMINATE_STAGER = "SIGKILL while staging", "pg_terminate_backend while staging"
_KILL_UNDO = "SIGKILL during an operation and its undo"
_STAGING_WAIT = 3.0
_UNDO_WAIT = 40.0

# Each takes a table and a new name.
_MIGRATIONS = (
    "ALTER TABLE {0} ADD {1} text DEFAULT 'new'",
    "ALTER TABLE {0} ADD {1} int; ALTER TABLE {0} DROP {1}",
    "ALTER TABLE {0} ALTER visits TYPE bigint",
    "ALTER TABLE {0} ADD CONSTRAINT {1} CHECK (visits >= 0)",
    "CREATE INDEX {1} ON {0} (visits)",
    """CREATE TRIGGER {1} BEFORE UPDATE OF visits ON {0}
       FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""",
)

_STAGING_RUNNERS = f"""
SELECT runner FROM bgops.slots, ({AT_THE_GATE}) AS staging WHERE right(application_name, 12) = right(id::text, 12)"""
_TERMINATE_STAGING = f"SELECT pg_terminate_backend(pid) FROM ({AT_THE_GATE}) AS staging"
_END_LEASES = """
UPDATE bgops.slots SET expires_at = now()
WHERE id IN (SELECT id FROM bgops.slots WHERE runner LIKE %s FOR UPDATE SKIP LOCKED)"""


class Faults:
    def __init__(self, site: Site, workload: Workload, chance: random.Random) -> None:
        self._site, self._workload, self._chance = site, workload, chance
        # A dead or frozen runner keeps its slots for a whole lease, so more of those would leave little to hit.
        self.kinds: dict[str, tuple[float, Callable[[], bool]]] = {
            "SIGKILL": (8, lambda: self._signal(signal.SIGKILL)),
            "SIGTERM": (6, lambda: self._signal(signal.SIGTERM)),
            "SIGSTOP, SIGCONT after its lease": (
                5,
                lambda: self._signal(signal.SIGSTOP, LEASE_SECONDS + 2),
            ),
            "SIGSTOP, SIGCONT within its lease": (
                5,
                lambda: self._signal(signal.SIGSTOP, chance.uniform(0.2, LEASE_SECONDS / 2)),
            ),
            "pg_terminate_backend": (20, self._terminate_backend),
            "reply to COMMIT lost": (24, self._lose_commit_reply),
            "every connection cut": (8, self._cut),
            "server crash": (5, lambda: servers.crash(site)),
            "promotion of a standby that is behind": (2, lambda: servers.fail_over(site)),
            "synchronous standby silent": (
                0.7,
                lambda: servers.silence_standby(site, chance.uniform(0.5, 2)),
            ),
            "synchronous standby silent beyond a lease": (
                0.3,
                lambda: servers.silence_standby(site, LEASE_SECONDS * 2 + 1),
            ),
            "dump and restore": (0.6, lambda: servers.dump_and_restore(site)),
            "read-only primary": (6, lambda: servers.turn_read_only(site, chance.uniform(0.2, 0.8))),
            "table dropped": (5, lambda: self._take_table("dropped")),
            "table replaced": (5, lambda: self._take_table("replaced")),
            "unrelated schema change": (12, self._migrate),
            _KILL_STAGER: (4, lambda: self._while_staging(self._kill_stager)),
            _TERMINATE_STAGER: (4, lambda: self._while_staging(self._terminate_stager)),
            _KILL_UNDO: (0.3, self._kill_operation_and_undo),
            _UPGRADE: (0, site.upgrade_schema),
        }

    def deal(self, count: int) -> list[str]:
        """Every kind once, if there is room, and the rest by weight."""
        weights = {kind: weight for kind, (weight, _) in self.kinds.items() if weight}
        drawn = self._chance.choices(list(weights), list(weights.values()), k=count)
        dealt = [*weights, *drawn][: count - 1]
        self._chance.shuffle(dealt)
        dealt.insert(min(count // 5, _BEFORE_UPGRADE), _UPGRADE)
        return dealt

    def strike(self, kind: str) -> bool:
        return self.kinds[kind][1]()

    def _signal(
        self, number: int, thaw_after: float | None = None, among: list[Runner] | None = None
    ) -> bool:
        working = self._site.working()
        if not (candidates := working if among is None else among):
            return False
        runner = self._chance.choice(candidates)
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
        after = self._chance.choice(["SET n = "] * 3 + ["INSERT INTO bgops.runners"])
        return self._site.proxy.drop_commit_reply(after).wait(1)

    def _cut(self) -> bool:
        self._site.proxy.cut()
        return True

    def _while_staging(self, strike: Callable[[], bool]) -> bool:
        """Staging is soon over, so this queues an operation that will stage, and watches for it."""
        self._workload.add(self._chance.choice(STAGING_METHODS))
        deadline = time.monotonic() + _STAGING_WAIT
        while time.monotonic() < deadline:
            if strike():
                return True
            self._site.tend()
            time.sleep(0.05)
        return False

    def _kill_stager(self) -> bool:
        stagers = self._site.awake_among(_STAGING_RUNNERS)
        return bool(stagers) and self._signal(signal.SIGKILL, among=stagers)

    def _terminate_stager(self) -> bool:
        return (True,) in self._site.db.rows(_TERMINATE_STAGING)

    def _kill_operation_and_undo(self) -> bool:
        """No other work is queued meanwhile, so the two soon get a slot."""
        if not self._site.is_upgraded:
            return False
        undoing, deadline = self._workload.undoing, time.monotonic() + _UNDO_WAIT
        struck = None
        while time.monotonic() < deadline:
            arc = undoing.arc or undoing.begin()
            if undoing.kill_runner(in_undo=arc is struck):
                if arc is struck:
                    return True
                struck = arc
            self._site.tend_for(0.1)
            undoing.tend()
        return False

    def _migrate(self) -> bool:
        if not (targets := self._workload.under_way()):
            return False
        table, name = self._chance.choice(targets).table, f"added_{self._chance.getrandbits(32)}"
        self._site.db.execute(self._chance.choice(_MIGRATIONS).format(table, name))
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
