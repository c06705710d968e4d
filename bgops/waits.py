"""Why an operation is held. Programs go by a wait's kind; its text is only for people.

The view `bgops.operations` works out the other kinds of wait, such as `no_runner` and `slot`, by itself.
"""

from dataclasses import dataclass
from enum import Enum

# How long a hold normally lasts before the operation is tried again.
RECHECK = 1.0


class WaitKind(Enum):
    """Each has a label for `waiting_kind` and the metrics, a sentence, and advice."""

    WINDOW = "window", "It is outside its window", "To run it now, use bgops tune {id} --window off."
    REPLICA_LAG = (
        "replica_lag",
        "It is held because of replica lag",
        "To go on regardless, raise --max-lag or turn it off with bgops tune {id}.",
    )
    WAL_RATE = (
        "wal_rate",
        "The server's WAL rate is too high",
        "To go faster, raise --max-wal-rate with bgops tune {id}.",
    )
    WAL_ARCHIVE = (
        "wal_archive",
        "It is held until WAL archiving catches up",
        "Fix the archiver, or raise --max-archive-backlog with bgops tune {id}.",
    )
    LOGICAL_SLOT = (
        "logical_slot",
        "It is held for a replication slot",
        "Let its consumer catch up, or drop the slot. To go on regardless, use bgops tune {id} --max-slot-lag off.",
    )
    VACUUM = (
        "vacuum",
        "Vacuum cannot reclaim the table's space",
        "It goes on when that has ended. To let the table grow instead, use bgops tune {id} --vacuum-every off.",
    )
    HOLD_WHILE = (
        "hold_while",
        "It is held by the --hold-while query",
        "To go on regardless, use bgops tune {id} --hold-while off.",
    )
    ROW_LOCK = (
        "row_lock",
        "It is waiting for a row lock",
        "If this lasts, look for a long transaction in pg_stat_activity.",
    )
    TABLE_LOCK = (
        "table_lock",
        "It is waiting for a table lock",
        "If this lasts, look for DDL or LOCK TABLE in pg_stat_activity.",
    )
    DEADLINE = (
        "deadline",
        "A batch cannot meet its deadline",
        "Make it faster and run bgops resume {id}, or raise --batch-timeout with bgops tune {id}.",
    )
    RIGHTS = "rights", "The runner's role is missing rights", "It goes on by itself once they are granted."
    REPLICA = "replica", "The sweep cannot use its replica", "Check replica_url and the replica itself."
    REFRESHES = (
        "refreshes",
        "The sweep is waiting for the refreshes of what it found",
        "Keep a runner up that imports the reconciler.",
    )
    STAGING = (
        "staging",
        "Its rows could not be staged",
        "Staging starts again from the beginning, so it needs bgops run, bgops finalize or bgops schedule --loop.",
    )
    INTERRUPTED = (
        "interrupted",
        "A long statement was interrupted",
        "It starts again, so it needs bgops run, bgops finalize or bgops schedule --loop.",
    )
    POOLER = "pooler", "This step cannot run through a pooler", "Run bgops finalize {id} with a direct URL."
    ERROR = "error", "Retrying after an error", "If this lasts, check the server and the connection to it."

    def __init__(self, label: str, sentence: str, advice: str) -> None:
        self.label, self.sentence, self.advice = label, sentence, advice


@dataclass(frozen=True)
class Hold:
    """The operation must give up its slot, and be tried again after `seconds`.

    Each change of its text is recorded in the history, so `details` should not include a running figure.
    """

    kind: WaitKind
    details: str | None = None
    seconds: float = RECHECK
    is_private: bool = False  # whether the details may quote a row, and so must stay out of the log

    @property
    def cause(self) -> str:
        return (
            f"{self.kind.sentence}: {self.details.removesuffix('.')}."
            if self.details
            else f"{self.kind.sentence}."
        )

    def text(self, operation: int) -> str:
        return f"{self.cause} {self.kind.advice.format(id=operation)}"

    @property
    def logged(self) -> str:
        return f"{self.kind.sentence}." if self.is_private else self.cause


class MustWait(Exception):
    """Raised by work that cannot go on for now."""

    def __init__(self, hold: Hold) -> None:
        super().__init__(hold.cause)
        self.hold = hold
