"""Deals the faults, lets the work drain, and reports. The seed fixes the faults and their order, not timing."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter, deque
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import counters, local_cluster
from tests.support.pgbouncer import find_pgbouncer
from tests.support.released import COMMITS, Release
from tests.torture.application import Application
from tests.torture.faults import Faults
from tests.torture.site import CAPACITY, Site
from tests.torture.workload import Workload

_BETWEEN_FAULTS = 0.15
# A fault that found nothing to strike is tried again after this many others.
_PUT_OFF_BY = 10
# After this many of those in a row, the run fails instead of trying for ever.
_MOST_MISSES = 50
# With no batch for this long, whatever is unfinished is stuck. A takeover is promised within 20 seconds.
_STUCK_AFTER = 30.0

# Each breaks one promise behind bgops's back, to show that the report would tell.
_SABOTAGE = {
    "rows": "UPDATE bgops.background_operation_jobs SET cursor_key = after_key WHERE status = 0",
    "capacity": f"UPDATE bgops.pools SET capacity = {CAPACITY + 4}",
    "stuck": "SELECT bgops.pause(max(id)) FROM bgops.operations WHERE finished_at IS NULL AND error IS NULL",
}


class Torture:
    def __init__(self, site: Site, seed: int) -> None:
        self._site = site
        self._workload = Workload(site, random.Random(f"workload {seed}"))
        self._application = Application(site, self._workload, random.Random(f"application {seed}"))
        self._faults = Faults(site, self._workload, random.Random(f"faults {seed}"))
        self._struck: Counter[str] = Counter()
        self._misses = 0
        self._began = time.monotonic()

    def run(self, count: int, sabotage: str | None) -> None:
        self._application.start()
        try:
            waiting = deque(self._faults.deal(count))
            while waiting and self._misses < _MOST_MISSES and self._await_batch(top_up=True):
                if sabotage:
                    self._site.db.execute(_SABOTAGE[sabotage])
                kind = waiting.popleft()
                if not self._faults.strike(kind):
                    waiting.insert(_PUT_OFF_BY, kind)
                    self._misses += 1
                    continue
                self._misses = 0
                self._struck[kind] += 1
                if self._struck.total() % 25 == 0:
                    print(f"{self._struck.total()} faults in {self._seconds():.0f} s", file=sys.stderr)
                time.sleep(_BETWEEN_FAULTS)
            while self._await_batch(top_up=False):
                time.sleep(_BETWEEN_FAULTS)
        finally:
            self._application.stop()
        self._site.read_logs()

    def _await_batch(self, *, top_up: bool) -> bool:
        """So that every fault meets work in progress. False if there is no work left, or none moves."""
        deadline, before = time.monotonic() + _STUCK_AFTER, self._site.batches()
        while time.monotonic() < deadline:
            self._site.tend()
            self._workload.check_ended()
            if top_up:
                self._workload.top_up()
            if not self._workload.open and not self._workload.undoing.arc:
                return False
            if self._site.batches() > before:
                return True
            time.sleep(0.1)
        return False

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def report(self, count: int) -> bool:
        """Returns whether every promise was kept."""
        site, workload, application = self._site, self._workload, self._application
        at_once = counters.most_batches_at_once(site.db)
        for kind in self._faults.kinds:
            print(f"{self._struck[kind]:>6}  {kind}")
        print(f"{self._struck.total():>6}  faults in {self._seconds():.0f} s\n")
        print(f"operations ended           {workload.ended}")
        print(f"operations stuck           {len(workload.open)}")
        print(f"rows wrong                 {workload.rows_wrong} of {workload.rows_checked:,}")
        print(
            f"undos checked              {workload.undoing.checked}, with {workload.undoing.conflicts} conflicts"
        )
        print(f"most slots sampled         {application.most_slots} of {CAPACITY}")
        print(
            f"most batches at once       {at_once} of {CAPACITY}, in the server's record of {site.batches():,}"
        )
        print(
            f"old snapshots held         {site.snapshot.taken}, the longest for {site.snapshot.longest_seconds:.0f} s"
        )
        print(f"runners that broke         {len(site.deaths)}")
        print(f"application's deadlocks    {application.deadlocks} in {application.commits:,} transactions")

        problems = [*workload.problems, *workload.undoing.problems, *site.deaths]
        if arc := workload.undoing.arc:
            shown = site.show(arc.current)
            problems.append(f"{arc.table} is {shown['status']}, waiting for: {shown['waiting_for']}")
        for target in workload.open:
            shown = site.show(target.operation)
            problems.append(f"{target.table} is {shown['status']}, waiting for: {shown['waiting_for']}")
        if self._misses == _MOST_MISSES:
            problems.append(f"{_MOST_MISSES} faults in a row found nothing to strike, so not all were dealt")
        elif self._struck.total() < count:
            problems.append(f"no batch committed for {_STUCK_AFTER:g} s, so not every fault was dealt")
        if max(at_once, application.most_slots) > CAPACITY:
            problems.append("the capacity was exceeded")
        if application.deadlocks:
            problems.append("the application lost a deadlock")
        print("\n" + ("\n".join(f"FAILED: {problem}" for problem in problems) or "Every fault was survived."))
        return not problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotage", choices=_SABOTAGE, help="break a promise, so that the run must fail")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    if find_pgbouncer() is None:
        parser.error("one runner goes through PgBouncer; install it first")
    with ExitStack() as cleanup:
        try:
            release = Release.extract(
                Path(cleanup.enter_context(TemporaryDirectory(prefix="bgops-release-"))), max(COMMITS)
            )
        except (OSError, subprocess.CalledProcessError):
            parser.error(
                "the run begins with the previous release, so it needs git and the project's history"
            )
        cluster = cleanup.enter_context(local_cluster())
        torture = Torture(Site(cluster, release, cleanup), options.seed)
        torture.run(options.faults, options.sabotage)
        return 0 if torture.report(options.faults) else 1


if __name__ == "__main__":
    sys.exit(main())
