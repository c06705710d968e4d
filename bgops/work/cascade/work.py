"""One batch of a DELETE with `--cascade`.

The staged rows only say what to look at, and in which order. A row is written only if, under locks, it still lies
under a root that still matches the filter. A root is a row that the statement itself matched when it was staged.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, Range
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.store import cascades
from bgops.walkers.cascade import CascadeWalker
from bgops.walkers.graph import DELETE, ROOT, Graph
from bgops.walkers.protocol import Walker
from bgops.walkers.staged import numbers
from bgops.work.cascade import late, paths
from bgops.work.cascade.paths import Node, Paths, Rows
from bgops.work.cascade.writing import Writer
from bgops.work.protocol import Work, WorkContext
from bgops.work.saving import Again

# A parent with more late children than fit in a batch is left for another round of staging. If the application keeps
# ahead of that for several rounds, a batch may take many more, and in the end the parent is a bad row.
_PATIENT_ROUNDS, _MOST_ROUNDS = 5, 20
_MOST_LATE_ROWS = 10_000

# By its statistics, a large parent's children are still most of their table. A plain index scan also marks the entries
# of deleted rows, so that the foreign key's own check passes them quickly.
_BY_INDEX = {"enable_seqscan": "off", "enable_bitmapscan": "off"}

_STOPPED_MATCHING = (
    "it stopped matching the filter after some of the rows under it had been deleted, so the rest "
    "was left alone"
)
_CHANGED = "it has changed in a column that the filter read once, at the start, so it was left alone"
_OWN_TRIGGERS = (
    "deleting it stops its root from matching the filter, through a trigger or a function that the filter calls; "
    "name the roots by their keys instead, or give --method snapshot"
)
_REWRITTEN = "its key was rewritten as an equal value; cancel the operation, and queue it with --again"
_LEFT_BEHIND = (
    "a trigger or rule kept a row under it from being deleted, or added one, which would leave that row with no "
    "parent; disable that, or deal with these rows first"
)


@dataclass(frozen=True)
class _Staged:
    parents: Rows  # the rows that are locked and looked at before they are deleted
    unlocked: Mapping[int, str]  # by part, the ids of the other rows, as the text of an array
    owners: Mapping[str, str]  # by id, the roots that all these were staged under, each with any checksum


@dataclass(kw_only=True)
class CascadeWork(Work):
    kind = "cascade"
    limits_count_every_table = True

    # A query for the roots that match now, before and after a condition on their ids. It gives each one's `id`, and as
    # `root` its id with a checksum of the columns that were read once, if any were.
    matching: tuple[str, str]
    has_checksum: bool = False
    has_triggers: bool = False
    calls_functions: bool = False  # whether the filter calls one that may read the children

    _context: WorkContext = field(init=False)
    _graph: Graph = field(init=False)
    _is_wary: bool = field(init=False, default=True)  # true at first, and after a batch that went wrong
    _too_slow_in_round: int = field(
        init=False, default=0
    )  # if a parent missed the deadline with its folded children

    def open(self, context: WorkContext) -> None:
        assert isinstance(context.walker, CascadeWalker)
        self._context, self._graph = context, context.walker.graph

    def sql(self, walker: Walker, condition: str, span: Range | None = None) -> str:
        assert isinstance(walker, CascadeWalker)
        graph = walker.graph
        written = {link.child for link in graph.links if link.updates}
        tables = [table for place, table in enumerate(graph.tables) if table.is_deleted or place in written]
        return " UNION ALL ".join(
            f"SELECT FROM (SELECT FROM {each.source} FOR UPDATE) AS locked" for each in tables
        )

    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        transaction.run(set_local(_BY_INDEX))
        batch = self._read(transaction, conditions[0])
        first, last = numbers(chunk.span)
        has_folded_rows = chunk.rows > last - first + 1
        if has_folded_rows and self._too_slow_in_round == self._context.record.staging_rounds:
            cascades.stage_again(transaction, self._context.record, batch.owners.values())
            return 0
        try:
            return self._write(transaction, batch, self._limit(chunk))
        except DatabaseError as error:
            if not (has_folded_rows and first == last and classify(error) is ErrorKind.DEADLINE):
                raise
            self._too_slow_in_round = self._context.record.staging_rounds
            raise Again from None

    def _write(self, transaction: Session, batch: _Staged, limit: int) -> int:
        graph, record = self._graph, self._context.record
        staged, unlocked, owners = batch.parents, batch.unlocked, batch.owners
        own_roots = staged[ROOT] & owners.keys()
        present = set(paths.lock(transaction, graph, ROOT, own_roots, "UPDATE"))
        present.update(paths.lock(transaction, graph, ROOT, owners.keys() - own_roots, "SHARE"))
        if present - owners.keys():
            raise DatabaseError(_REWRITTEN, "23000")
        matching = self._matching(transaction, present)
        roots = {root for root, text in matching.items() if text == owners[root]}
        locked: Rows = defaultdict(set, {ROOT: own_roots & present})
        for table, ids in staged.items() if roots else ():
            locked[table].update(paths.lock(transaction, graph, table, ids - locked[table], "UPDATE"))

        under, parents_of = self._check_paths(transaction, roots, locked, unlocked)
        kept = {root for root in own_roots & present if (ROOT, root) not in under}
        if kept & matching.keys():
            raise DatabaseError(_CHANGED, "23000")
        if kept and cascades.any_is_partly_deleted(transaction, record, kept):
            raise DatabaseError(_STOPPED_MATCHING, "23000")

        writer = Writer(transaction, graph, self.saver, self.saved_tables)
        reached = self._write_unlocked(writer, unlocked, parents_of, under)
        doomed: Rows = defaultdict(
            set, {t: {row for row in ids if (t, row) in under} for t, ids in locked.items()}
        )
        above = {under[table, row] for table, ids in doomed.items() for row in ids}
        deleted, changed = set(), 0
        is_wary, self._is_wary = self._is_wary, True
        if closure := late.close(transaction, graph, doomed, writer.written, limit, is_wary=is_wary):
            deleted = owners.keys() & closure.deletes[ROOT]
            changed = len(deleted) - self._finish(transaction, writer, doomed, closure, limit)
            reached |= above
            if not is_wary and max(writer.written.values(), default=0) > limit:
                raise Again
        elif record.staging_rounds < _MOST_ROUNDS:
            cascades.stage_again(transaction, record, [owners[root] for root in above])
        else:
            raise DatabaseError(
                "it gets new children faster than they are deleted; stop what adds them", "23000"
            )
        if (partly := reached - deleted) and self._stopped_matching(transaction, partly):
            raise DatabaseError(_OWN_TRIGGERS, "23000")
        cascades.note_progress(transaction, record, partly=partly, deleted=deleted)
        self._is_wary = closure is None
        return max(changed, 0)

    def _finish(
        self, session: Session, writer: Writer, doomed: Rows, closure: late.Closure, limit: int
    ) -> int:
        """A trigger can move a row that is known by its place, so such rows are found again after each group."""
        graph = self._graph
        if not (
            self.has_triggers
            and any(ids and graph.tables[t].is_by_place for t, ids in closure.deletes.items())
        ):
            return writer.finish(closure)
        done = set[int]()
        for group in reversed(graph.groups[1:]):
            done.update(group)
            if rows := {table: closure.deletes[table] for table in group if closure.deletes[table]}:
                writer.finish(replace(closure, deletes=defaultdict(set, rows)))
                rest: Rows = defaultdict(set, {t: ids for t, ids in doomed.items() if t not in done})
                found = late.close(session, graph, rest, {}, limit, is_wary=False)
                if found is None or any(found.deletes[table] for table in done):
                    raise DatabaseError(_LEFT_BEHIND, "23000")
                closure = found
        return writer.finish(closure)

    def _read(self, session: Session, staged_rows: str) -> _Staged:
        graph = self._graph
        parents = ", ".join(str(place) for place, table in enumerate(graph.tables) if not table.is_leaf)
        staged: Rows = defaultdict(set)
        unlocked, owners = dict[int, str](), dict[str, str]()
        for row in session.run(
            f"SELECT part, CASE WHEN part IN ({parents}) THEN ids END AS ids, roots, "
            f"CASE WHEN part NOT IN ({parents}) THEN ids::text END AS text "
            "FROM (SELECT bgops_part AS part, array_agg(bgops_id) AS ids, array_agg(DISTINCT bgops_root COLLATE "
            '"C") AS roots '
            f"FROM {staged_rows} GROUP BY 1) AS parts ORDER BY part DESC"
        ).rows:
            if row["ids"]:
                staged[row["part"]] = set(row["ids"])
            else:
                unlocked[row["part"]] = row["text"]
            owners |= {text.rpartition(" ")[0] if self.has_checksum else text: text for text in row["roots"]}
        return _Staged(staged, unlocked, owners)

    def _matching(self, session: Session, roots: Collection[str]) -> dict[str, str]:
        condition = self._graph.tables[ROOT].among(self._context.walker.qualifier, roots)
        return {row["id"]: row["root"] for row in session.run(condition.join(self.matching)).rows}

    def _stopped_matching(self, session: Session, roots: set[str]) -> bool:
        """The roots are locked, so only this transaction can have changed them."""
        if not (self.has_triggers or self.calls_functions):
            return False
        return bool(
            paths.lock(session, self._graph, ROOT, roots - self._matching(session, roots).keys(), "SHARE")
        )

    def _check_paths(
        self, session: Session, roots: set[str], locked: Rows, unlocked: Mapping[int, str]
    ) -> tuple[dict[Node, str], dict[tuple[int, int], list[str]]]:
        """Returns the rows that lie under a root, and for each part and link the parents of its unlocked rows."""
        graph, found = self._graph, Paths(session, self._graph, roots)
        starts: Rows = defaultdict(set, {table: set(ids) for table, ids in locked.items()})
        parents_of = {}
        for part, ids in unlocked.items() if roots else ():
            for place, link in enumerate(graph.links):
                if link is graph.link_of(part) or (link.child == part and link.action == DELETE):
                    parents_of[part, place] = found.lock_parents(link, ids)
                    starts[link.parent].update(parents_of[part, place])
        found.climb(starts if roots else {})
        return found.under_roots(), parents_of

    def _write_unlocked(
        self,
        writer: Writer,
        unlocked: Mapping[int, str],
        parents_of: Mapping[tuple[int, int], Sequence[str]],
        under: Mapping[Node, str],
    ) -> set[str]:
        """Updates rows and deletes leaves. Returns the roots that they were under."""
        graph, reached = self._graph, set[str]()
        for part, ids in unlocked.items():
            ways, roots = [], set[str]()
            for place, link in enumerate(graph.links):
                if parents := [
                    row for row in parents_of.get((part, place), ()) if (link.parent, row) in under
                ]:
                    ways.append(graph.has_parent_among(link, parents))
                    roots.update(under[link.parent, row] for row in parents)
            if ways:
                # IS TRUE keeps the planner off the link's index, where it would read all of a parent's children.
                (count,) = writer.write(
                    {part: f"{graph.table_of(part).among('c', ids)} AND ({' OR '.join(ways)}) IS TRUE"}
                )
                reached |= roots if count else set()
        return reached

    def _limit(self, chunk: Chunk) -> int:
        is_patient = self._context.record.staging_rounds < _PATIENT_ROUNDS
        return max(self._context.batch_size(), chunk.rows, 0 if is_patient else _MOST_LATE_ROWS)
