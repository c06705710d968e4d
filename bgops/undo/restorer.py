"""Writes saved rows back in one transaction, and makes sure that the table's triggers have let them be."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from bgops.db.quoting import literal, set_local
from bgops.db.routines import Trigger
from bgops.db.session import Reply, Session
from bgops.errors import DatabaseError
from bgops.steps.saved_tables import DELETE, INSERT, UPDATE
from bgops.steps.watch import RUN_DEFERRED, UNDO_GUARD, Observer
from bgops.store.operations import Record
from bgops.undo import store
from bgops.undo.segment import Segment
from bgops.undo.store import Slice
from bgops.undo.targets import CONFLICT, Targets

KEPT_BY_TRIGGER = "a trigger kept it from being written"
_OPPOSITE = {INSERT: DELETE, UPDATE: UPDATE, DELETE: INSERT}


class Altered(DatabaseError):
    """Triggers have not left a row as it was saved."""

    def __init__(self, message: str, triggers: Sequence[Trigger]) -> None:
        super().__init__(message, "23000")
        self.triggers = triggers


class Restorer:
    def __init__(
        self,
        session: Session,
        record: Record,
        observer: Observer,
        targets: Targets,
        *,
        force: bool = False,
        is_ordered: bool = False,
    ) -> None:
        """Conflicts are recorded for that operation, whose `writes` are the tables that it restores."""
        self._session, self._record, self._observer = session, record, observer
        self._force, self._is_ordered = force, is_ordered
        self._allowed: Collection[str] = record.request.get("allow", ())
        self._targets = targets
        self._loads: list[tuple[Reply, Sequence[Slice]]] = []
        self._written = Counter[tuple[int, str]]()
        self._is_watching = False
        self.kept_by: list[Trigger] = []  # those that may have kept a row from being updated

    def load(self, unit: Sequence[Slice], wanted: Collection[int] | None = None) -> list[Segment]:
        """With `wanted`, only the rows that have those numbers."""
        session, record, segments = self._session, self._record, list[Segment]()
        for table, found in groupby(unit, lambda each: each.table):
            if (now := self._targets[table]) is None:
                continue
            slices, prefix = list(found), f"bgops.saved{len(segments)}_"
            numbers = [number for each in slices for number in each.numbers]
            listed = f"{{{','.join(map(str, numbers))}}}"
            # A foreign key's check keeps its first plan, which would scan a parent that was empty at the time.
            session.later(
                set_local({"search_path": table.search_path, f"{prefix}0": listed, "enable_seqscan": "off"})
            )
            later = store.blocked(record, min(numbers)) if self._is_ordered else None
            left_out = set() if wanted is None else set(numbers).difference(wanted)
            segments.append(
                Segment(
                    now,
                    slices[0].statement,
                    prefix,
                    numbers,
                    self._force,
                    store.blocked(record),
                    later,
                    left_out,
                )
            )
            self._loads.append((store.load(session, record, slices, prefix), slices))
        return segments

    def _require_loaded(self) -> None:
        """Called once a statement is waiting, so that it goes in one message with the loading of its saved rows."""
        for load, slices in self._loads:
            if load.value != len(slices):
                label = slices[0].table.label
                raise DatabaseError(
                    f"its saved rows cannot be read; the role needs SELECT on {label}", "42501"
                )

    def undo(self, segments: Sequence[Segment]) -> int:
        if not self._is_watching and any(segment.target.triggers for segment in segments):
            self._observer.begin(self._session)
            self._is_watching, self._written = True, Counter()
        deleted, updated, inserted = (
            [s for s in segments if s.saved.verb == verb] for verb in (DELETE, UPDATE, INSERT)
        )
        # Where rows belong together, none is written until it is known that the others can be.
        are_paired = any(segment.saved.paired_by is not None for segment in segments)
        self._lock([*updated, *inserted] if are_paired else [])
        self._find_conflicts(segments if are_paired else deleted)
        changed = self._write_together(deleted)
        changed += sum(self._update(segment) for segment in updated if segment.size)
        if not are_paired:
            self._lock(inserted)
            self._find_conflicts(inserted)
        return changed + self._write_together(inserted)

    def finish(self) -> None:
        """Runs the deferred triggers, and fails if any trigger has changed what the undo cannot account for."""
        if not self._is_watching:
            self._session.later(RUN_DEFERRED)
            return
        others = self._observer.others(self._session, self._written)
        self._observer.require_undoable(self._session, others, self._record.writes, self._allowed)

    def add_conflicts(self, queries: Mapping[Segment, str], sqlstate: str = CONFLICT) -> int:
        replies = {
            segment: store.add_conflicts(self._session, self._record, segment.saved.label, found, sqlstate)
            for segment, found in queries.items()
        }
        if replies:
            self._require_loaded()
        for segment, reply in replies.items():
            segment.left_out.update(reply.value)
        return sum(len(reply.value) for reply in replies.values())

    def _lock(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            self._session.later(segment.lock())

    def _find_conflicts(self, segments: Sequence[Segment]) -> None:
        """A conflict can make others of the rows conflicts too, so they are looked for until there is no new one."""
        others = _interdependent(segments)
        while self.add_conflicts({each: each.conflicts(others) for each in segments if each.size}) and others:
            pass

    def _write_together(self, segments: Sequence[Segment]) -> int:
        session, others = self._session, _interdependent(segments)
        if not (segments := [segment for segment in segments if segment.size]):
            return 0
        first, differs = segments[0], False
        if len(segments) > 1:
            writes = ", ".join(
                f"w{n} AS ({segment.write(others)} RETURNING 1)" for n, segment in enumerate(segments)
            )
            items = ", ".join(f"(SELECT count(*) FROM w{n})" for n in range(len(segments)))
            counts = session.run(f"WITH {writes} SELECT ARRAY[{items}] AS counts").rows[0]["counts"]
        elif not first.saved.key and _row_triggers(first, INSERT):
            (row,) = session.run(first.comparing_without_key()).rows
            counts, differs = [row["count"]], row["differing"]
        else:
            counts = [session.run(first.write(others)).count]
        for segment, count in zip(segments, counts, strict=True):
            verb = _OPPOSITE[segment.saved.verb]
            self._written[segment.target.root, verb] += count
            if count < segment.size and not (self._force and verb == DELETE):
                raise Altered(
                    KEPT_BY_TRIGGER, [each for each in segment.target.triggers if verb in each.verbs]
                )
            if differs:
                self._require_waived(segment, [column.name for column in segment.saved.columns])
            if verb == INSERT and segment.target.triggers:
                self._clear_children(segment, segments)
                self._correct(segment, is_inserted=True)
        return sum(counts)

    def _update(self, segment: Segment) -> int:
        """The statement's own filter keeps it off conflicts, so there is nothing to lock first."""
        drift = segment.drift
        returned = "".join(f", {condition} AS d{n}" for n, condition in enumerate(drift.values()))
        drifted = ", ".join(f"bool_or(d{n})" for n in range(len(drift)))
        reply = self._session.later(
            f"WITH written AS ({segment.write(())} RETURNING s.number{returned}) "
            f"SELECT count(*), ARRAY[{drifted}]::boolean[] AS drifted, "
            f"CASE WHEN count(*) < {literal(segment.size)} THEN array_agg(number) END AS numbers FROM written"
        )
        self._require_loaded()
        (row,) = reply.rows
        self._written[segment.target.root, UPDATE] += row["count"]
        if row["count"] < segment.size:
            left_out = set(segment.left_out)
            segment.left_out.update(row["numbers"] or ())
            self.add_conflicts({segment: segment.conflicts(())})
            if segment.size:
                self.kept_by += _row_triggers(segment, UPDATE)
                self.add_conflicts(
                    {segment: segment.conflicts((), f"it changed meanwhile, or {KEPT_BY_TRIGGER}")}
                )
            segment.left_out = left_out | (set(segment.numbers) - set(row["numbers"] or ()))
        self._require_waived(
            segment, [name for name, is_so in zip(drift, row["drifted"], strict=True) if is_so]
        )
        if segment.size:
            self._correct(segment, is_inserted=False)
        return int(row["count"])

    def _correct(self, segment: Segment, *, is_inserted: bool) -> None:
        """A trigger may have hashed a password again, say. One more UPDATE usually puts that right."""
        if not segment.saved.key or not _row_triggers(segment, INSERT if is_inserted else UPDATE):
            return
        if wrong := self._differing(segment, except_the_present=not is_inserted):
            self._written[segment.target.root, UPDATE] += self._session.run(segment.correcting(wrong)).count
            self._require_waived(segment, list(self._differing(segment, except_the_present=True)))

    def _differing(self, segment: Segment, *, except_the_present: bool) -> dict[str, str]:
        differences = segment.differences(except_the_present=except_the_present)
        found = self._session.run(segment.comparing(differences)).rows[0]["differing"]
        return {name: each for (name, each), is_so in zip(differences.items(), found, strict=True) if is_so}

    def _require_waived(self, segment: Segment, columns: Sequence[str]) -> None:
        if not columns:
            return
        found = _row_triggers(segment, UPDATE) + (
            _row_triggers(segment, INSERT) if segment.saved.verb == DELETE else []
        )
        blamed = [each for each in found if any(map(each.may_set, columns))] or found
        if guilty := list(
            {each.name: each for each in blamed if not each.is_waived(UNDO_GUARD, self._allowed)}.values()
        ):
            raise Altered(f"a trigger changes {', '.join(columns)} of the restored row", guilty)

    def _clear_children(self, segment: Segment, unit: Sequence[Segment]) -> None:
        """Where a trigger has been allowed to give a restored row children, the saved ones take their place."""
        if not any(
            each.is_waived(UNDO_GUARD, self._allowed)
            for each in segment.target.triggers
            if INSERT in each.verbs
        ):
            return
        restored = {
            row["full_name"] for row in self._session.rows("catalog.topmost", tables=self._record.writes)
        }
        restored -= {each.saved.name for each in unit}
        for link in segment.target.links:
            if link["is_incoming"] and link.get("child") in restored:
                with self._observer.ignoring(self._session):
                    self._session.run(segment.clearing(link))


def _interdependent(segments: Sequence[Segment]) -> list[Segment]:
    return [segment for segment in segments if segment.saved.is_atomic or segment.saved.own_links]


def _row_triggers(segment: Segment, verb: str) -> list[Trigger]:
    return [each for each in segment.target.triggers if each.is_before_row and verb in each.verbs]
