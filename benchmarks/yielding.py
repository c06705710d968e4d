"""What a busy application feels beside bgops at its defaults, and how fast bgops is meanwhile."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import application, chart
from benchmarks.data import REVERIFY, bgops_run, items, on_a_copy
from benchmarks.harness import ROUNDS, Figure, interleaved, require, seasoned_cluster
from tests.support import Database, wait_until

ROWS = 1_000_000
SHARE = 0.6
SECONDS, QUIET_SECONDS = 12, 6
MAIN = "reads and updates"
CHART = Path(__file__).parent.parent / "docs" / "internals" / "latency.svg"
_BUMP = "UPDATE items SET verification_state = verification_state + 1"
_CHANGED = "SELECT coalesce(sum(rows_changed), 0)::float8 FROM bgops.background_operation_jobs"

Starter = Callable[[Database], None]


def one_operation(*options: object) -> Starter:
    def start(database: Database) -> None:
        database.ok("enqueue", _BUMP, *options)
        database.start("schedule", "--loop")

    return start


def four_operations(database: Database) -> None:
    for part in range(4):
        database.ok(
            "enqueue",
            f"{_BUMP} WHERE id > {part * ROWS // 4} AND id <= {(part + 1) * ROWS // 4}",
            "--unordered",
        )
    # This one works only its own operation, so that the other cannot take every slot first.
    database.start("finalize", 1)
    database.start("schedule", "--loop")


@contextmanager
def working(template: Database, start: Starter) -> Iterator[tuple[Database, Callable[[], None]]]:
    """The runners are started and wait, so that loading Python is not taken for the work's doing."""
    with template.clone() as copy:
        copy.execute("SELECT count(*) FROM items; SELECT count(*) FROM items WHERE id > 0")
        copy.execute("CHECKPOINT", role="postgres")
        copy.ok("pause", "--all")
        start(copy)
        wait_until(lambda: copy.value("SELECT count(*) FROM bgops.runners"), "a runner")

        def release() -> None:
            copy.execute("UPDATE bgops.control SET paused_at = NULL, paused_by = NULL")
            while not copy.value("SELECT count(*) FROM bgops.slots"):
                time.sleep(0.05)

        yield copy, release


@dataclass(frozen=True)
class Trial:
    run: application.Run
    quiet: tuple[float, float]
    busy: tuple[float, float]
    rows_per_second: float

    @property
    def p99_ratio(self) -> float:
        return self.run.p99(*self.busy) / self.run.p99(*self.quiet)


def beside(template: Database, workload: str, rate: float | None, start: Starter) -> Trial:
    with working(template, start) as (copy, release), application.running(copy, workload, ROWS, rate) as run:
        time.sleep(1)
        quiet = time.time(), time.time() + QUIET_SECONDS
        time.sleep(QUIET_SECONDS)
        release()
        began = time.time()
        time.sleep(SECONDS)
        changed, ended = copy.value(_CHANGED), time.time()
    return Trial(run, quiet, (began, ended), changed / (ended - began))


def _reactions(template: Database, rate: float) -> tuple[float, float]:
    """The seconds until the duty cycle is below a half once a load starts, and until it is 1 again once that stops."""
    share = "SELECT coalesce(min(nullif((state ->> 'share')::float8, 0)), 1) FROM bgops.duty"

    def until(condition: Callable[[float], bool]) -> float:
        began = time.time()
        while not condition(copy.value(share)) and time.time() - began < 30:
            time.sleep(0.1)
        return time.time() - began

    with working(template, one_operation()) as (copy, release), ExitStack() as load:
        release()
        time.sleep(1)
        load.enter_context(application.running(copy, MAIN, ROWS, rate))
        falling = until(lambda share: share < 0.5)
        time.sleep(4)
        load.close()
        return falling, until(lambda share: share >= 1)


def _figures(name: str, trials: Sequence[Trial], idle_rate: float) -> Iterator[Figure]:
    pairs = ", ".join(
        f"{each.run.p99(*each.busy):.1f} against {each.run.p99(*each.quiet):.1f}" for each in trials
    )
    yield Figure(
        f"{name}: the application's p99",
        statistics.median(each.p99_ratio for each in trials),
        "times",
        at_most=3,
        note=f"in ms: {pairs}",
    )
    rate = statistics.median(each.rows_per_second for each in trials)
    yield Figure(
        "  rows changed a second", 100 * rate / idle_rate, "% of idle", at_least=10, note=f"{rate:,.0f}"
    )


def measure() -> Iterator[Figure]:
    rounds = range(ROUNDS)
    with seasoned_cluster() as cluster, items(cluster, ROWS) as template:
        ways = {"on": bgops_run(REVERIFY), "off": bgops_run(REVERIFY, "--yielding", "off")}
        took = interleaved(
            {name: on_a_copy(template, REVERIFY, way) for name, way in ways.items()}, len(rounds)
        )
        note = f"{took['on']:.2f} s against {took['off']:.2f} s"
        yield Figure(
            "an idle server, against --yielding off",
            took["on"] / took["off"],
            "times",
            at_most=1.03,
            note=note,
        )
        idle_rate = 0.9 * ROWS / took["off"]
        for workload in (MAIN, "reads only", "20 hot rows"):
            with template.clone() as copy:
                rate = SHARE * application.capacity(copy, workload, ROWS)
            trials = [beside(template, workload, rate, one_operation()) for _ in rounds]
            yield from _figures(f"{workload}, {rate:,.0f} a second", trials, idle_rate)
            if workload == MAIN:
                yield from _with_main_workload(template, rate, idle_rate, trials, rounds)


def _with_main_workload(
    template: Database, rate: float, idle_rate: float, usual: Sequence[Trial], rounds: range
) -> Iterator[Figure]:
    for name, start in {
        "--parallel 4": one_operation("--parallel", 4),
        "four operations": four_operations,
    }.items():
        yield from _figures(
            f"  with {name}", [beside(template, MAIN, rate, start) for _ in rounds], idle_rate
        )
    without = beside(template, MAIN, rate, one_operation("--yielding", "off"))
    yield Figure("  with --yielding off: the application's p99", without.p99_ratio, "times", note="one run")
    typical = sorted(usual, key=lambda trial: trial.p99_ratio)[len(usual) // 2]
    series = {"--yielding off": without, "bgops at its defaults": typical}
    CHART.write_text(
        chart.latency(
            {name: [(at - t.busy[0], ms) for at, ms in t.run.transactions] for name, t in series.items()},
            SECONDS,
        )
    )
    full = [beside(template, MAIN, None, one_operation()) for _ in rounds]
    require(
        all(trial.rows_per_second for trial in full), "the operation to go on beside a saturating application"
    )
    kept = statistics.median(100 * t.run.rate(*t.busy) / t.run.rate(*t.quiet) for t in full)
    note = f"bgops changed {statistics.median(t.rows_per_second for t in full):,.0f} rows a second"
    yield Figure("  a saturating application's throughput", kept, "%", at_least=85, note=note)
    falling, rising = zip(*(_reactions(template, rate) for _ in rounds), strict=True)
    yield Figure("  backing off from a load that starts", statistics.median(falling), "s", at_most=3)
    yield Figure("  full speed after a load that stops", statistics.median(rising), "s", at_most=15)
