"""Takes a step's jobs for one slot, and runs their batches for as long as pacing allows."""

import math
import time
from dataclasses import replace

from bgops.batches import transaction
from bgops.batches.isolation import MOST_WAITING_JOBS, Isolator
from bgops.batches.protocol import Batches
from bgops.batches.splitting import JobSplitter
from bgops.batches.transaction import BatchFailed, TooMany
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk
from bgops.db.session import FAST_BOOKKEEPING
from bgops.pacing.pacer import Allowance
from bgops.pacing.sizing import BatchStats
from bgops.steps.dependencies import SIGNATURE_DIFFERS
from bgops.steps.protocol import Worker
from bgops.steps.stops import Again, KeysAreWaiting, SchemaChanged, Stop
from bgops.store import jobs, operations, slots
from bgops.store.jobs import Job


class JobRunner:
    def __init__(self, worker: Worker, step: Batches) -> None:
        self._worker, self._step, self._connection = worker, step, worker.connection
        self._splitter = JobSplitter(worker.connection, worker.slot, step)
        self._isolator = Isolator(worker.connection, worker.slot, step, worker.pacer, worker.log)
        self._alters_tables = False

    def work_next(self) -> bool:
        """Returns False if there is no job to take."""
        if job := self._take():
            self._work(job)
        return job is not None

    def _take(self) -> Job | None:
        worker, connection, step = self._worker, self._connection, self._step
        with connection.transaction({**FAST_BOOKKEEPING, "application_name": worker.slot.tag}):
            row = operations.lock(connection, step.record)
            if row is None or row["step"] != step.record.step or not slots.exists(connection, worker.slot):
                raise jobs.Lost
            # Another slot may have begun a round, whose jobs are worked differently.
            if row["staging_rounds"] != step.record.staging_rounds:
                step.record = operations.load(connection, step.record.id)
            remaining = jobs.remaining(connection, step.record)
            job = jobs.take(connection, step.record, worker.slot.id, self._isolator.jobs_to_take(remaining))
            if job and worker.most_slots > 1 and not job.was_waiting:
                job = self._splitter.split(
                    job,
                    batch_size=worker.pacer.sizing.size,
                    slots=worker.most_slots,
                    lock_timeout=worker.pacer.pacing.lock_timeout,
                )
        if job is None and remaining.waiting >= MOST_WAITING_JOBS:
            raise Stop(KeysAreWaiting())
        if job:
            worker.offer_work()
        return job

    def _work(self, job: Job) -> None:
        worker, pacer = self._worker, self._worker.pacer
        pacer.sizing = pacer.sizing.cleared()
        slots_at_split = worker.most_slots
        while True:
            allowance = worker.wait_for_allowance()
            if worker.most_slots > slots_at_split:
                with self._connection.transaction(FAST_BOOKKEEPING):
                    jobs.give_back(self._connection, job)
                return
            if job.was_waiting:
                allowance = replace(allowance, rows=1, most_changed=math.inf)
            if allowance.rows == 1 and (self._isolator.has_missed_deadline or job.attempts):
                allowance = replace(allowance, skips_gap=True)
            try:
                chunk, stats = self._run_batch(job, allowance)
            except Again:
                continue
            except TooMany as excess:
                pacer.record_rollback(excess.chunk.rows, 0.0)
                pacer.sizing = pacer.sizing.narrowed(min(excess.chunk.rows, allowance.rows))
                continue
            except BatchFailed as failed:
                # No row is to blame for an error that comes from SQL which is out of date.
                is_transient = classify(failed.error) is ErrorKind.TRANSIENT
                if not is_transient and not self._step.signature.holds(self._connection):
                    raise SchemaChanged from None
                if failed.error.sqlstate == SIGNATURE_DIFFERS:
                    # The change went with the rollback, so it was the batch's own, as when a trigger adds a partition.
                    self._alters_tables = True
                elif self._isolator.narrow(job, failed, allowance):
                    return
                continue
            if is_progress := bool(stats.changed or job.was_waiting):
                self._isolator.note_progress()
            worker.note_batch(stats, is_progress=is_progress)
            if chunk.is_last:
                return
            job = replace(job, cursor=chunk.span.high)

    def _run_batch(self, job: Job, allowance: Allowance) -> tuple[Chunk, BatchStats]:
        self._worker.stuck_at = time.monotonic() + self._step.stuck_after(allowance.deadline)
        try:
            return transaction.run(
                self._connection,
                self._worker.slot,
                job,
                self._step,
                allowance,
                checks_first=self._alters_tables,
            )
        finally:
            self._worker.stuck_at = math.inf
