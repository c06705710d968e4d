"""A step, with what was learned while compiling it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bgops.db.catalog import Table
from bgops.db.keys import Range
from bgops.dry_run.findings import Branch
from bgops.statement.times import TimeUse
from bgops.steps.protocol import Step


@dataclass(frozen=True, kw_only=True)
class Compiled:
    step: Step
    table: Table  # the one that it walks
    family: Sequence[int]  # that table with its partitions and children
    writes: Sequence[int]  # by these tables and the next, it is ordered among other operations
    reads_tables: Sequence[int]
    rows: int  # about how many it will examine
    warnings: Sequence[str]
    functions: Sequence[str] = ()  # the user's own, which it calls by their bare names
    time_use: TimeUse = field(default_factory=TimeUse)
    deletes: bool = False
    copies_from: Sequence[int] = ()  # the tables whose rows it inserts elsewhere, and leaves where they are
    erases: Sequence[str] = ()  # the columns that it overwrites with something unrelated
    is_cascade: bool = False
    followed: frozenset[str] = frozenset()  # those of --follow that it uses

    # The rest is for `plan`. Its callables work only in the transaction that compiled the step.
    reason: str = "each batch reads only its own range of the key"  # why it has this method
    reads: str = "Every table is read as it is when each batch runs."
    key: Sequence[str] = ()
    index: str | None = None
    span: Range | None = None  # its first and last key, under the method range
    narrowed_by: Sequence[str] = ()
    matching: str | None = None  # a query for the rows that the filter matches
    is_linear: bool = True  # false if every batch reads much besides its own rows, which a warning then says
    # By table, the joined columns that have no index.
    unindexed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The statements of a first batch of so many rows, without what saves the rows.
    first_batch: Callable[[int], list[str]] = lambda _: []
    possible_links: Callable[[], list[str]] = list  # what --follow could name, where there is no foreign key
    # The tables that a DELETE reaches, given the seconds that it may spend counting their rows.
    outline: Callable[[float], Sequence[Branch]] = lambda _: ()
