"""What `--keep-undo` costs, and how long an undo takes."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

from benchmarks.data import REVERIFY, Task, bgops_run, items, on_a_copy
from benchmarks.harness import Figure, interleaved, require, seasoned_cluster, seconds
from benchmarks.pacing import WAL
from tests.support import Database

ROWS = 1_000_000
KEEP = ("--keep-undo", "1h")
PURGE = Task("DELETE FROM items WHERE state = 2", f"SELECT abs(count(*) - {ROWS // 10}) FROM items")
ARCHIVE = Task(f"WITH gone AS ({PURGE.sql} RETURNING *) INSERT INTO archive SELECT * FROM gone", PURGE.left)
_CONTENTS = "SELECT sum(hashtextextended(i::text, 0)) FROM items i"


def measure() -> Iterator[Figure]:
    others: dict[str, list[float]] = defaultdict(list)

    def way(name: str, task: Task, *options: str) -> Callable[[], float]:
        def action(database: Database) -> float:
            before = database.value(WAL)
            took = bgops_run(task, *options)(database)
            others[f"{name} WAL"].append(float(database.value(WAL) - before))
            return took

        return on_a_copy(template, task, action)

    def undoing(task: Task) -> tuple[float, float]:
        with template.clone() as copy:
            before, doing = copy.value(_CONTENTS), bgops_run(task, *KEEP)(copy)
            copy.execute("CHECKPOINT", role="postgres")
            took = seconds(lambda: copy.ok("undo", 1, timeout=600))
            require(copy.value(_CONTENTS) == before, "the undo to restore every row")
        return took, doing

    def ratio(name: str, one: float, other: float, unit: str = "s", **goal: float) -> Figure:
        return Figure(
            name, one / other, "times", note=f"{one:,.2f} {unit} against {other:,.2f} {unit}", **goal
        )

    with seasoned_cluster() as cluster, items(cluster, ROWS) as template:
        template.execute("CREATE TABLE archive (LIKE items)")
        took = interleaved({"update": way("update", REVERIFY), "saving": way("saving", REVERIFY, *KEEP)})
        yield ratio(
            "an UPDATE with --keep-undo, against without", took["saving"], took["update"], at_most=1.4
        )
        saving, plain = (statistics.median(others[f"{name} WAL"]) / 1024**2 for name in ("saving", "update"))
        yield ratio("  its WAL", saving, plain, "MB", at_most=1.3)
        yield ratio(
            "undoing it, against doing it without --keep-undo",
            undoing(REVERIFY)[0],
            took["update"],
            at_most=2,
        )
        took = interleaved({"archive": way("archive", ARCHIVE), "purge": way("purge", PURGE, *KEEP)})
        yield ratio(
            "a DELETE with --keep-undo, against one into an archive",
            took["purge"],
            took["archive"],
            at_most=1.33,
        )
        yield ratio("undoing it, against doing it", *undoing(PURGE))
