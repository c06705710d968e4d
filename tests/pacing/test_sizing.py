"""Pacing's pure decisions: batch sizes, windows, lag and the archive backlog."""

import math
import random
from datetime import datetime

import pytest

from bgops.options import Pacing
from bgops.pacing import clock
from bgops.pacing.checks.replica_lag import Standby, lag
from bgops.pacing.checks.wal_archive import archive_backlog
from bgops.pacing.sizing import BatchStats, Sizing

TARGET, DEADLINE = 0.05, 0.5
MB = 1024**2


def simulate(batches, *, per_change, overhead=0.002, dense_from=0, noise=0.0, seed=0, sizing=None):
    """Every attempt on an endless table whose rows match from `dense_from` on. One that misses changes nothing."""
    chance, sizing, position, attempts = random.Random(seed), sizing or Sizing(), 0, []
    for _ in range(batches):
        rows = sizing.next_size()
        changed = min(max(position + rows - dense_from, 0), rows)
        seconds = (overhead + rows * 2e-7 + changed * per_change) * chance.uniform(1 - noise, 1 + noise)
        if seconds > DEADLINE:
            attempts.append(BatchStats(rows, 0, seconds))
            sizing = sizing.narrowed(rows, too_slow=True)
        else:
            attempts.append(BatchStats(rows, changed, seconds))
            sizing = sizing.after(attempts[-1], batch_time=TARGET, deadline=DEADLINE)
            position += rows
    return attempts


def misses(attempts):
    return sum(attempt.seconds > DEADLINE for attempt in attempts)


@pytest.mark.parametrize("per_change", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2])
def test_batches_settle_near_the_target_within_ten(per_change):
    for seed in range(20):
        settled = simulate(60, per_change=per_change, noise=0.15, seed=seed)[10:]
        assert [batch for batch in settled if not TARGET / 2 < batch.seconds < TARGET * 1.5] == []


@pytest.mark.parametrize(("committing", "working"), [(0, 0.05), (0.005, 0.045), (0.01, 0.04), (2, 0.04)])
def test_commit_counts_toward_the_batch_time_but_a_slow_one_does_not_starve_batches(committing, working):
    sizing = Sizing()
    for _ in range(20):
        rows = sizing.next_size()
        batch = BatchStats(rows, rows, rows * 1e-5, committing)
        sizing = sizing.after(batch, batch_time=TARGET, deadline=DEADLINE)
    assert batch.seconds == pytest.approx(working, rel=0.01)


def test_an_ordinary_cliff_costs_no_batch():
    for seed in range(20):
        cliff = random.Random(seed).randrange(1_000_000, 2_000_000)
        attempts = simulate(200, per_change=2e-5, dense_from=cliff, seed=seed)
        assert misses(attempts) == 0
        assert attempts[-1].changed == attempts[-1].examined
        assert attempts[-1].seconds == pytest.approx(TARGET, rel=0.1)


def test_a_cliff_of_slow_rows_costs_few_batches():
    for seed in range(20):
        cliff = random.Random(seed).randrange(1_000_000, 2_000_000)
        attempts = simulate(200, per_change=1e-3, dense_from=cliff, seed=seed)
        assert 1 <= misses(attempts) <= 3
        assert attempts[-1].changed == pytest.approx(48, abs=2)


@pytest.mark.parametrize("overhead", [0.03, 0.045, 0.049, 0.06, 0.2, 0.3])
def test_a_fixed_overhead_does_not_starve_the_batches(overhead):
    attempts = simulate(60, per_change=1e-5, overhead=overhead)
    assert misses(attempts) == 0
    assert overhead / attempts[-1].seconds < 0.8
    assert attempts[-1].seconds <= 2.1 * overhead


def test_a_fixed_size_is_kept_and_returns_after_trouble():
    sizing = Sizing().under(4000)
    assert {batch.examined for batch in simulate(10, per_change=5e-5, sizing=sizing)} == {4000}
    sizes = [
        batch.examined for batch in simulate(12, per_change=1e-5, sizing=sizing.narrowed(4000, too_slow=True))
    ]
    assert (sizes[0], sizes[-1], max(sizes)) == (500, 4000, 4000)


def test_a_budget_of_changes_allows_more_rows_where_few_match():
    sizing = Sizing(size=10_000)
    assert sizing.next_size(most_changed=50) == 50
    for _ in range(3):
        sizing = sizing.after(BatchStats(1000, 100, 0.005), batch_time=TARGET, deadline=DEADLINE)
    assert sizing.next_size(most_changed=50) == 500


