"""A step is what a request compiles to: a walker that says which rows come next, and a work to do on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bgops.db.catalog import Table
from bgops.walkers.protocol import Walker
from bgops.work.protocol import Recheck, Work


@dataclass(frozen=True)
class Step:
    walker: Walker
    work: Work
    relation: int  # the table that the walker names
    family: Sequence[int]  # that table with its partitions and children
    writes: Sequence[int] = ()  # the other tables that it writes, by which it is ordered too
    method: str = "range"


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
class Compiled:
    """A step, with what was learned while compiling it."""

    step: Step
    warnings: Sequence[str]
    matching: str | None  # a query for the rows that the filter matches
    reason: str = "each batch reads only its own range of the key"  # why it has this method
    reads: str = "Every table is read as it is when each batch runs."
    is_linear: bool = True  # false if every batch reads much besides its own rows, which a warning then says
    # By table, the joined columns that have no index.
    unindexed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    targets: Sequence[Table] = ()  # the tables that the statement names and writes
    deletes: bool = False
    followed: frozenset[str] = frozenset()  # those of --follow that it uses
    outline: Callable[[float], Sequence[Branch]] = (
        lambda _: ()
    )  # given the seconds that it may spend counting
    ids_of: Callable[[int], str] = str  # for a cascade, a query for the rows that go from one of its tables
    is_cascade: bool = False
    filter: Recheck | None = None  # the walked table's rows that match, before and after a further condition
    without_saving: Work | None = None  # the work as it would be if it did not save or show its rows
    for_dry_run: Callable[[], "Compiled"] | None = None  # the same, with a work that shows its rows
