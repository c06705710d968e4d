"""What a batch does inside its transaction. A real batch and a dry run's both run this."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.batches.protocol import Batches
from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk
from bgops.db.queries import query
from bgops.db.session import Reply, Session
from bgops.dry_run.bench import Written
from bgops.steps.watch import VERBS, Watch


@dataclass(frozen=True)
class Outcome:
    changed: int
    written: Written
    counted: int  # the rows that --rate and --canary count


def write(step: Batches, timed: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> Outcome:
    """Unless the step makes one simple write, this reads the server's counters before and after it.

    They include what foreign keys, triggers and upserts do, which no statement reports.
    """
    before = _counters(timed.connection, step)
    step.saver.begin_batch(timed)
    if step.watch:
        step.watch.observer.begin(timed)
    changed = step.write(timed, chunk, conditions)
    after = _counters(timed.connection, step)
    has_side_effects = step.watch and _look(step, step.watch, timed, changed)
    if before and after:
        earlier = {row["label"]: row["counts"] for row in before.rows}
        found = {
            row["label"]: [now - was for now, was in zip(row["counts"], earlier[row["label"]], strict=True)]
            for row in after.rows
        }
    else:
        found = {label: [changed if verb == step.verb else 0 for verb in VERBS] for label in step.tables}
    written = {label: counts for label, counts in found.items() if any(counts)}
    counted = sum(map(sum, written.values())) if step.limits_count_every_table else changed
    if has_side_effects and not written:
        # This records that the batch was not idle, so that its step never starts again from the beginning.
        written = {label: [0, 0, 0] for label in step.tables}
    return Outcome(changed, written, counted)


def _look(step: Batches, watch: Watch, timed: DeadlineSession, changed: int) -> bool:
    """Returns whether triggers or functions have written anything."""
    own = step.own_writes(watch, changed)
    restored = {table for table, _ in own}.union(() if step.saver.only_shows else step.record.writes)
    has_written = watch.look(timed, own, restored)
    if statements := step.saver.untried():
        step.try_undo(timed, step.record, statements, watch.observer)
        step.saver.note_tried()
    return has_written


def _counters(session: Session, step: Batches) -> Reply | None:
    if step.verb or not step.tables:
        return None
    return session.later(query("catalog.rows_written", tables=step.tables))
