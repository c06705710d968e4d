"""One batch of a DELETE with `--cascade`.

The staged rows only say what to look at, and in which order. A row is written only if, under locks, it still lies
under a root that still matches the filter. A root is a row that the statement itself matched when it was staged.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bgops.cascade import late, paths
from bgops.cascade.graph import DELETE, ROOT, Graph
from bgops.cascade.paths import Node, Paths, Rows
from bgops.cascade.store import RootStore, StoredRoots
from bgops.cascade.triggers import Suspect
from bgops.cascade.writing import PartWriter
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.errors import DatabaseError
from bgops.staging.rows import numbers
from bgops.staging.step import StagedStep
from bgops.staging.store import ChangedRow, loaded
from bgops.steps.saved_tables import SavedTable
from bgops.steps.stops import Again
from bgops.steps.watch import Watch, Writes

# The places of the staged columns. `bgops.cascade.listing` says what they hold.
PART, ID, ROOT_ID, WEIGHT = range(4)

# A parent with more late children than fit in a batch is left for another round of staging. If the application keeps
# ahead of that for several rounds, a batch may take many more, and in the end the parent is a bad row.
_ROUNDS_WITH_SMALL_BATCHES, _MOST_ROUNDS = 5, 20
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
class _BatchRows:
    parents: Rows  # the rows that are locked and looked at before they are deleted
    unlocked: Mapping[int, str]  # by part, the ids of the other rows, as the text of an array
    owners: Mapping[str, str]  # by id, the roots that all these were staged under, each with any checksum


@dataclass(kw_only=True)
class CascadeBatches(StagedStep):
    """`bgops.cascade.step` has the rest of the step."""

    limits_count_every_table = True

    graph: Graph
    # A query for the roots that match now. It gives each one's `id`, and as `root` its id with a checksum of the
    # columns that were read once, if any were.
    matching: Template = field(default_factory=Template)
    # The same with more of the filter, for a root that has lost no row yet.
    matching_at_first: Template | None = None
    has_checksum: bool = False
    oids: Sequence[int] = ()  # for each of the graph's tables, as a `Watch` knows it
    suspects: Sequence[Suspect] = ()
    has_deferred: bool = False  # whether a parent and its few children must go in one batch
    _writer: PartWriter | None = field(init=False, default=None)
    has_triggers: bool = False
    calls_functions: bool = False  # whether the filter calls one that may read the children
    saves: Sequence[SavedTable | None] = ()  # for each of the graph's parts, if it saves or shows its rows

    sampled_roots: RootStore | None = field(init=False, default=None)  # for a dry run
    # Whether to count a parent's unlisted children before deleting them, as at first and after a batch went wrong.
    _counts_first: bool = field(init=False, default=True)
    # The round in which a parent missed the deadline together with its unlisted children, if one did.
    _too_slow_in_round: int = field(init=False, default=0)

    @property
    def _roots(self) -> RootStore:
        return self.sampled_roots or StoredRoots(self.record.id)

    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        transaction.run(set_local(_BY_INDEX))
        self._writer = None
        batch, (first, last) = self._read(transaction), numbers(chunk.span)
        has_folded_rows = chunk.rows > last - first + 1 and not self.has_deferred
        if has_folded_rows and self._too_slow_in_round == self.store.rounds:
            self._roots.stage_again(transaction, batch.owners.values())
            return 0
        try:
            return self._write(transaction, batch, self._limit(chunk), last)
        except DatabaseError as error:
            if not (has_folded_rows and first == last and classify(error) is ErrorKind.DEADLINE):
                raise
            self._too_slow_in_round = self.store.rounds
            raise Again from None

    def _write(self, transaction: Session, batch: _BatchRows, limit: int, number: int) -> int:
        graph = self.graph
        staged, unlocked, owners = batch.parents, batch.unlocked, batch.owners
        own_roots = staged[ROOT] & owners.keys()
        present = set(paths.lock(transaction, graph, ROOT, own_roots, "UPDATE"))
        present.update(paths.lock(transaction, graph, ROOT, owners.keys() - own_roots, "SHARE"))
        if present - owners.keys():
            raise DatabaseError(_REWRITTEN, "23000")
        self._note_vanished(transaction, owners.keys() - present, number)
        matching = self._still_matching(transaction, present)
        roots = {root for root, text in matching.items() if text == owners[root]}
        locked: Rows = defaultdict(set, {ROOT: own_roots & present})
        if roots:
            for table, ids in staged.items():
                locked[table].update(paths.lock(transaction, graph, table, ids - locked[table], "UPDATE"))
        under, parents_of = self._check_paths(transaction, roots, locked, unlocked) if roots else ({}, {})
        kept = {root for root in own_roots & present if (ROOT, root) not in under}
        if kept & matching.keys():
            raise DatabaseError(_CHANGED, "23000")
        if kept and self._roots.partly_deleted(transaction, kept):
            raise DatabaseError(_STOPPED_MATCHING, "23000")

        writer = self._writer = PartWriter(transaction, graph, self.saver, self.saves, self.suspects)
        reached = self._write_unlocked(writer, unlocked, parents_of, under)
        to_delete: Rows = defaultdict(
            set, {t: {row for row in ids if (t, row) in under} for t, ids in locked.items()}
        )
        above = {under[table, row] for table, ids in to_delete.items() for row in ids}
        deleted, changed = set(), 0
        counts_first, self._counts_first = self._counts_first, True
        if closure := late.close(
            transaction, graph, to_delete, writer.written, limit, counts_first=counts_first
        ):
            deleted = owners.keys() & closure.deletes[ROOT]
            changed = len(deleted) - self._finish(transaction, writer, to_delete, closure, limit)
            reached |= above
            if not counts_first and max(writer.written.values(), default=0) > limit:
                raise Again
        elif self.store.rounds < _MOST_ROUNDS:
            self._roots.stage_again(transaction, [owners[root] for root in above])
        else:
            raise DatabaseError(
                "it gets new children faster than they are deleted; stop what adds them", "23000"
            )
        if (partly := reached - deleted) and self._stopped_matching(transaction, partly):
            # If a trigger has done that, the step is compiled again to read the filter once.
            if self.watch:
                self.watch.look(transaction, self.own_writes(self.watch, changed), self.oids)
            raise DatabaseError(_OWN_TRIGGERS, "23000")
        self._roots.note_progress(transaction, partly=partly, deleted=deleted)
        self._counts_first = closure is None
        return max(changed, 0)

    def own_writes(self, watch: Watch, changed: int) -> Writes:
        """The foreign keys' own actions find nothing left to do, unless they pass an update on."""
        own = Counter[tuple[int, str]]()
        for part, count in self._writer.by_part.items() if self._writer else ():
            own[self.oids[self.graph.place_of(part)], "UPDATE" if self.graph.link_of(part) else "DELETE"] += (
                count
            )
        return {(oid, "DELETE"): 0 for oid in self.oids if oid} | dict(own)

    def _still_matching(self, session: Session, roots: set[str]) -> dict[str, str]:
        matching = self.matching_roots(session, roots)
        if self.matching_at_first and (
            whole := matching.keys() - self._roots.partly_deleted(session, matching)
        ):
            condition = self.graph.tables[ROOT].among(self.rows.qualifier, whole)
            spared = whole - {row["id"] for row in session.run(self.matching_at_first.fill(condition)).rows}
            return {root: text for root, text in matching.items() if root not in spared}
        return matching

    def _note_vanished(self, session: Session, roots: set[str], number: int) -> None:
        """A root that has got another key cannot be told from one that someone else has deleted."""
        may_change = any(link.parent == ROOT and link.follows_updates for link in self.graph.links)
        if may_change and (vanished := sorted(self._roots.partly_deleted(session, roots))):
            self._roots.note_progress(session, partly=(), deleted=vanished)
            self.store.add_changed(session, [ChangedRow(number, (vanished[0],), len(vanished))], is_due=False)

    def _finish(
        self, session: Session, writer: PartWriter, to_delete: Rows, closure: late.Closure, limit: int
    ) -> int:
        """A trigger can move a row that is known by its place, so such rows are found again after each group."""
        graph = self.graph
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
                rest: Rows = defaultdict(set, {t: ids for t, ids in to_delete.items() if t not in done})
                found = late.close(session, graph, rest, {}, limit, counts_first=False)
                if found is None or any(found.deletes[table] for table in done):
                    raise DatabaseError(_LEFT_BEHIND, "23000")
                closure = found
        return writer.finish(closure)

    def _read(self, session: Session) -> _BatchRows:
        graph = self.graph
        parents = ", ".join(str(place) for place, table in enumerate(graph.tables) if not table.is_leaf)
        arrays = ", ".join(f"(SELECT {loaded(place)})" for place in (PART, ID, ROOT_ID))
        staged: Rows = defaultdict(set)
        unlocked, owners = dict[int, str](), dict[str, str]()
        for row in session.run(
            f"SELECT part, CASE WHEN part IN ({parents}) THEN ids END AS ids, roots, "
            f"CASE WHEN part NOT IN ({parents}) THEN ids::text END AS text "
            'FROM (SELECT part::int, array_agg(id) AS ids, array_agg(DISTINCT root COLLATE "C") AS roots '
            f"FROM unnest({arrays}) AS staged (part, id, root) GROUP BY 1) AS parts ORDER BY part DESC"
        ).rows:
            if row["ids"]:
                staged[row["part"]] = set(row["ids"])
            else:
                unlocked[row["part"]] = row["text"]
            owners |= {text.rpartition(" ")[0] if self.has_checksum else text: text for text in row["roots"]}
        return _BatchRows(staged, unlocked, owners)

    def matching_roots(self, session: Session, roots: Collection[str]) -> dict[str, str]:
        condition = self.graph.tables[ROOT].among(self.rows.qualifier, roots)
        return {row["id"]: row["root"] for row in session.run(self.matching.fill(condition)).rows}

    def _stopped_matching(self, session: Session, roots: set[str]) -> bool:
        """The roots are locked, so only this transaction can have changed them."""
        if not (self.has_triggers or self.calls_functions):
            return False
        return bool(
            paths.lock(session, self.graph, ROOT, roots - self.matching_roots(session, roots).keys(), "SHARE")
        )

    def _check_paths(
        self, session: Session, roots: set[str], locked: Rows, unlocked: Mapping[int, str]
    ) -> tuple[dict[Node, str], dict[tuple[int, int], list[str]]]:
        """Returns the rows that lie under a root, and for each part and link the parents of its unlocked rows."""
        graph, found = self.graph, Paths(session, self.graph, roots)
        starts: Rows = defaultdict(set, {table: set(ids) for table, ids in locked.items()})
        parents_of = {}
        for part, ids in unlocked.items():
            for place, link in enumerate(graph.links):
                if link is graph.link_of(part) or (link.child == part and link.action == DELETE):
                    parents_of[part, place] = found.lock_parents(link, ids)
                    starts[link.parent].update(parents_of[part, place])
        found.climb(starts)
        return found.under(roots), parents_of

    def _write_unlocked(
        self,
        writer: PartWriter,
        unlocked: Mapping[int, str],
        parents_of: Mapping[tuple[int, int], Sequence[str]],
        under: Mapping[Node, str],
    ) -> set[str]:
        """Updates rows and deletes leaves. Returns the roots that they were under."""
        graph, reached = self.graph, set[str]()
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
        stays_small = self.store.rounds < _ROUNDS_WITH_SMALL_BATCHES
        return max(self.context.batch_size(), chunk.rows, 0 if stays_small else _MOST_LATE_ROWS)
