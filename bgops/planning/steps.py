"""A step is what a request compiles to: a walker that says which rows come next, and a work to do on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.walkers.protocol import Walker
from bgops.work.protocol import Work


@dataclass(frozen=True)
class Step:
    walker: Walker
    work: Work
    family: Sequence[int]  # the walked table with its partitions and children
    writes: Sequence[int] = ()  # the other tables that it writes, by which it is ordered too


@dataclass(frozen=True)
class Compiled:
    """A step, with what was learned while compiling it."""

    step: Step
    warnings: Sequence[str]
    matching: str | None  # a query for the rows that the filter matches
