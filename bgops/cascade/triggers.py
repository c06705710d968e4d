"""Triggers under a cascade. PostgreSQL deletes a parent before its children, and bgops does it the other way round."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bgops.cascade.graph import ROOT, Graph
from bgops.cascade.reading import Reach, graph_of
from bgops.db import routines
from bgops.db.catalog import Index
from bgops.db.errors import REFUSED
from bgops.db.queries import query
from bgops.db.routines import Text, Trigger
from bgops.db.session import Reply, Session
from bgops.errors import DatabaseError, InvalidStatement
from bgops.steps.saved_tables import DELETE, UPDATE

_GUARD = "delete-trigger"


@dataclass(frozen=True)
class Suspect:
    """A trigger whose source says that it may notice a table above or beside it. The batches see whether it does."""

    table: int  # its own, in the graph
    above: Sequence[int]  # the OIDs of that other table and its partitions
    by_update: bool  # whether it would set off that table's triggers, and not read it
    refusal: str


@dataclass(frozen=True)
class Triggers:
    graph: Graph
    by_table: Mapping[int, Sequence[Trigger]]  # whatever their verbs
    suspects: Sequence[Suspect]
    has_deferred: bool


def of(session: Session, reach: Reach, key: Index, allowed: Collection[str]) -> Triggers:
    """Builds the graph, whose batches depend on the triggers, and refuses those that cannot be right."""
    every = {place: routines.triggers(session, reach.families[place]) for place in reach.written}
    fired = {
        place: [each for each in found if _verbs(reach, place) & set(each.verbs)]
        for place, found in every.items()
    }
    may_keep = {
        place: [
            each for each in found if DELETE in each.verbs and (each.is_before_row or each.kind == "rule")
        ]
        for place, found in fired.items()
        if place in reach.deleted
    }
    _refuse(
        [each for place, found in may_keep.items() if reach.is_parent(place) for each in found],
        allowed,
        "runs before a row is deleted, and may keep the row or read its children, but --cascade deletes those first",
        "if it does neither",
    )
    suspects = list(_suspects(session, reach, graph_of(session, reach, key), every, fired, allowed))
    deferred = {
        place: [each for each in found if each.is_deferred] for place, found in fired.items() if place != ROOT
    }
    graph = graph_of(
        session,
        reach,
        key,
        by_id={
            *(place for place, found in may_keep.items() if found),
            *(each.table for each in suspects if not deferred.get(each.table)),
        },
        # A child that a trigger can fail must be staged, so that it can be named.
        unfolded=[place for place, found in fired.items() if found and not deferred.get(place)],
    )
    ways = Counter(link.child for link in graph.links)
    folded = {link.child for link in graph.links if link.is_folded and ways[link.child] == 1}
    _refuse(
        [each for place, found in deferred.items() if place not in folded for each in found],
        allowed,
        "is deferred, so it may hold only for a group of rows that --cascade would split between batches",
        "if it holds for any part of them, or else leave out --cascade",
    )
    return Triggers(graph, every, suspects, any(deferred.values()))


def _verbs(reach: Reach, place: int) -> set[str]:
    is_updated = any(link.child == place and link.updates for link in reach.links)
    return {*([DELETE] if place in reach.deleted else []), *([UPDATE] if is_updated else [])}


def _refuse(found: Sequence[Trigger], allowed: Collection[str], problem: str, when: str) -> None:
    if guilty := routines.not_waived(found, _GUARD, allowed):
        raise InvalidStatement(
            f"{' and '.join(map(str, guilty))} {problem}; give {routines.allow_flags(_GUARD, guilty)} {when}"
        )


def _suspects(
    session: Session,
    reach: Reach,
    graph: Graph,
    every: Mapping[int, Sequence[Trigger]],
    fired: Mapping[int, Sequence[Trigger]],
    allowed: Collection[str],
) -> Iterator[Suspect]:
    names = (
        {place: routines.names_of(session, reach.families[place]) for place in reach.deleted}
        if any(fired.values())
        else {}
    )
    for place, found in fired.items():
        above = graph.above(place)
        # PostgreSQL runs a child's triggers once the tables beside it have lost their rows too.
        beside = {other for other in reach.deleted if other != place and place not in graph.above(other)}
        for trigger in routines.not_waived(found, _GUARD, allowed):
            if trigger.is_deferred or not above:
                continue
            text = Text.of_triggers(session, [trigger])
            for other in sorted(above | beside):
                table, family = reach.tables[other], reach.families[other]
                if text.may_read(names[other]):
                    yield Suspect(place, family, False, _refusal(trigger, f"reads {table.label}"))
                if text.writes(names[other]) and (
                    text.names & {"returning", "found", "row_count"}
                    or _notices(every[other], text.may_update(names[other], table.columns))
                ):
                    yield Suspect(place, family, True, _refusal(trigger, f"updates {table.label}"))


def _refusal(trigger: Trigger, effect: str) -> str:
    return (
        f"{trigger} {effect}, whose row PostgreSQL would already have deleted, but --cascade deletes in another "
        f"order; if that makes no difference, repeat the command with {routines.allow_flags(_GUARD, [trigger])}"
    )


def _notices(found: Sequence[Trigger], columns: set[str]) -> bool:
    """Whether an update of these columns matters to a table's own triggers, although the row is about to go.

    It does not to one that only sets columns of the row, or that logs its deletion as well.
    """
    for each in found:
        if DELETE in each.verbs:
            if columns & routines.names_in(each.source):
                return True
        elif UPDATE in each.verbs and not each.is_before_row:
            return True
    return False


def scans(session: Session, suspects: Sequence[Suspect]) -> Reply | None:
    """Asked before and after a statement that sets off these triggers."""
    tables = sorted({oid for each in suspects for oid in each.above})
    return session.later(query("steps.scans", tables=tables)) if tables else None


def require_innocent(suspects: Sequence[Suspect], before: Reply, after: Reply) -> None:
    scanned, updated = Counter[int](), Counter[int]()
    for was, now in zip(before.rows, after.rows, strict=True):
        scanned[now["oid"]], updated[now["oid"]] = (
            now["scans"] - was["scans"],
            now["updated"] - was["updated"],
        )
    for each in suspects:
        updates = sum(updated[oid] for oid in each.above)
        # An update scans for its row too.
        has_read = sum(scanned[oid] for oid in each.above) > updates
        if updates if each.by_update else has_read:
            raise DatabaseError(each.refusal, REFUSED)
