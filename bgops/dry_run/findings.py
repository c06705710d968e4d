"""What a dry run finds out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest


@dataclass(frozen=True)
class RowChange:
    """One row, as a dry run or `bgops changes` prints it. A row that is absent is None."""

    table: str
    key: Sequence[str | None]
    before: Mapping[str, str | None] | None
    after: Mapping[str, str | None] | None


@dataclass(frozen=True)
class Branch:
    """One line of the tree of tables that a DELETE reaches."""

    table: str
    depth: int
    action: str
    rows: int | None  # None if the table is counted in an earlier line, or cannot be read
    is_counted: bool  # false if `rows` is the planner's estimate
    link: str | None = None
    columns: Sequence[str] = ()
    parent: str | None = None
    indexed: bool | None = None


@dataclass(frozen=True)
class Problem:
    table: str
    key: Sequence[str]  # empty if no single row is to blame
    sqlstate: str
    error: str


@dataclass
class Findings:
    """Of one step, or of all. An estimate that could not be made is None, and `unknown` then says why."""

    samples: list[list[RowChange]] = field(default_factory=list)  # one list for each batch
    errors: list[Problem] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    batches: int = 0
    table_rows: float = 0
    rows_changed: float | None = None
    seconds: float | None = None
    wal_bytes: float | None = None
    growth_bytes: float | None = None
    tables: Sequence[Branch] = ()  # for a cascade, the rows of each table

    def sample(self, size: int) -> list[RowChange]:
        """Takes from each batch in turn, and prefers rows in which something differs."""
        mixed = [change for change in chain.from_iterable(zip_longest(*self.samples)) if change]
        return sorted(mixed, key=lambda change: change.before == change.after)[:size]


def combined(steps: Sequence[Findings], scale: float, *, is_script: bool) -> Findings:
    """`scale` is how many times as many steps there are as were tried."""

    def total(values: Iterable[float | None]) -> float | None:
        known = list(values)
        return None if None in known else scale * sum(value or 0 for value in known)

    return Findings(
        samples=[step.sample(1000) for step in steps],
        errors=[error for step in steps for error in step.errors],
        unknown=list(dict.fromkeys(note for step in steps for note in step.unknown)),
        tables=steps[0].tables if len(steps) == 1 else (),
        batches=sum(step.batches for step in steps),
        # A share of the table means something only if each table has one statement.
        table_rows=0 if is_script else scale * sum(step.table_rows for step in steps),
        rows_changed=total(step.rows_changed for step in steps),
        seconds=total(step.seconds for step in steps),
        wal_bytes=total(step.wal_bytes for step in steps),
        growth_bytes=total(step.growth_bytes for step in steps),
    )