@pytest.mark.parametrize(
    ("window", "now", "minutes"),
    [
        ("22:00-06:00", "2027-01-10T21:59:30Z", 0.5),
        ("22:00-06:00", "2027-01-10T22:00Z", 0),
        ("22:00-06:00", "2027-01-11T00:00Z", 0),
        ("22:00-06:00", "2027-01-11T05:59:59Z", 0),
        ("22:00-06:00", "2027-01-11T06:00Z", 16 * 60),
        ("18:00-24:00", "2027-01-11T23:59Z", 0),
        ("18:00-24:00", "2027-01-11T00:00Z", 18 * 60),
        ("09:00-17:00 Asia/Kathmandu", "2027-01-11T03:00Z", 15),
        # Berlin skips 02:00 to 03:00 on 28 March, and has that hour twice on 31 October.
        ("04:00-05:00 Europe/Berlin", "2027-03-28T00:00+01:00", 3 * 60),
        ("02:30-04:00 Europe/Berlin", "2027-03-28T01:00+01:00", 60),
        ("02:10-02:50 Europe/Berlin", "2027-03-28T01:00+01:00", 24 * 60 + 10),
        ("04:00-05:00 Europe/Berlin", "2027-10-31T00:00+02:00", 5 * 60),
        ("02:10-02:50 Europe/Berlin", "2027-10-31T02:55+02:00", 15),
        ("22:00-06:00 Europe/Berlin", "2027-10-31T05:30+01:00", 0),
    ],
)
def test_a_window_opens_by_the_wall_clock(window, now, minutes):
    window = Pacing.read({"window": window}).window
    assert clock.until_open(window, datetime.fromisoformat(now).timestamp()) == minutes * 60


@pytest.mark.parametrize(
    ("replayed", "reported", "catching_up", "expected"),
    [
        pytest.param(None, None, None, None, id="unreadable"),
        pytest.param(300, 23.0, False, 0, id="just caught up"),
        pytest.param(250, 23.0, False, 1, id="past the previous probe"),
        pytest.param(150, 0.5, False, 0.5, id="a little behind"),
        pytest.param(50, 40.0, False, 40, id="behind every probe"),
        pytest.param(50, 0.0, True, math.inf, id="reconnected far behind"),
    ],
)
def test_lag_is_the_servers_figure_capped_by_positions_reached(replayed, reported, catching_up, expected):
    probes = [(95.0, 100), (99.0, 200), (100.0, 300)]
    assert lag(Standby("standby", replayed, reported, catching_up), probes, now=100.0) == expected


@pytest.mark.parametrize(
    ("archived", "failed", "is_failing", "segments"),
    [
        pytest.param("000000010000000100000001", None, False, 0, id="only the open segment"),
        pytest.param("0000000100000000000000FD", None, False, 4, id="across 4 GB"),
        pytest.param(None, "000000020000000100000000", True, 2, id="never succeeded"),
        pytest.param("000000010000000100000001", "000000010000000000000003", False, 0, id="an old failure"),
        pytest.param(None, None, False, 0, id="nothing known"),
    ],
)
def test_the_backlog_counts_finished_segments(archived, failed, is_failing, segments):
    archiver = {"archived": archived, "failed": failed, "is_failing": is_failing}
    assert (
        archive_backlog({**archiver, "position": (4096 + 37) * MB, "segment_size": 16 * MB})
        == segments * 16 * MB
    )


@pytest.mark.parametrize(
    ("hint_of", "most_attempts"),
    [(lambda place, rows: place, 4), (lambda place, rows: 1, 45), (lambda place, rows: rows - 1, 45)],
    ids=["right", "always too early", "always too late"],
)
@pytest.mark.parametrize("bad", [1, 2, 4321, 9999])
def test_a_right_hint_finds_a_bad_row_at_once_and_a_wrong_one_costs_little(hint_of, most_attempts, bad):
    sizing, done = Sizing(size=10_000, fixed=10_000, has_met_trouble=True), 0
    for _ in range(most_attempts):
        rows = sizing.next_size()
        if done + rows < bad:
            done += rows
            sizing = sizing.after(BatchStats(rows, rows, 0.01), batch_time=0.05, deadline=0.5)
        elif rows > 1:
            sizing = sizing.narrowed(rows, hint=hint_of(bad - done, rows) if sizing.wants_hint else 0)
        else:
            break
    assert (done + 1, rows) == (bad, 1)
