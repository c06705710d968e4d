"""Chooses how each change runs. On a small table that is as it was written."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from bgops.db.quoting import identifier
from bgops.ddl import converting, defaults, effects
from bgops.ddl.changes import Change, constraint_span, is_write
from bgops.ddl.online_forms import CHECKED, KEYS, online_form
from bgops.ddl.pieces import ALONE, BATCHES, QUICK, Piece
from bgops.ddl.silencing import Silence
from bgops.ddl.survey import Known, Survey
from bgops.ddl.unfinished import Unfinished
from bgops.statement import tree
from bgops.statement.tree import Node

# A temporary copy cannot show that these rewrite the table.
_REWRITING = ("AT_SetTableSpace", "AT_SetLogged", "AT_SetUnLogged", "AT_SetAccessMethod")
_WAYS_OUT = {
    "ReindexStmt": "add CONCURRENTLY, or ",
    "RefreshMatViewStmt": "add CONCURRENTLY, or ",
    "AT_AddColumn": "add a plain column and fill it with an UPDATE, or ",
}


@dataclass
class Chooser:
    survey: Survey
    allowed: Collection[str]
    done: Collection[str]  # the ids of the changes that a failed operation has carried out
    batches_all: bool  # whether even a small table's rows are changed in batches
    online_all: bool = False  # whether even a small table gets the online forms

    def pieces(self, change: Change, *, is_in_group: bool) -> Iterator[Piece]:
        """In a group, which must be one transaction, everything runs as it was written."""
        self.survey.enter(change)
        table = self.survey.of(change.node.relation) if change.node.relation else None
        may_split = table and self._is_online(table) and not is_in_group and change.id not in self.done
        if (may_split or f"{change.id}/0" in self.done) and table:
            for part in self._parts(change, table):
                piece = self._piece(part, is_in_group=False)
                yield from (
                    _filling_a_default(piece, table) if part is not change and is_write(part) else [piece]
                )
        else:
            yield self._piece(change, is_in_group=is_in_group)

    def _is_online(self, table: Known) -> bool:
        return table.kind in "rpm" and (table.is_large or (self.online_all and not table.is_new))

    def _parts(self, change: Change, table: Known) -> list[Change]:
        """The constraints inside an ADD COLUMN become changes of their own, and so does a volatile default."""
        column, source = change.definition, change.source
        if change.action != "AT_AddColumn" or column is None:
            return [change]
        inline = [each for each in column.items("constraints") if each.contype in CHECKED]
        is_skipped = f"{change.id}/0" not in self.done and self.survey.has_column(table, column.colname)
        if is_skipped:
            return [change]
        filling = defaults.filling(self.survey, change, table, column) or defaults.Filling([], [])
        if not inline and not filling.statements:
            return [change]
        inline.sort(key=lambda each: each.contype not in KEYS)
        parts = [
            source.edited([*filling.edits, *((constraint_span(source, each), "") for each in inline)]),
            *filling.statements,
        ]
        parts += [f"{change.prefix} ADD {_for_the_table(change, each, column.colname)}" for each in inline]
        return [change.part(number, text) for number, text in enumerate(parts)]

    def _piece(self, change: Change, *, is_in_group: bool) -> Piece:
        piece = self._described(change)
        piece.scans = self.survey.follow(change, is_done=piece.is_done)
        if new := effects.new_relation(change):
            piece.table = self.survey.of(new)
        else:
            self._choose_form(piece)
        if effects.runs_alone(change) and piece.is_quick:
            piece.kind = ALONE
        if is_in_group and (piece.conversion or piece.kind not in (ALONE, QUICK)):
            self._keep_in_group(piece)
        return piece

    def _described(self, change: Change) -> Piece:
        survey, node, is_done = self.survey, change.node, change.id in self.done
        dropped = effects.dropped(change)
        named = [
            *map(survey.of, change.mentions),
            *(survey.find(each.relation) for each in dropped if each.relation),
        ]
        writes = [each for each in map(survey.of, effects.written(change)) if each]
        table = survey.of(node.relation) if node.relation else next(iter(writes or filter(None, named)), None)
        return Piece(
            change,
            table=table,
            table_name=table.sql_name if table else "",
            tables=list(dict.fromkeys(filter(None, named))),
            writes=writes,
            ids=[change.id],
            is_done=is_done,
            is_bound=change.is_bound,
            is_checkable=survey.means_the_same(change) and all(named),
            added=dict(table.added) if table else {},
            also_reads=survey.also_reads(change)
            if effects.uses_rows(change) or change.action == "AT_AlterColumnType"
            else frozenset(),
            also_writes=survey.also_writes(change),
            drops=[] if is_done else list(filter(None, map(survey.describe, dropped))),
        )

    def _choose_form(self, piece: Piece) -> None:
        change, table = piece.change, piece.table
        if is_write(change):
            if self.batches_all or change.has_placeholder or any(each.is_large for each in piece.tables):
                piece.kind = BATCHES
        elif table is None:
            return
        elif table.kind == "p" and change.node.relation and not change.node.relation.inh:
            piece.scans = False  # ONLY leaves out the partitions, which have all the rows.
        elif (self._is_online(table) or change.node.concurrent) and (
            step := online_form(change, table.sql_name)
        ):
            piece.kind, piece.step = step.kind, step
        elif change.command and change.action == "AT_AlterColumnType":
            if piece.scans and (
                self._is_online(table)
                or converting.is_referred_to_widely(self.survey, table, change.command.name)
            ):
                self._convert(piece, table)
        elif table.is_large and _blocks(piece):
            self._require_allowed(
                piece, f"it would scan or rewrite {table.label}", _WAYS_OUT.get(change.action, "")
            )
            piece.scans = True

    def _convert(self, piece: Piece, table: Known) -> None:
        conversion = converting.conversion_of(piece.change, table)
        if obstacle := converting.obstacle(self.survey, table, conversion):
            if "blocking" not in self.allowed:
                raise piece.change.refusal(
                    f"{obstacle}. --allow blocking runs it as it is, with writers kept out"
                )
        elif "move-column" in self.allowed:
            # Its keys and indexes must then be built on the spare, however few rows it has.
            piece.conversion, piece.scans, table.is_large = conversion, False, True
        elif "blocking" not in self.allowed:
            raise piece.change.refusal(
                f"to change its type online, {conversion.column} must move to the end of {table.label}, "
                "which changes the "
                "meaning of an INSERT or COPY with no list of columns; a subscriber to the "
                f"table needs a column {conversion.spare} first. To accept that, give --allow move-column"
            )

    def _keep_in_group(self, piece: Piece) -> None:
        if large := [each for each in (piece.writes or piece.tables) if each.is_large]:
            cause = (
                "it is in one transaction with a LOCK, a temporary table or a SET LOCAL, "
                f"and would work on all of {large[0].label}"
            )
            self._require_allowed(piece, cause, "do without that, or ")
        piece.kind, piece.step, piece.conversion, piece.scans = QUICK, None, None, True

    def _require_allowed(self, piece: Piece, cause: str, way_out: str) -> None:
        if "blocking" not in self.allowed and not piece.is_done:
            raise piece.change.refusal(
                f"{cause} while it keeps writers out; {way_out}give --allow blocking to run it as it is"
            )


def _filling_a_default(fill: Piece, table: Known) -> list[Piece]:
    """The rewrite that it stands for fires no trigger."""
    (column,), name = tree.assigned(fill.change.node), fill.table_name
    before, after = (
        [
            fill.own(Unfinished(name, column, is_on), table),
            fill.own(Silence(name, None, is_on, tag="default"), table),
        ]
        for is_on in (True, False)
    )
    # A corrected file ends by removing every leftover, and the column must not be among them.
    after[0].is_done = False
    fill.is_silent = True
    return [*before, fill, *after]


def _blocks(piece: Piece) -> bool:
    change, node = piece.change, piece.change.node
    if node.tag in ("ReindexStmt", "RefreshMatViewStmt"):
        return not effects.runs_alone(change) and not node.skipData
    # On a table that has rows, such a column fails at the first.
    is_bare = change.action == "AT_AddColumn" and change.definition and _has_only_not_null(change.definition)
    return (
        (piece.scans and not is_bare)
        or change.action in (*_REWRITING, "ClusterStmt")
        or (node.tag == "VacuumStmt" and effects.has_option(node, "full"))
    )


def _has_only_not_null(column: Node) -> bool:
    kinds = [each.contype for each in column.items("constraints")]
    return not defaults.serial_type(column) and kinds == ["CONSTR_NOTNULL"]


def _for_the_table(change: Change, constraint: Node, column: str) -> str:
    source, (start, stop) = change.source, constraint_span(change.source, constraint)
    at, own = start + (2 if constraint.conname else 0), f"({identifier(column)})"
    if constraint.contype == "CONSTR_FOREIGN":
        return f"{source.text(start, at)} FOREIGN KEY {own} {source.text(at, stop)}"
    if constraint.contype == "CONSTR_CHECK":
        return source.text(start, stop)
    at += 1
    # The column goes after PRIMARY KEY, or after UNIQUE NULLS NOT DISTINCT.
    at = max(
        [at, *(place + 1 for place in range(at, stop) if source.tokens[place].kind in ("KEY", "DISTINCT"))]
    )
    return f"{source.text(start, at)} {own} {source.text(at, stop)}"
