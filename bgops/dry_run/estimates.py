"""Scales what a few batches cost up to the whole operation."""

import math
from collections.abc import Mapping, Sequence

from bgops.db.session import Row
from bgops.dry_run.bench import Trial
from bgops.options import Pacing

# What a real batch adds to its statement: finding its range, moving its cursor, and its COMMIT.
_BATCH_SECONDS = 0.008
_START_SECONDS = 0.5
# Storing staged rows and reading them back, beside only listing them.
_STAGING_FACTOR = 1.5
# How much of a new row's WAL stays in its table and indexes, where the table has no rows yet to go by.
_KEPT_SHARE_OF_WAL = 0.6


def working_seconds(trials: Sequence[Trial], repeat: Trial | None, examined: float, changed: float) -> float:
    """The trials had to read their pages, while their repeat found them in the cache, as later batches may."""
    cold = _scaled_seconds(trials, examined, changed)
    reads = (
        sum(trial.page_reads for trial in trials) * examined / max(sum(each.examined for each in trials), 1)
    )
    if repeat is None or not reads:
        return cold
    warm = min(_scaled_seconds([repeat], examined, changed), cold)
    return warm + (cold - warm) * min(max(trial.most_page_reads for trial in trials) / reads, 1)


def _scaled_seconds(trials: Sequence[Trial], examined: float, changed: float) -> float:
    """The sample may have had more matches than the table has, or fewer."""
    seconds, seen = sum(trial.seconds for trial in trials), sum(trial.examined for trial in trials)
    scale = examined / max(seen, 1)
    for_a_change = min((trial.seconds / trial.changed for trial in trials if trial.changed), default=0)
    unseen = changed - scale * sum(trial.changed for trial in trials)
    return max(seconds * scale + unseen * for_a_change, seconds * scale / 20)


def seconds(working: float, listing: float, examined: float, counted: float, pacing: Pacing) -> float:
    """`counted` is the rows that --rate counts."""
    batches = examined / pacing.batch_size if pacing.batch_size else working / min(pacing.batch_time, 1.0)
    paced = working + math.ceil(batches) * _BATCH_SECONDS + max(batches - 1, 0) * pacing.sleep
    return _START_SECONDS + _STAGING_FACTOR * listing + max(paced, counted / pacing.rate)


def wal_bytes(
    trials: Sequence[Trial], repeat: Trial | None, rows_written: float, table_bytes: int
) -> float | None:
    """Each page is written whole only once, so that part cannot outgrow the tables."""
    written = sum(trial.rows_written for trial in trials)
    if any(trial.wal_bytes is None for trial in trials) or (rows_written and not written):
        return None
    whole = rows_written * sum(trial.wal_bytes or 0 for trial in trials) / max(written, 1)
    if repeat is None or not repeat.rows_written:
        return whole
    records = min(rows_written * (repeat.wal_bytes or 0) / repeat.rows_written, whole)
    return records + min(whole - records, table_bytes)


def growth_bytes(new_rows: Mapping[str, float], extents: Mapping[str, Row], wal: float | None) -> float:
    """Each row that is inserted or updated takes as much room as the table's others, until a vacuum."""
    total = sum(new_rows.values())
    return sum(
        rows * extents[label]["total_bytes"] / extents[label]["rows"]
        if extents[label]["bytes"] > 100_000
        else _KEPT_SHARE_OF_WAL * (wal or 0) * rows / total
        for label, rows in new_rows.items()
        if rows
    )
