"""A statement that is to run in batches, but cannot be compiled yet."""

from dataclasses import dataclass

from bgops.db.session import Connection, Session
from bgops.ddl.step import rows_in
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings
from bgops.steps.counts import Count
from bgops.steps.protocol import Step, Worker
from bgops.steps.stops import Ending


@dataclass(kw_only=True)
class PendingStatement(Step):
    """Stands for a statement that runs in batches, until the earlier steps have made what it needs."""

    kind = "pending"

    table: str

    def prepare(self, worker: Worker) -> None:
        raise AssertionError("it is compiled before it starts")

    def do_next(self, worker: Worker) -> bool:
        raise AssertionError("it is compiled before it starts")

    def rows_left(self, connection: Connection, enough: int) -> int:
        return rows_in(connection, self, [self.table], enough)

    def ending(self, session: Session) -> Ending | None:
        return Ending() if self.record.bounded else None

    def counts(self, where: str | None) -> list[Count]:
        return []

    def try_out(self, bench: Bench) -> Findings:
        return Findings(
            unknown=[
                "a statement that needs the schema changes above it was not tried; use --canary to try it"
            ]
        )
